"""Lists of images with a label each, for faces and palms.

The label's column is the one that the user names, or that the header or a published layout leaves
no doubt about, or that the folders in the paths confirm. Any other list is refused.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from bioveil.datamodules.formats.images import Finder, folder_of, is_image, natural, with_slashes
from bioveil.datamodules.formats.lists import Row, Table, is_damaged, read_table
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
LABEL_HEADING = "|".join(_LABEL_HEADINGS)
_ATTRIBUTE = (
    r"\w*(gender|sex|age|race|ethnicity|pose|date|time|timestamp|notes?|comments?|score|quality|url"
    r"|size|width|height|box|split|fold|group|department|team|client|device|site|session|camera"
    r"|video|track|template|media|frame|index|caption|clip|shot)(id)?|[xywh]\d?"
)
_SIDE = re.compile(r"(?<![a-z])(?:left|right|l|r|palmar|dorsal)(?:hand)?(?![a-z])")
_PUNCTUATION = re.compile(r"(?<!\d)[\W_]|[\W_](?!\d)")  # but not between digits
_FILE_NAME = re.compile(r"\.[a-zA-Z]\w{1,3}$")


class Entry(NamedTuple):
    """`file` is absolute or relative to the list's folder. `session` is 0 where none is given."""

    file: str
    label: str
    client: str
    session: int


def image_table(path: Path, finder: Finder, sample: bool = False) -> Table:
    """Any list whose lines name images."""

    def score(cells: list[str]) -> int:
        # A blank within a path that does not exist was more likely a separator.
        images = [3 if finder.find(cell) else 2 - (" " in cell) for cell in filter(is_image, cells)]
        return min(len(cells), 2) + sum(images) if images else 0

    def starts_with_its_folder(cells: list[str]) -> bool:
        files = filter(None, map(finder.find, filter(is_image, cells)))
        return any(folded(with_slashes(cells[0])) in folded(file) for file in files)

    table = read_table(path, score, starts_with_its_folder, sample)
    # Where every line of data starts with #, that is a part of its label.
    return table if table.rows else read_table(path, score, lambda cells: score(cells[1:]), sample)


def read_entries(
    path: Path, clients: bool = False, label_column: LabelColumn = None
) -> list[Entry]:
    """By label and file, whatever the order of the lines. Only palms use `clients` and sessions."""
    finder = Finder(path.parent)
    table = image_table(path, finder)
    columns = _Columns(table)
    label = columns.inferred(clients) if label_column is None else columns.named(str(label_column))
    roles, header = {"label": label.places}, columns.header
    if clients:
        sites = [n for word in ("client", "device", "site") for n in header.columns(word)]
        if not header.cells and columns.offsets == [1, 2]:
            sites = [n for n in columns.others[1].places if n not in label.places]
        roles |= {"client": sites[:1], "session": header.columns("session")[:1]}
    stored = list(map(finder.find, columns.files))
    if not any(stored):
        raise table.error(f"none of its images exists. Paths start at {path.parent}")
    entries, spellings = dict[str, Entry](), dict[tuple[str, str], str]()
    for row, typed, file in zip(table.rows, columns.files, stored, strict=True):
        cells = {role: row.text(where) for role, where in roles.items() if where}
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


class _Column:
    """A column, or several together, that may say who is in each image."""

    def __init__(self, table: Table, header: Row, places: list[int]) -> None:
        self.places, self.heading = places, "name" if places[1:] else name_key(header.text(places))
        self.name = "+".join(header.cell(n) or str(n + 1) for n in places)
        self.keys = list(map(cache(label_key), (row.text(places) for row in table.rows)))
        self.count = len(set(self.keys))
        self.is_numeric = all(map(str.isdecimal, self.keys))
        self.numbers_rows = self.is_numeric and self.count == len(self.keys) > 1

    def links(self, keys: Sequence[object]) -> int:
        """How many combinations it forms. More than its `count`, if the keys split its values."""
        return len(set(zip(self.keys, keys, strict=True)))

    def is_rival_of(self, label: "_Column", confirmed: bool) -> bool:
        """Whether it could say who is who, and would say otherwise than the label."""
        if re.fullmatch(LABEL_HEADING, self.heading):
            if confirmed or label.heading == "label":
                return self.count > label.count and not (self.heading == "id" and self.numbers_rows)
            return not self.count == label.count == self.links(label.keys)
        if confirmed or re.fullmatch(_ATTRIBUTE, self.heading):
            return False
        if label.numbers_rows and label.heading in ("", "id"):
            return 1 < self.count < label.count
        nested = label.count < self.links(label.keys) < 1.5 * self.count
        if not label.heading:  # a client, of which there are fewer than people
            return nested or self.count > label.count
        of_images = self.count > 0.75 * len(self.keys) >= 1.5 * label.count
        return nested and not (of_images and any(map(is_code, self.keys)))


