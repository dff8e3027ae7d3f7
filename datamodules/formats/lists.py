"""Read a list file as editors, shells and spreadsheets save it."""

import csv
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import numpy as np
from numpy.typing import NDArray

from bioveil.datamodules.formats.images import SUFFIXES, is_image
from bioveil.errors import BioveilError
from bioveil.names import folded, name_key

LIST_SUFFIXES = ".csv", ".tsv", ".txt", ".lst"
MAX_BYTES, MAX_NUMBERS_BYTES = 256 << 20, 1 << 30
_SAMPLE_BYTES, _SAMPLE_LINES = 1 << 16, 400
_NUMBER = re.compile(r"[-+]?\d[\d.,eE+-]*")
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "cp1251", "gb18030", "cp932"]
# The last two are runs of blanks, with and without blanks in the path that starts a line.
_SEPARATORS = "\t", ";", ",", "|", "path ", " "
_ENDINGS = "|".join(map(re.escape, SUFFIXES))
_FIRST_PATH = re.compile(rf'^ *((?:(?! /| \w:)[^"\n])+?(?:{_ENDINGS}))(?= +\S)', re.IGNORECASE)
_NAME_PART = "(first|given|middle|last|sur|family|fore)names?"
_ERROR = r"\#(N/A|NV|[A-Z/0]+[!?])"  # a spreadsheet's, which starts no comment
_DAMAGE = re.compile(
    rf"""{_ERROR} | \#{{4,}} | nan|NaN|NA|<NA>|None|NULL|null | (?i:n/a|unknown) | -1?(\.0)?
    | \d([.,]\d{{1,14}})?E\+\d\d | \d\.\d{{1,14}}e\+[1-9]\d   # a long number, rounded
    | \d\d?-[A-Z][a-z]{{2}}                               # taken for a date
    | .*[?\ufffd].*                                      # letters that the encoding lacked
    """,
    re.VERBOSE,
)
Score = Callable[[list[str]], int]  # how much a line's filled cells look like data. 0: not at all


class Row(NamedTuple):
    path: Path
    number: int
    cells: list[str]

    @property
    def fields(self) -> list[str]:
        """The cells that are filled."""
        return list(filter(None, self.cells))

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def text(self, columns: Iterable[int]) -> str:
        return " ".join(filter(None, map(self.cell, columns)))

    def columns(self, heading: str) -> list[int]:
        """Where this header has a heading that fits the pattern, whatever its case and blanks."""
        return [n for n, cell in enumerate(self.cells) if re.fullmatch(heading, name_key(cell))]

    def name_parts(self) -> list[int]:
        """Where this header has the parts of a name, as `name` and `surname`. Two or more."""
        choices = self.columns(_NAME_PART), self.columns(f"{_NAME_PART}|name")
        return next((parts for parts in choices if len(parts) > 1), [])

    def error(self, problem: str) -> BioveilError:
        return BioveilError(f"{self.path}, {self}: {problem}.")

    def __str__(self) -> str:
        return f"line {self.number}: {str(self.cells)[:160]}"


class Table(NamedTuple):
    """`rows` start at the first line of data. The titles and the header are `above` them."""

    path: Path
    encoding: str
    separator: str
    above: list[Row]
    rows: list[Row]
    comments: list[Row]

    def header(self, heading: str) -> Row:
        """The last line above the data with such a heading, even after a `#`. Else an empty one."""
        comments = [row for row in self.comments if self.rows and row.number < self.rows[0].number]
        headers = [row for row in comments + self.above if row.columns(heading)]
        return headers[-1] if headers else Row(self.path, 0, [])

    def filled(self) -> list[int]:
        """The columns that hold anything."""
        return sorted({n for row in self.rows for n, cell in enumerate(row.cells) if cell})

    def error(self, problem: str) -> BioveilError:
        shown = "".join(f"\n  {row}" for row in self.above[-2:] + self.rows[:3])
        return BioveilError(f"{self.path}: {problem}. Its first lines were read as{shown}")


def is_list(path: Path) -> bool:
    return path.suffix.lower() in LIST_SUFFIXES and not path.is_dir()


def is_damaged(label: str) -> bool:
    """Whether this is what a spreadsheet or a script writes where it has lost a value."""
    return _DAMAGE.fullmatch(label) is not None


