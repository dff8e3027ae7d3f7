"""IJB-B and IJB-C as insightface distributes them: `loose_crop`, and three lists in `meta`."""

import bisect
import hashlib
import itertools
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy import sparse

from bioveil.alignment import FACE_POINTS, FACE_SIDE, crop
from bioveil.datamodules.formats.image_set import Faces, packed
from bioveil.datamodules.formats.images import is_image, scan_folder
from bioveil.datamodules.formats.lists import read_table
from bioveil.datamodules.formats.paths import Finder, find
from bioveil.errors import BioveilError
from bioveil.metrics.protocols import Templates

LISTS = "_name_5pts_score.txt", "_face_tid_mid.txt", "_template_pair_label.txt"
# Images and pairs. Nothing else would show that a list was cut off at the end of a line.
_OFFICIAL = {"ijbb": (227_630, 8_010_270), "ijbc": (469_375, 15_658_489)}
MAX_BYTES = 1 << 30
_CHARACTERS_AT_ONCE = 1 << 20
_RESTORE = "Restore the original lists."


def ijb_names(root: Path) -> list[str]:
    """What the lists in `meta` start with, such as `ijbc`. Empty for any other layout."""
    meta = find(root, "meta")
    files = [name.lower() for name in scan_folder(meta).others] if meta and meta.is_dir() else []
    return sorted({f.removesuffix(end) for f in files for end in LISTS if f.endswith(end)})


class TemplateFaces(Faces):
    """Each image is aligned by its listed landmarks as it is read."""

    labelled = False

    def __init__(self, root: Path) -> None:
        name, *others = ijb_names(root)
        if others:
            raise BioveilError(f"{root}/meta has lists of {name} and {others[0]}. Keep one set's.")
        faces, media, pairs = (
            find(root, f"meta/{name}{end}") or root / f"meta/{name}{end}" for end in LISTS
        )
        listed = _read_numbers(faces, 11, "an image, x and y of five landmarks, and a score", True)
        placed = _read_numbers(media, 2, "an image, its template and its medium", True)
        _check_alike(faces, listed["file"], media, placed["file"])
        scores, points = listed["numbers"][:, -1], listed["numbers"][:, :-1]
        self._points = points[:, ::2] + 1j * points[:, 1::2]
        usable = (scores >= 0) & (scores <= 1) & (self._points != self._points[:, :1]).any(1)
        if not usable.all():
            raise BioveilError(
                f"{faces}: {listed['file'][usable.argmin()]} needs landmarks that lie apart, and "
                f"then a score from 0 to 1. {_RESTORE}"
            )
        files = packed(_stored(root, listed["file"], faces))
        super().__init__(root, [], np.zeros(len(files), np.int64), files)
        self.templates = _templates(placed["numbers"], scores, media, pairs)
        self.flags: tuple[str, ...] = ()
        official = _OFFICIAL.get(name)
        if official not in (None, (len(self), len(self.templates.mated))):
            self.flags = ("not {}'s {:,} images and {:,} pairs".format(name, *official),)

    def image(self, index: int) -> Image.Image:
        # Not smoothed, since insightface's published rates come from crops that are not.
        return crop(super().image(index), self._points[index], FACE_POINTS, FACE_SIDE, smooth=False)

    def fingerprint(self) -> str:
        parts = super().fingerprint().encode() + self._points.astype("<c16").tobytes()
        return hashlib.sha256(parts).hexdigest()[:16]


def _check_alike(first: Path, images: NDArray[Any], second: Path, other: NDArray[Any]) -> None:
    """insightface joins the two lists by line, whatever images they name."""
    if len(images) != len(other):
        raise BioveilError(
            f"{first} has {len(images):,} images, and {second.name} has {len(other):,}. {_RESTORE}"
        )
    if (images != other).any():
        at = (images != other).argmax()
        raise BioveilError(
            f"Image {at + 1:,} is {images[at]} in {first}, and {other[at]} in {second.name}. Both "
            f"must list the same images in the same order. {_RESTORE}"
        )


def _stored(root: Path, names: NDArray[Any], source: Path) -> list[str]:
    """A missing image shows now, and not after hours of embedding."""
    folder = find(root, "loose_crop") or root / "loose_crop"
    stored = list(map(Finder(folder).find, names))
    if None in stored:
        raise BioveilError(
            f"{folder} lacks {stored.count(None):,} of the images in {source.name}, such as "
            f"{names[stored.index(None)]}, and leaving them out would change the score."
        )
    return [file if file[0] == "/" else f"{folder.name}/{file}" for file in filter(None, stored)]


