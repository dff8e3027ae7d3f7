"""The lines of each kind of pair list. A damaged list is an error: it would change the score."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from bioveil.datamodules.formats.image_lists import PATH_HEADING
from bioveil.datamodules.formats.images import Finder, find, is_image, with_slashes
from bioveil.datamodules.formats.lists import Row, Table, read_table
from bioveil.errors import BioveilError
from bioveil.metrics.protocols import FOLDS
from bioveil.names import folded, label_key, whole_number

PAIR_NAME = re.compile(r"pairs|(?<![a-z])pair(?!ed)|_ann$", re.IGNORECASE)
_LABEL_HEADING = "label|(is)?(same|match|mated|genuine)|target"
_ONE_PERSON = "1|true|yes|same|match(ed)?|mated|genuine|positive"
_TWO_PEOPLE = r"0|-1(\.0)?|false|no|diff(erent)?|impost[eo]r|negative"
_NEGATION = r"(non?|not|mis|un)[\W_]?"
_FORMS = "two paths and a label of 1 or 0, or LFW's `name i j` and `name i name j`"


class Trial(NamedTuple):
    """Two images as the list names them. `fold` is None where it does not say."""

    first: str
    second: str
    mated: bool
    fold: int | None
    row: Row


def read_trials(path: Path) -> list[Trial]:
    """Lines of two paths and a label, of LFW's names and numbers, or of one path each."""
    finder = Finder(path.parent)

    def score(cells: list[str]) -> int:
        # A blank within a path that does not exist was more likely a separator.
        lost = (" " in image and not finder.find(image) for image in filter(is_image, cells))
        return 2 * _score(cells) - any(lost)

    table = read_table(path, score, lambda cells: any(map(finder.stored, cells[:1])))
    if not table.rows:
        raise table.error(
            f"this is no pair list that bioveil knows. Write its lines as {_FORMS}, or move it "
            "away to have pairs drawn"
        )
    images = sum(map(is_image, table.rows[0].cells))
    return _by_path(table) if images > 1 else _by_line(table) if images else _by_name(table)


def holds_pairs(path: Path) -> bool:
    """Whether a list's first lines are pairs. Mated ones alone could be `name age sex` too."""
    with suppress(BioveilError):
        table = read_table(path, _score, sample=True)
        if PAIR_NAME.search(path.stem) and table.rows:
            first = table.rows[0].fields
            if len(first) == 1 or _named(first):
                return True
        if {len(row.fields) for row in table.rows if _named(row.fields)} == {3, 4}:
            return True
        two_images = sum(sum(map(is_image, row.cells)) == 2 for row in table.rows)
        # An image list may have a second image, such as a mask, beside its `path`.
        masked = len(table.header(PATH_HEADING).columns(PATH_HEADING)) == 1
        return 2 * two_images > len(table.rows) and not masked
    return False


def cfp_trials(root: Path, kind: str) -> list[Trial]:
    """`kind` is FP or FF. A pair is two numbers of `Pair_list_F.txt` or `Pair_list_P.txt`."""

    def rows(file: str) -> list[Row]:
        path = find(root, f"Protocol/{file}") or root / "Protocol" / file
        return read_table(path, lambda cells: len(_numbers(cells[:1])) * min(len(cells), 2)).rows

    images: dict[tuple[str, int], str] = {}
    for pose in set(kind):
        for row in rows(f"Pair_list_{pose}.txt"):
            number = whole_number(row.fields[0])
            if number is None or (pose, number) in images or len(row.fields) != 2:
                raise row.error("expected a new number and an image's path")
            images[pose, number] = re.sub(r"^(\.\./)+", "", with_slashes(row.fields[1]))
    trials = []
    for fold, name in itertools.product(range(FOLDS), ("same", "diff")):
        for row in rows(f"Split/{kind}/{fold + 1:02d}/{name}.txt"):
            numbers = _numbers(row.fields)
            if len(numbers) != 2:
                raise row.error("expected two image numbers")
            first, second = map(images.get, zip(kind, numbers, strict=True))
            if not first or not second:
                raise row.error("Protocol/Pair_list_F.txt or _P.txt has no image of that number")
            trials.append(Trial(first, second, name == "same", fold, row))
    return _balanced(trials, root / "Protocol/Split" / kind)


def folder_of(file: str) -> str:
    return with_slashes(file).rpartition("/")[0]