def read_table(
    path: Path, score: Score, is_data: Score | None = None, sample: bool = False
) -> Table:
    """Split by the separator that scores best, and set blank lines and `#` comments aside.

    `is_data` says of a line that its `#` starts a real name. With `sample` only the start is read.
    """
    if not path.is_file():
        raise BioveilError(f"The list {path} does not exist.")
    if not sample and path.stat().st_size > MAX_BYTES:
        raise BioveilError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a list.")
    encoding = _encoding(path, sample)

    def rows(separator: str, count: int | None) -> Iterator[Row]:
        with path.open(encoding=encoding, errors="replace") as file:
            yield from _split(path, itertools.islice(file, count), separator)

    wanted = _SAMPLE_LINES if sample else None
    for count in _SAMPLE_LINES, wanted:  # a list may start with many lines about other people
        totals = {s: sum(score(row.fields) for row in rows(s, count)) for s in _SEPARATORS}
        if any(totals.values()):
            break
    separator = max(totals, key=totals.__getitem__)
    table = Table(path, encoding, separator[-1], [], [], [])
    for row in rows(separator, wanted):
        fields = row.fields
        if any(score(line.split(separator[-1])) > 1 for line in "".join(fields).split("\n")[1:]):
            raise row.error("a quotation mark is not closed, and takes in the next lines")
        hashed = fields[0].startswith("#") and not re.fullmatch(_ERROR, fields[0])
        if hashed and not (is_data and is_data(fields)):
            table.comments.append(row)
        elif not table.rows and not score(fields):
            table.above.append(row)
        elif not table.above or row.cells != table.above[-1].cells:  # joined lists repeat a header
            table.rows.append(row)
    if not (table.above or table.rows or table.comments):
        raise BioveilError(f"The list {path} is empty.")
    return table


def read_numbers(path: Path, count: int, form: str, named: bool = False) -> NDArray[Any]:
    """Each line's `count` `numbers`, after the name of a `file` if `named`.

    15 million lines are too many to hold as rows of strings. `form` describes a line.
    """

    def score(cells: list[str]) -> int:
        # Lenient, lest a damaged first line pass for a title.
        data = [is_image(cell) or bool(_NUMBER.fullmatch(cell)) for cell in cells]
        return (data[0] or sum(data) > 1) * (1 + (len(cells) == count + named))

    # Among the data `#` starts no comment, or a spreadsheet's #N/A would hide its line.
    table = read_table(path, score, lambda cells: score(cells) > 1, sample=True)
    if not table.rows:
        raise table.error(f"each line needs {form}")
    if path.stat().st_size > MAX_NUMBERS_BYTES:
        raise BioveilError(f"{path} is over {MAX_NUMBERS_BYTES >> 20} MiB, the limit.")
    number, line = table.rows[0].number - 1, ""

    def plain(lines: Iterable[str]) -> Iterator[str]:
        nonlocal number, line
        for line in itertools.islice(lines, number, None):
            number += 1
            text = line.replace(table.separator, " ").replace('"', " ").lstrip("\ufeff")
            yield text if table.separator == " " else text.replace(",", ".")  # a decimal comma

    kind = np.dtype([("file", object)] * named + [("numbers", float, (count,))])
    try:
        with path.open(encoding=table.encoding, errors="replace") as file:
            return np.loadtxt(plain(file), kind, comments=None, ndmin=1)
    except ValueError as error:
        raise Row(path, number, [line.strip()]).error(f"expected {form}. Restore it") from error


def _encoding(path: Path, sample: bool) -> str:
    with path.open("rb") as file:
        content = file.read(_SAMPLE_BYTES if sample else None)
    # Paths and codes are no prose, so the library may not turn an encoding down as untidy.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: not match.encoding.startswith("utf"), default=None)
    if match is None or (b"\0" in content and not match.bom):
        raise BioveilError(f"{path} is not text in an encoding that is known. Save it as UTF-8.")
    if not sample and not match.encoding.startswith("utf"):
        # A code page is a guess. Under a wrong one, two names may seem to differ only in case.
        words = {w.lower() if w.isascii() else w for w in re.split('[\t\r\n ,;|"]', str(match))}
        if len(set(map(folded, words))) < len(words):
            raise BioveilError(f"Two names in {path} merge in {match.encoding}. Save it as UTF-8.")
    return match.encoding


def _split(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    lines = (line.lstrip("\ufeff") for line in lines)
    if " " in separator:  # a spreadsheet that held each line in one cell may have padded it
        lines = (re.sub("[\t\xa0]", " ", line).rstrip(",;| \n") + "\n" for line in lines)
    if separator == "path ":
        lines = (_FIRST_PATH.sub(r'"\1"', line) for line in lines)
    reader, number = csv.reader(lines, delimiter=separator[-1], skipinitialspace=True), 1
    try:
        for cells in reader:
            if re.search(r"[^\s,;|]", "".join(cells)):
                # Interned, since a long table repeats most of its cells.
                yield Row(path, number, list(map(sys.intern, map(str.strip, cells))))
            number = reader.line_num + 1
    except csv.Error as error:
        raise BioveilError(f"{path}, line {number}: {error}. Close its quotation marks.") from error
