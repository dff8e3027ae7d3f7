"""Lists of images with a label each, for faces and palms.

The label's column is the one that the user names, or that the header or a published layout leaves
no doubt about, or that the folders in the paths confirm. Any other list is refused.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from bioveil.datamodules.formats.images import SUFFIXES, is_image, natural
from bioveil.datamodules.formats.lists import Row, Table, is_damaged, read_table
from bioveil.datamodules.formats.paths import Finder, with_slashes
from bioveil.errors import BioveilError
from bioveil.names import folded, is_code, label_key, name_key, whole_number

LabelColumn = str | int | None  # a heading, a number from 1, or several as `name+surname`
PATH_HEADING = "path|(file|image|img|photo|picture)(file)?(name|path)?"
# Of columns that agree, the first of these gives the label.
_LABEL_HEADINGS = (
    *("label", "id", "identity", "identityid", "class", "classid", "person", "subject", "palm"),
    "(full|real)?name",
    "(label|identity|class|person|subject|palm|student|employee|user|participant|patient|"
    "individual|celebrity|member)(id|name|label|no|number|code)?",
)
_LOOSE_HEADINGS = "id", "class", "name"  # or a row's number, a school class and a first name
_ATTRIBUTE = (
    r"\w*(gender|sex|age|race|ethnicity|pose|date|time|timestamp|notes?|comments?|score|quality|url"
    r"|size|width|height|box|split|fold|group|department|team|client|device|site|session|camera"
    r"|video|track|template|media|frame|index|caption|description)(id)?|[xywh]\d?"
)
_SIDE = re.compile(r"(?<![a-z])(?:left|right|l|r|palmar|dorsal)(?:hand)?(?![a-z])")
_PUNCTUATION = re.compile(r"(?<!\d)[\W_]|[\W_](?!\d)")  # but not between digits
_OTHER_FILE = re.compile(r"\.[a-zA-Z]\w{1,3}$")


class Entry(NamedTuple):
    """`file` is absolute or relative to the list's folder. `session` is 0 where none is given."""

    file: str
    label: str
    client: str
    session: int


def image_table(path: Path, finder: Finder) -> Table:
    """Any list whose lines name images."""

    def score(cells: list[str]) -> int:
        images = list(filter(is_image, cells))
        return min(len(cells), 2) + sum(bool(finder.find(i)) for i in images) if images else 0

    def starts_with_its_folder(cells: list[str]) -> bool:
        files = filter(None, map(finder.find, filter(is_image, cells)))
        return any(folded(with_slashes(cells[0])) in folded(file) for file in files)

    table = read_table(path, score, starts_with_its_folder)
    # Where every line of data starts with #, that is a part of its label.
    return table if table.rows else read_table(path, score, lambda cells: score(cells[1:]))


def read_entries(
    path: Path, clients: bool = False, label_column: LabelColumn = None
) -> list[Entry]:
    """By label and file, whatever the order of the lines. Only palms use `clients` and sessions."""
    finder = Finder(path.parent)
    table = image_table(path, finder)
    if not table.rows:
        raise table.error("it lists no image. Each line needs a path and a label")
    header, column = _header(table)
    files = [row.cell(column) for row in table.rows]
    roles = _roles(table, header, column, clients, label_column)
    stored = list(map(finder.find, files))
    if not any(stored):
        raise table.error(f"none of its images exists. Paths start at {path.parent}")
    entries: dict[str, Entry] = {}
    spellings: dict[tuple[str, str], str] = {}
    for row, typed, file in zip(table.rows, files, stored, strict=True):
        cells = {role: row.text(where) for role, where in roles.items()}
        for role, cell in cells.items():
            if not cell:
                raise row.error(f"the {role} is missing")
            cells[role] = spellings.setdefault((role, label_key(cell)), cell)
        session = whole_number(cells.get("session", "0"))
        if session is None:
            raise row.error("the session must be a number")
        entry = Entry(file or with_slashes(typed), cells["label"], cells.get("client", ""), session)
        if entries.setdefault(entry.file, entry) != entry:
            raise row.error("an earlier line gives this image another label, client or session")
    return sorted(entries.values(), key=lambda e: (natural(e.label), natural(e.file), e.file))