class _Columns:
    """Decides which columns of an image list are the path and the label."""

    def __init__(self, table: Table) -> None:
        images = [n for row in table.rows[:1] for n, cell in enumerate(row.cells) if is_image(cell)]
        header = table.header(f"{PATH_HEADING}|{LABEL_HEADING}")
        headed = [n for n in header.columns(PATH_HEADING) if n in images]
        if not headed and table.separator == " ":
            header = header._replace(cells=[])  # a title, split into its words
        self.table, self.header = table, header
        self.others = [_Column(table, header, [n]) for n in table.filled() if n not in images]
        if not self.others or not (headed or len(images) == 1):
            raise table.error("it lists no images with a label each")
        self.path = (headed or images)[0]
        self.offsets = [other.places[0] - self.path for other in self.others]
        self.files = [row.cell(self.path) for row in table.rows]
        self.folders = [folded(folder_of(file).rpartition("/")[2]) for file in self.files]
        mistyped = [r for r in table.above if r.fields[1:] and _FILE_NAME.search(r.cell(self.path))]
        for row in mistyped + table.rows:
            if not is_image(row.cell(self.path)):
                raise row.error("expected an image's path, with a suffix such as .jpg or .png")
            if header.cells and any(row.cells[len(header.cells) :]):
                raise row.error("it has more columns than the header. Put its label in quotes")

    def named(self, option: str) -> _Column:
        """`a+b|c` means the columns a and b together, or c in a list that lacks them."""
        places = {k: c.places[0] for c in self.others for k in (str(c.places[0] + 1), c.heading)}
        for choice in option.split("|"):
            words = [name_key(word) for word in re.split("[+,]", choice)]
            if all(word and word in places for word in words):
                return self._intact(_Column(self.table, self.header, [places[w] for w in words]))
        raise self._refusal(f"it has no column {option!r}")

    def inferred(self, palms: bool) -> _Column:
        """The column that the header or a published layout names, if nothing speaks against it."""
        label, others = self._by_header() if self.header.cells else self._by_position()
        carried = carried_names(self.files, self._intact(label).keys)
        # Row numbers would fit any file names, and a school class has a folder of its own too.
        confirmed = len(carried) == label.count < len(self.files) and label.heading != "class"
        rivals = [other for other in others if other.is_rival_of(label, confirmed)]
        if rivals:
            raise self._refusal("two columns could be the label", [label, *rivals])
        folders = len(set(self.folders))
        joins = label.count < folders == label.links(self.folders) and not carried
        numbers = label.numbers_rows and 1 < folders <= label.count // 2
        stated = re.fullmatch(LABEL_HEADING, label.heading) or len(self.others) > 1
        doubted = not stated and (self.table.above or self.offsets != [1])
        if (joins and doubted) or (numbers and (doubted or label.heading == "id")):
            raise self._refusal(f"its labels do not fit the {folders} folders in its paths")
        self._refuse_slips(label, carried)
        for other in self.others if palms else []:
            sides = [tuple(word[0] for word in _SIDE.findall(key)) for key in other.keys]
            if all(sides) and label.links(sides) > label.count:
                raise self._refusal("one label holds left and right hands, or both sides of one")
        return label

    def _by_header(self) -> tuple[_Column, list[_Column]]:
        """The label, and the columns that the header does not rule out."""
        parts = self.header.name_parts()
        others = [other for other in self.others if other.places[0] not in parts]
        named = [c for word in _LABEL_HEADINGS for c in others if re.fullmatch(word, c.heading)]
        named += [_Column(self.table, self.header, parts)] if parts else []
        if not named and (others[1:] or re.fullmatch(_ATTRIBUTE, others[0].heading)):
            raise self._refusal("no heading says which column is the label")
        label = (named or others)[0]
        return label, [other for other in dict.fromkeys(named + others) if other is not label]

    def _by_position(self) -> tuple[_Column, list[_Column]]:
        """`path label [client]`, `label path`, im2rec's layout or insightface's."""
        words = _Column(self.table, self.header, [other.places[0] for other in self.others])
        first, *rest = self.others
        if not rest or list(map(name_key, words.keys)) == list(map(name_key, self.folders)):
            return words, []  # a name may have the separator in it
        if self.offsets == [1, 2]:
            return first, rest
        flagged = self.offsets[:2] == [-1, 1] and set(first.keys) <= {"0", "1"}
        published = self.offsets == [-2, -1] or (flagged and len(rest) in (1, 5, 15))
        plain = (published and rest[0].is_numeric) or carried_names(self.files, rest[0].keys)
        if plain and (flagged or first.numbers_rows):
            return rest[0], []
        raise self._refusal("more than one column could be the label")

    def _intact(self, label: _Column) -> _Column:
        """A lost value would join people, and a comment that is a label would drop one."""
        for row in dict(zip(label.keys, self.table.rows, strict=True)).values():
            lost = set(filter(is_damaged, map(row.cell, label.places)))
            if lost - set(re.split(r"[/\\]", row.cell(self.path))):
                raise self._refusal(f"restore the lost label {min(lost)!r} in line {row.number}")
        for row in self.table.comments if label.places == [0] else []:
            unknown = re.match(r"#\S", row.cell(0)) and label_key(row.cell(0)[1:]) not in label.keys
            if unknown and is_image(row.cell(self.path)):
                raise row.error("# may start a label. Put the path first, or a blank after #")
        return label

    def _refuse_slips(self, label: _Column, carried: dict[str, str]) -> None:
        sizes, seen = Counter(label.keys), dict[str, str]()
        for folder, key in zip(self.folders, label.keys, strict=True):
            twin = key if key in carried else seen.setdefault(_PUNCTUATION.sub("", key), key)
            if carried and key not in carried and twin == key:
                # The paths bear most labels out, so a lone one in someone's folder is a slip.
                neighbour = seen.setdefault(f"{folder}/", key)
                twin = neighbour if (sizes[key] == 1) != (sizes[neighbour] == 1) else key
            if twin != key:
                raise self._refusal(f"{twin!r} and {key!r} may be one label. Spell them alike")

    def _refusal(self, problem: str, candidates: Sequence[_Column] = ()) -> BioveilError:
        shown = ", ".join(f"`{c.name}` ({c.count:,} values)" for c in candidates or self.others)
        return self.table.error(
            f"{problem}. The candidates are the columns {shown}. Name the label's column with "
            "--label-column (--data.label_column in a run), or several joined by +"
        )