def _by_path(table: Table) -> list[Trial]:
    rows, width = table.rows, range(len(table.rows[0].cells))
    header = table.header(f"{_LABEL_HEADING}|fold|split")
    images = [n for n in width if is_image(rows[0].cells[n])]
    folds = [n for word in ("fold", "split") for n in header.columns(word)]
    folds = [n for n in folds if any(_numbers([row.cell(n)]) for row in rows)]
    unused = header.columns(_LABEL_HEADING) or [n for n in width if n not in folds]
    labels = [n for n in unused if all(_mated(row.cell(n)) is not None for row in rows[:3])]
    if len(images) != 2 or not labels:
        raise table.error(f"expected {_FORMS}. Among more columns, head the label's `same`")
    heading = "".join(row.cell(labels[0]) for row in table.above[-1:])
    if re.search("diff|mism|impost|non|not", heading, re.IGNORECASE):
        raise table.error("its 1 may mean two people. Write 1 for one person, under `same`")
    trials = []
    for row in rows:
        first, second = map(row.cell, images)
        mated, *others = {_mated(row.cell(n)) for n in labels}
        if not is_image(first) or not is_image(second) or mated is None or others:
            raise row.error("expected two images' paths, and one label of 1 or 0. Head it `same`")
        fold = whole_number(row.cell(folds[0])) if folds else None
        if folds and fold is None:
            raise row.error("its fold must be a number")
        trials.append(Trial(first, second, mated, fold, row))
    return trials


def _by_line(table: Table) -> list[Trial]:
    """Two lines a pair: CALFW's and CPLFW's `file label`, or SLLFW's bare `person/file`."""
    rows = table.rows
    if len(rows) % (4 * FOLDS):
        raise table.error(f"its {len(rows)} paths do not make {FOLDS} even folds of pairs")
    trials, dealt = [], Counter[bool]()
    has_folds = any(_numbers(row.fields[1:]) > [1] for row in rows)
    for both in zip(rows[::2], rows[1::2], strict=True):
        first, second = (row.fields[0] for row in both)
        label, other = (_numbers(row.fields[1:]) for row in both)
        if rows[0].fields[1:]:  # its folders are those of the photos, and not of the crops
            first, second = (with_slashes(file).rpartition("/")[2] for file in (first, second))
        elif is_image(first) and is_image(second):
            label = other = [int(folded(folder_of(first)) == folded(folder_of(second)))]
        if len(label) != 1 or label != other or label[0] > FOLDS:
            raise both[1].error(f"each line of a pair needs an image and one label, 0 to {FOLDS}")
        mated = label[0] > 0
        # CALFW's labels are the folds of its mated pairs. All others are dealt in tenths.
        fold = label[0] - 1 if mated and has_folds else dealt[mated] * FOLDS // (len(rows) // 4)
        dealt[mated] += 1
        trials.append(Trial(first, second, mated, fold, both[1]))
    return _balanced(trials, table.path)


def _by_name(table: Table) -> list[Trial]:
    """LFW's `pairs.txt` starts with `folds count`, its Dev lists with `count`, and RFW's bare."""
    lines = (_numbers(re.split(r"[\s,;|]+", " ".join(row.fields))) for row in table.above[::-1])
    *folds, count = next((numbers for numbers in lines if len(numbers) in (1, 2)), [0])
    promised = 2 * count * (folds[0] if folds else 1)
    if (folds or count) and promised != len(table.rows):
        raise table.error(
            f"it has {len(table.rows)} lines of pairs, but its header promises {promised}. "
            "Restore the original list"
        )
    if not count and len(table.rows) % (2 * FOLDS):
        raise table.error(f"it must start with a header, as `10 300`, or make {FOLDS} even folds")
    trials = []
    for position, row in enumerate(table.rows):
        images = _named(row.fields)
        if not images:
            raise row.error("expected `name i j` or `name i name j`")
        fold = position // (2 * count) if folds else None
        trials.append(Trial(images[0], images[1], len(row.fields) == 3, fold, row))
    return _balanced(trials, table.path, range(folds[0]) if folds else [None])


def _balanced(
    trials: list[Trial], source: Path, folds: Sequence[int | None] = range(FOLDS)
) -> list[Trial]:
    counts = Counter((trial.fold, trial.mated) for trial in trials)
    sizes = [(counts[fold, True], counts[fold, False]) for fold in folds]
    if not trials or len({size for both in sizes for size in both}) > 1:
        raise BioveilError(
            f"{source}: every fold needs equally many mated and non-mated pairs, but they have "
            f"{sizes}. Lines are missing, repeated or out of order; restore the original list."
        )
    return trials


def _score(cells: list[str]) -> int:
    images = min(sum(map(is_image, cells)), 2)
    return images + min(len(cells), 3) - 1 if images else 3 * bool(_named(cells))


def _named(cells: list[str]) -> list[str]:
    """The two images of `name i j` or `name i name j`, without their suffix."""
    cells = [*cells[:2], cells[0], cells[2]] if len(cells) == 3 else cells
    numbers = _numbers(cells[1::2])
    if len(cells) != 4 or not numbers or is_image(cells[0]):
        return []
    return [f"{name}/{name}_{n:04d}" for name, n in zip(cells[::2], numbers, strict=True)]


@lru_cache(64)
def _mated(cell: str) -> bool | None:
    if re.fullmatch(f"{_TWO_PEOPLE}|{_NEGATION}({_ONE_PERSON})", label_key(cell)):
        return False
    return True if re.fullmatch(_ONE_PERSON, label_key(cell)) else None


def _numbers(words: list[str]) -> list[int]:
    """Empty unless all are numbers."""
    numbers = [number for number in map(whole_number, words) if number is not None]
    return numbers if len(numbers) == len(words) else []