def holds_labels(path: Path) -> bool:
    """Whether a text file is meant as an image list, and is no list of landmarks or of pairs."""
    try:
        return bool(read_entries(path))
    except BioveilError:
        with suppress(BioveilError):
            table = read_table(path, lambda cells: sum(map(is_image, cells)) == 1, sample=True)
            headed = table.header("|".join(_LABEL_HEADINGS)).columns(PATH_HEADING)
            return bool(headed and table.rows)
    return False


def carried_names(files: Sequence[str], labels: Sequence[str]) -> dict[str, str]:
    """The folder, or start of a file name, that is a label's alone, if most labels have one."""
    paths = [["", "", *file.replace("\\", "/").split("/")] for file in files]
    folders, grandparents = [path[-2] for path in paths], [path[-3] for path in paths]
    stems = [re.sub(r"[-_ (]*\d*\)?\.\w+$", "", path[-1]) for path in paths]
    for parts in folders, grandparents, stems:
        pairs = dict.fromkeys(zip(labels, parts, strict=True))
        links = {(label, label_key(part)): part for label, part in pairs}
        of_label, of_part = (Counter(side) for side in zip(*links, strict=True))
        names = {a: n for (a, b), n in links.items() if n and of_label[a] == of_part[b] == 1}
        if 2 * len(names) > len(of_label) > 1:
            return names
    return {}


def _header(table: Table) -> tuple[Row, int]:
    """The header, which is empty if there is none, and the column of the paths."""
    images = [n for n, cell in enumerate(table.rows[0].cells) if is_image(cell)]
    header = table.header(PATH_HEADING)
    headed = [n for n in header.columns(PATH_HEADING) if n in images]
    column, filled = (headed or images)[0], table.filled()
    mistyped = [
        row for row in table.above if row.fields[1:] and _OTHER_FILE.search(row.cell(column))
    ]
    for row in mistyped + table.rows:
        if not is_image(row.cell(column)):
            raise row.error(f"expected an image's path, ending in one of {', '.join(SUFFIXES)}")
    if filled == images or (len(images) > 1 and not headed):
        raise table.error("each line needs one image's path and a label")
    if not headed:
        # A title is shorter than the lines below it, but split at blanks it may be any length.
        last = table.above[-1:] if table.separator != " " else []
        spanning = (
            row
            for row in last
            if row.cell(column) and row.fields[1:] and any(row.cells[filled[-1] :])
        )
        header = next(spanning, header._replace(cells=[]))
    for row in table.rows if header.cells else []:
        if any(row.cells[len(header.cells) :]):
            raise row.error("it has more columns than the header. Put its label in quotes")
    return header, column


def _roles(
    table: Table, header: Row, path: int, clients: bool, label_column: LabelColumn
) -> dict[str, list[int]]:
    """The columns of the `label` and, for palms, of any `client` and `session`."""
    files = [row.cell(path) for row in table.rows]
    filled = [n for n in table.filled() if not is_image(table.rows[0].cell(n))]
    others = [_Candidate(table, header, files, [n]) for n in filled]
    if label_column is not None:
        columns = _by_option(table, others, str(label_column))
    elif header.cells:
        columns = _by_header(table, header, others)
    else:
        columns = _by_position(table, others, path, clients)
    label = _Candidate(table, header, files, columns)
    _check_labels(table, label, others)
    if label_column is None:
        _check_choice(table, label, others, clients)
    sites = [n for word in ("client", "device", "site") for n in header.columns(word)]
    if not header.cells and filled == [path + 1, path + 2]:
        sites = [n for n in filled[1:] if n not in columns]
    roles = {"client": sites[:1], "session": header.columns("session")[:1]} if clients else {}
    return {role: where for role, where in {"label": columns, **roles}.items() if where}


