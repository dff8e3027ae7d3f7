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

from bioveil.datamodules.formats.images import SUFFIXES, Finder, is_image, natural, with_slashes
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
_LABEL_HEADING = "|".join(_LABEL_HEADINGS)
_ATTRIBUTE = (
    r"\w*(gender|sex|age|race|ethnicity|pose|date|time|timestamp|notes?|comments?|score|quality|url"
    r"|size|width|height|box|split|fold|group|department|team|client|device|site|session|camera"
    r"|video|track|template|media|frame|index|caption|clip|shot)(id)?|[xywh]\d?"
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
    columns = _Columns(table)
    roles = {"label": columns.label(label_column, clients)}
    if clients:
        sites = [n for word in ("client", "device", "site") for n in columns.header.columns(word)]
        if not columns.header.cells and columns.offsets == [1, 2]:
            sites = [n for n in columns.others[1].places if n not in roles["label"]]
        roles |= {"client": sites[:1], "session": columns.header.columns("session")[:1]}
    stored = list(map(finder.find, columns.files))
    if not any(stored):
        raise table.error(f"none of its images exists. Paths start at {path.parent}")
    entries: dict[str, Entry] = {}
    spellings: dict[tuple[str, str], str] = {}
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
        self.places, self.heading = places, name_key(header.text(places))
        self.name = "+".join(header.cell(n) or str(n + 1) for n in places)
        self.keys = list(map(cache(label_key), (row.text(places) for row in table.rows)))
        self.count = len(set(self.keys))
        self.is_numeric = all(map(str.isdecimal, self.keys))
        self.numbers_rows = self.is_numeric and self.count == len(self.keys) > 1

    def links(self, keys: Sequence[str]) -> int:
        """How many combinations it forms. More than its `count`, if the keys split its values."""
        return len(set(zip(self.keys, keys, strict=True)))

    def is_rival_of(self, label: "_Column") -> bool:
        """Whether it may name people within a label, or the people whose rows the label numbers."""
        if label.numbers_rows and label.heading in ("", "id"):
            return 1 < self.count < label.count
        of_images = self.count > 0.75 * len(self.keys) >= 1.5 * label.count
        nested = label.count < self.links(label.keys) < 1.5 * self.count
        return nested and not (of_images and any(map(is_code, self.keys)))


class _Columns:
    """Decides which columns of an image list are the path and the label."""

    def __init__(self, table: Table) -> None:
        images = [n for n, cell in enumerate(table.rows[0].cells) if is_image(cell)]
        header = table.header(f"{PATH_HEADING}|{_LABEL_HEADING}")
        headed = [n for n in header.columns(PATH_HEADING) if n in images]
        if not headed and table.separator == " ":
            header = header._replace(cells=[])  # a title, split into its words
        self.table, self.header, self.path = table, header, (headed or images)[0]
        self.files = [row.cell(self.path) for row in table.rows]
        self.folders = [folded(["", *re.split(r"[/\\]", file)][-2]) for file in self.files]
        self.others = [_Column(table, header, [n]) for n in table.filled() if n not in images]
        mistyped = [row for row in table.above if _OTHER_FILE.search(row.cell(self.path))]
        for row in [row for row in mistyped if row.fields[1:]] + table.rows:
            if not is_image(row.cell(self.path)):
                raise row.error(f"expected an image's path, ending in one of {', '.join(SUFFIXES)}")
            if header.cells and any(row.cells[len(header.cells) :]):
                raise row.error("it has more columns than the header. Put its label in quotes")
        if not self.others or (len(images) > 1 and not headed):
            raise table.error("each line needs one image's path and a label")
        self.offsets = [other.places[0] - self.path for other in self.others]

    def label(self, option: LabelColumn, palms: bool) -> list[int]:
        if option is not None:
            label = self._named(str(option))
        else:
            label = self._by_header() if self.header.cells else self._by_position(palms)
        self._refuse_lost_values(label)
        if option is None:
            self._refuse_misfits(label, palms)
        return label.places

    def _named(self, option: str) -> _Column:
        """`a+b|c` means the columns a and b together, or c in a list that lacks them."""
        places = {str(other.places[0] + 1): other.places[0] for other in self.others}
        places |= {other.heading: other.places[0] for other in self.others if other.heading}
        for choice in option.split("|"):
            words = [name_key(word) for word in re.split("[+,]", choice)]
            if places.keys() >= set(words):
                return _Column(self.table, self.header, [places[word] for word in words])
        raise self._refusal(f"it has no column {option!r}")

    def _by_header(self) -> _Column:
        parts = self.header.name_parts()
        single = [other for other in self.others if other.places[0] not in parts]
        named = [c for word in _LABEL_HEADINGS for c in single if re.fullmatch(word, c.heading)]
        unknown = [c for c in single if c not in named and not re.fullmatch(_ATTRIBUTE, c.heading)]
        if parts:
            named.append(_Column(self.table, self.header, parts))
        if not named and not len(unknown) == len(self.others) == 1:
            raise self._refusal("no heading says which column is the label")
        label = (named or unknown)[0]
        # A school class has folders of its own too, so they do not show it to be a person.
        confirmed = label.heading != "class" and self._confirms(label)
        rivals = [c for c in named if not label.count == c.count == c.links(label.keys)]
        if confirmed or label.heading == "label":
            finer = [c for c in rivals if c.count > label.count]
            rivals = [c for c in finer if not (c.heading == "id" and c.numbers_rows)]
        if not confirmed:
            rivals += [other for other in unknown if other.is_rival_of(label)]
        if rivals:
            raise self._refusal("two columns could be the label", [label, *dict.fromkeys(rivals)])
        return label

    def _by_position(self, palms: bool) -> _Column:
        """`path label [client]`, `label path`, im2rec's layout or insightface's."""
        if len(self.others) == 1:
            return self.others[0]
        first, second = self.others[:2]
        words = _Column(self.table, self.header, [other.places[0] for other in self.others])
        if all(name_key(a) == name_key(b) for a, b in zip(words.keys, self.folders, strict=True)):
            return words  # a name with the separator in it
        if self.offsets == [1, 2]:
            sites = palms or second.count < first.count or first.links(second.keys) == first.count
            if self._confirms(first) or (sites and not second.is_rival_of(first)):
                return first
        indexed = self.offsets == [-2, -1] and first.numbers_rows
        flags = set(first.keys) <= {"0", "1"} and (
            first.count == 1 or self.table.path.suffix == ".lst"
        )
        aligned = flags and self.offsets[:2] == [-1, 1] and len(self.offsets) in (2, 6, 16)
        if (indexed or aligned) and second.is_numeric:
            return second
        if (aligned or first.numbers_rows) and self._confirms(second):
            return second
        raise self._refusal("more than one column could be the label")

    def _confirms(self, label: _Column) -> bool:
        """Whether the paths group the images as it does. Row numbers would fit any file names."""
        return len(carried_names(self.files, label.keys)) == label.count < len(self.files)

    def _refuse_lost_values(self, label: _Column) -> None:
        """A lost value would join people, and a comment that is a label would drop one."""
        for row in dict(zip(label.keys, self.table.rows, strict=True)).values():
            lost = set(filter(is_damaged, map(row.cell, label.places)))
            if lost - set(re.split(r"[/\\]", row.cell(self.path))):
                problem = f"the label {min(lost)!r} in line {row.number} stands for a lost value"
                raise self._refusal(f"{problem}. Restore it")
        for row in self.table.comments if label.places == [0] else []:
            unknown = re.match(r"#\S", row.cell(0)) and label_key(row.cell(0)[1:]) not in label.keys
            if unknown and is_image(row.cell(self.path)):
                raise row.error("# may start a label. Put the path first, or a blank after #")

    def _refuse_misfits(self, label: _Column, palms: bool) -> None:
        """Labels that contradict the folders, that a slip has parted, or that hold two palms."""
        carried, folders = carried_names(self.files, label.keys), len(set(self.folders))
        joins = label.count < folders == label.links(self.folders) and not carried
        numbers = label.numbers_rows and 1 < folders <= label.count // 2
        stated = re.fullmatch(_LABEL_HEADING, label.heading) or len(self.others) > 1
        doubted = not stated and (self.table.above or self.offsets != [1])
        if (joins and doubted) or (numbers and (doubted or label.heading == "id")):
            raise self._refusal(f"its labels do not fit the {folders} folders in its paths")
        sizes, seen = Counter(label.keys), dict[str, str]()
        for folder, key in zip(self.folders, label.keys, strict=True):
            twin = key if key in carried else seen.setdefault(_PUNCTUATION.sub("", key), key)
            if carried and key not in carried and twin == key:
                # The paths bear most labels out, so a lone one in someone's folder is a slip.
                neighbour = seen.setdefault(f"{folder}/", key)
                twin = neighbour if (sizes[key] == 1) != (sizes[neighbour] == 1) else key
            if twin != key:
                raise self._refusal(f"{twin!r} and {key!r} may be one label. Spell them alike")
        for other in self.others if palms else []:
            sides = ["".join(word[0] for word in _SIDE.findall(key)) for key in other.keys]
            if all(sides) and label.links(sides) > label.count:
                problem = "one label holds left and right hands, or both sides of a hand"
                raise self._refusal(problem, [label, other])

    def _refusal(self, problem: str, candidates: Sequence[_Column] = ()) -> BioveilError:
        shown = ", ".join(f"`{c.name}` ({c.count:,} values)" for c in candidates or self.others)
        return self.table.error(
            f"{problem}. The candidates are the columns {shown}. Name the label's column with "
            "--label-column (--data.label_column in a run), or several joined by +"
        )