def _templates(placed: NDArray[Any], scores: NDArray[Any], media: Path, path: Path) -> Templates:
    """`placed` is each image's template and medium. A medium counts once in each template."""
    fraction = placed != placed.round()
    if fraction.any():
        raise BioveilError(
            f"{media} has {placed[fraction][0]} for a template or medium. {_RESTORE}"
        )
    numbers, of_images = np.unique(placed[:, 0], return_inverse=True)
    _, medium, frames = np.unique(placed, axis=0, return_inverse=True, return_counts=True)
    listed = _read_numbers(path, 3, "two templates, and 1 for one person or 0 for two")["numbers"]

    def check(right: NDArray[np.bool_], problem: str) -> None:
        if not right.all():
            line = " ".join(f"{number:.15g}" for number in listed[right.argmin()])
            raise BioveilError(f"{path} has the pair `{line}`, {problem}. {_RESTORE}")

    pairs, mated = np.empty((len(listed), 2), np.int32), listed[:, 2] == 1
    check(mated | (listed[:, 2] == 0), "whose label is neither 1 nor 0")
    for side in 0, 1:
        pairs[:, side] = np.searchsorted(numbers[:-1], listed[:, side])
        check(numbers[pairs[:, side]] == listed[:, side], f"and {media.name} lacks its template")
    check(pairs[:, 0] != pairs[:, 1], "which compares a template with itself")
    if mated.all() or not mated.any():
        raise BioveilError(f"{path} needs both mated and non-mated pairs. {_RESTORE}")
    # The lists name no people, but the mated pairs join each person's templates.
    links = sparse.coo_array((mated[mated], pairs[mated].T), (len(numbers),) * 2)
    people = sparse.csgraph.connected_components(links, directed=False)[1]
    same = people[pairs[:, 0]] == people[pairs[:, 1]]
    check(same == mated, "though its mated pairs make these two templates one person's")
    parts = of_images, scores / frames[medium.ravel()], people, pairs, mated
    return Templates(*map(torch.from_numpy, parts))


def _read_numbers(path: Path, count: int, form: str, named: bool = False) -> NDArray[Any]:
    """Each line's `count` finite `numbers`, after the name of a `file` if `named`.

    15 million lines are too many to hold as rows of strings. `form` describes a line.
    """

    def score(cells: list[str]) -> int:
        # Lenient, lest a damaged first line pass for a title.
        data = [bool(is_image(cell) or re.fullmatch(r"[-+]?\d[\d.,eE+-]*", cell)) for cell in cells]
        return (data[0] or sum(data) > 1) * (1 + (len(cells) == count + named))

    def parsed(lines: list[str]) -> NDArray[Any] | None:
        text = "".join(lines).replace(table.separator, " ").replace('"', " ").replace("\ufeff", "")
        if table.separator in ";\t":
            text = text.replace(",", ".")  # a spreadsheet's decimal comma
        try:
            with warnings.catch_warnings(action="ignore"):  # of lines that are all blank
                part = np.loadtxt(text.split("\n"), kind, comments=None, ndmin=1)
        except ValueError:
            return None
        return part if np.isfinite(part["numbers"]).all() else None

    # Among the data `#` starts no comment, or a spreadsheet's #N/A would hide its line.
    table = read_table(path, score, lambda cells: score(cells) > 1, sample=True)
    if path.stat().st_size > MAX_BYTES:
        raise BioveilError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for IJB's lists.")
    if not table.rows:
        raise table.error(f"each line needs {form}")
    kind = np.dtype([("file", object)] * named + [("numbers", float, (count,))])
    number, parts = table.rows[0].number, []
    with path.open(encoding=table.encoding, errors="replace") as file:
        list(itertools.islice(file, number - 1))
        while lines := file.readlines(_CHARACTERS_AT_ONCE):
            part = parsed(lines)
            if part is None:
                ends = range(1, len(lines) + 1)
                bad = bisect.bisect_left(ends, True, key=lambda end: parsed(lines[:end]) is None)
                raise BioveilError(
                    f"{path}, line {number + bad}, is {lines[bad].strip()[:120]!r}: expected "
                    f"{form}. Restore the original list."
                )
            parts.append(part)
            number += len(lines)
    return np.concatenate(parts)