class _Candidate:
    """A column, or several together, that may say who is in each image."""

    def __init__(self, table: Table, header: Row, files: list[str], columns: list[int]) -> None:
        self.files, self.columns, self.heading = files, columns, name_key(header.text(columns))
        self.name = "+".join(header.cell(n) or str(n + 1) for n in columns)
        self.keys = list(map(cache(label_key), (row.text(columns) for row in table.rows)))
        self.count = len(set(self.keys))
        self.is_numeric = all(map(str.isdecimal, self.keys))
        self.numbers_rows = self.is_numeric and self.count == len(files) > 1

    def links(self, keys: Sequence[str]) -> int:
        return len(set(zip(self.keys, keys, strict=True)))

    def splits(self, other: "_Candidate") -> bool:
        """Whether it tells apart images that have one value in `other`."""
        return self.links(other.keys) > other.count

    def is_confirmed(self) -> bool:
        """Whether the paths group the images as it does. Row numbers would fit any file names."""
        return len(carried_names(self.files, self.keys)) == self.count < len(self.files)

    def could_replace(self, label: "_Candidate") -> bool:
        """Whether it may name people within a label, or the people whose rows the label numbers."""
        if label.numbers_rows:
            return 1 < self.count < label.count
        is_of_images = self.count > 0.75 * len(self.files) >= 1.5 * label.count
        is_of_images = is_of_images and any(map(is_code, self.keys))
        return self.splits(label) and self.links(label.keys) < 1.5 * self.count and not is_of_images


def _by_option(table: Table, others: list[_Candidate], option: str) -> list[int]:
    """`a+b|c` means the columns a and b together, or c in a list that lacks them."""
    columns = {str(other.columns[0] + 1): other.columns[0] for other in others}
    columns |= {other.heading: other.columns[0] for other in reversed(others) if other.heading}
    for choice in option.split("|"):
        words = [name_key(word) for word in re.split("[+,]", choice)]
        if columns.keys() >= set(words):
            return [columns[word] for word in words]
    raise _refusal(table, f"it has no column {option!r}", others)


def _by_header(table: Table, header: Row, others: list[_Candidate]) -> list[int]:
    parts, files = header.name_parts(), others[0].files
    single = [other for other in others if other.columns[0] not in parts]
    named = [c for heading in _LABEL_HEADINGS for c in single if re.fullmatch(heading, c.heading)]
    unknown = [c for c in single if c not in named and not re.fullmatch(_ATTRIBUTE, c.heading)]
    if parts:
        named.append(_Candidate(table, header, files, parts))
    if not named and len(others) == len(unknown) == 1:
        return _unless_folders_differ(table, others[0])
    label = next(iter(named), None) or next(filter(_Candidate.is_confirmed, unknown), None)
    if label is None:
        raise _refusal(table, "no heading says which column is the label", others)
    confirmed = bool(named) and label.heading != "class" and label.is_confirmed()
    rivals = [other for other in named if other.splits(label) or label.splits(other)]
    if confirmed or label.heading == "label":
        rivals = [c for c in rivals if c.count > label.count]
        rivals = [c for c in rivals if not (c.heading == "id" and c.numbers_rows)]
    # Under a clear heading, only a column that parts a few namesakes is a rival.
    clear = named and label.heading not in _LOOSE_HEADINGS
    for other in [] if confirmed else unknown:
        if other.could_replace(label) and (not clear or 1 < other.count / label.count < 1.5):
            rivals.append(other)
    if rivals:
        raise _refusal(table, "two columns could be the label", [label, *dict.fromkeys(rivals)])
    if label.heading == "id" and label.numbers_rows:
        return _unless_folders_differ(table, label)
    return label.columns


def _by_position(table: Table, others: list[_Candidate], path: int, clients: bool) -> list[int]:
    """`path label [client]`, `label path`, im2rec's layout or insightface's."""
    places = [other.columns[0] - path for other in others]
    first, second = others[0], others[:2][-1]
    if len(others) == 1:
        return first.columns if places == [1] else _unless_folders_differ(table, first)
    every = [other.columns[0] for other in others]
    spelt = zip((row.text(every) for row in table.rows), _folders(first.files), strict=True)
    if all(name_key(words) == name_key(folder) for words, folder in spelt):
        return every  # a name with the separator in it
    if places == [1, 2] and not second.could_replace(first):
        # Sites are fewer than people, but so are surnames.
        crossed = first.links(second.keys) == first.count * second.count
        coded = first.is_numeric or all(map(is_code, second.keys))
        are_sites = second.count < first.count and (crossed or coded)
        if clients or are_sites or not second.splits(first):
            return first.columns
    if places == [1, 2] and first.is_confirmed():
        return first.columns
    indexed = places in ([-2, -1], [-1, 1]) and first.numbers_rows
    flags = {"0", "1"} >= set(first.keys) and (first.count == 1 or table.path.suffix == ".lst")
    aligned = flags and places[:2] == [-1, 1] and len(places) in (2, 6, 16)
    published = second.is_numeric and (aligned or (indexed and places[1] == -1))
    if published or ((indexed or aligned) and second.is_confirmed()):
        return second.columns
    raise _refusal(table, "more than one column could be the label", others)


def _unless_folders_differ(table: Table, label: _Candidate) -> list[int]:
    """The only column there is, unless it joins whole folders or numbers the rows."""
    folders = _folders(label.files)
    count = len(set(folders))
    joins = label.count < count == label.links(folders)
    numbers = label.numbers_rows and 1 < count <= label.count // 2
    if numbers or (joins and not carried_names(label.files, label.keys)):
        raise _refusal(table, f"its labels do not fit the {count} folders in its paths", [label])
    return label.columns


def _check_labels(table: Table, label: _Candidate, others: list[_Candidate]) -> None:
    """A lost value would join people, and a comment that is a label would drop one."""
    texts = {
        row.text(label.columns): (row, file)
        for row, file in zip(table.rows, label.files, strict=True)
    }
    for text, (row, file) in texts.items():
        is_folder = folded(text) in re.split(r"[/\\]", folded(file))
        if not is_folder and any(is_damaged(row.cell(n)) for n in label.columns):
            problem = f"the label {text!r} in line {row.number} stands for a lost value. Restore it"
            raise _refusal(table, problem, others)
    for row in table.comments if 0 in label.columns else []:
        text = row.text(label.columns)
        if any(map(is_image, row.cells)) and re.match(r"#\S", text) and text[1:] not in texts:
            raise row.error(
                "# may start a label or a comment. Put the path first, or a blank after #"
            )


def _check_choice(table: Table, label: _Candidate, others: list[_Candidate], palms: bool) -> None:
    """Refuse labels that a slip has parted, and palm labels that are people."""
    sizes, carried = Counter(label.keys), carried_names(label.files, label.keys)
    spellings, in_folder = defaultdict(set), defaultdict(set)
    for folder, key in set(zip(_folders(label.files), label.keys, strict=True)):
        if key not in carried:
            spellings[_PUNCTUATION.sub("", key)].add(key)
            in_folder[folder].add(key)
    twins = [keys for keys in spellings.values() if len(keys) > 1]
    # Where the paths bear the other labels out, a lone label in someone's folder is a slip too.
    for keys in in_folder.values() if carried else []:
        if len(keys) == 2 and sum(sizes[key] == 1 for key in keys) == 1:
            twins.append(keys)
    if twins:
        shown = " and ".join(map(repr, min(map(sorted, twins))))
        raise _refusal(table, f"{shown} may be one label. Spell them alike", others)
    for other in others if palms else []:
        sides = ["".join(word[0] for word in _SIDE.findall(key)) for key in other.keys]
        if all(sides) and label.links(sides) > label.count:
            problem = "one label holds left and right hands, or both sides of a hand"
            raise _refusal(table, problem, [label, other])


def _folders(files: list[str]) -> list[str]:
    return [folded(["", *re.split(r"[/\\]", file)][-2]) for file in files]


def _refusal(table: Table, problem: str, candidates: list[_Candidate]) -> BioveilError:
    shown = ", ".join(f"`{other.name}` ({other.count:,} values)" for other in candidates)
    return table.error(
        f"{problem}. The candidates are the columns {shown}. Name the label's column with "
        "--label-column (--data.label_column in a run), or several joined by +"
    )
