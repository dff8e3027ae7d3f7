"""The 1:1 protocols that a set comes with: which lists they are, and which images they name."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bioveil.datamodules.formats.image_set import Faces, packed
from bioveil.datamodules.formats.images import (
    Finder,
    find,
    is_image,
    list_tree,
    natural,
    scan_folder,
    with_slashes,
)
from bioveil.datamodules.formats.insightface import BinFaces
from bioveil.datamodules.formats.lists import Row, is_list
from bioveil.datamodules.formats.trials import (
    PAIR_NAME,
    Trial,
    cfp_trials,
    folder_of,
    holds_pairs,
    read_trials,
)
from bioveil.errors import BioveilError
from bioveil.metrics.protocols import FOLDS, Pairs
from bioveil.names import folded

_UNREAD_TABLES = ".xlsx", ".xls", ".ods", ".json", ".mat"


class PairedFaces(Faces):
    """The images that pair lists name. They are labelled if their paths say who is in them."""

    def __init__(self, root: Path, lists: list[Path]) -> None:
        self.trials: dict[Path, list[Trial]] = {}
        for path in _scored(lists):
            folder = _rfw_images(path) or path.parent
            self.trials[path] = _Images(folder, root).resolved(read_trials(path))
        trials = [trial for listed in self.trials.values() for trial in listed]
        person = _person_in(trials)
        files = sorted({f for t in trials for f in t[:2]}, key=lambda file: (natural(file), file))
        people = [person(file) if person else "" for file in files]
        if all(map(_rfw_images, lists)):  # which files some people under two groups
            people = [name.rpartition("/")[2] for name in people]
        labels = {name: label for label, name in enumerate(dict.fromkeys(people))}
        names = [name.rpartition("/")[2] for name in labels if person]
        super().__init__(root, names, np.array([labels[name] for name in people]), packed(files))
        self.labelled = person is not None


def listed_pairs(name: str, faces: Faces) -> dict[str, Pairs]:
    """The protocols that come with a set, by the names of their rates. Empty if it has none."""
    if isinstance(faces, BinFaces):
        mated = torch.from_numpy(faces.mated)
        return {name: Pairs(torch.arange(len(faces)).view(-1, 2), mated, _folds(mated))}
    if isinstance(faces, PairedFaces):
        return _named(name, faces.trials, faces)
    if faces.listed or not faces.root.is_dir():
        return {}
    resolved = _Images(faces.root, faces.root, faces.files()).resolved
    if find(faces.root, "Data/Images") and find(faces.root, "Protocol"):
        by_kind = {Path(kind): resolved(cfp_trials(faces.root, kind)) for kind in ("FP", "FF")}
        return _named(name, by_kind, faces)
    crossed = crossed_list(faces.root)
    lists = [crossed] if crossed else _scored(pair_lists_of(faces.root))
    for file in [] if lists else scan_folder(faces.root).others:
        if PAIR_NAME.search(file) and file.lower().endswith(_UNREAD_TABLES):
            raise BioveilError(f"{faces.root / file} cannot be read. Save it as CSV.")
    return _named(name, {path: resolved(read_trials(path)) for path in lists}, faces)


def crossed_list(root: Path) -> Path | None:
    """The pair list of CALFW or CPLFW."""
    return find(root, "pairs_CALFW.txt") or find(root, "pairs_CPLFW.txt")


def pair_lists_of(root: Path) -> list[Path]:
    """Those in a folder, or else where RFW and the `_ann.txt` downloads keep its lists."""
    lists = [root / name for name in scan_folder(root).others if is_list(root / name)]
    lists = [path for path in lists if PAIR_NAME.search(path.stem) or holds_pairs(path)]
    if lists:
        return lists
    whole = root.resolve()
    rfw = [*root.glob("txts/*/*_pairs.txt"), *root.glob("test/txts/*/*_pairs.txt")]
    rfw += [p for p in whole.parent.parent.glob("txts/*/*_pairs.txt") if _rfw_images(p) == whole]
    beside = whole.with_name(re.sub(r"_\d+x\d+$", "_ann.txt", whole.name)) if whole.name else whole
    return sorted(rfw) or [beside] * beside.is_file()


def names_no_people(path: Path) -> bool:
    """Whether a list pairs images across the folders beside it, so that those are no people."""
    with suppress(BioveilError):  # which matters once the list is scored
        trials = read_trials(path)
        exists = Finder(path.parent).find(trials[0].first)
        return bool(exists) and _person_in(trials) is not folder_of
    return any(path.parent.glob(f"{glob.escape(path.stem.removesuffix('ann'))}[0-9]*x[0-9]*"))


class _Images:
    """Finds an image by the end of its path. Aligned copies often have another suffix."""

    def __init__(self, folder: Path, root: Path, files: list[str] | None = None) -> None:
        self._finder, self._root, self._files = Finder(folder), root, files

    def resolved(self, trials: list[Trial]) -> list[Trial]:
        """With each image as it is stored, relative to `root`."""
        stored: dict[str, str] = {}
        for trial in trials:
            for typed in trial.first, trial.second:
                if typed not in stored:
                    file = self._find(typed, trial.row)
                    stored[typed] = os.path.relpath(self._finder.folder / file, self._root)
        return [t._replace(first=stored[t.first], second=stored[t.second]) for t in trials]

    @cached_property
    def _by_end(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for file in self._files or list_tree(self._finder.folder):
            parts = folded(_stem(file)).split("/")
            for start in range(len(parts)):
                index.setdefault("/".join(parts[start:]), []).append(file)
        return index

    def _find(self, typed: str, row: Row) -> str:
        stored = not self._files and is_image(typed) and self._finder.find(typed)
        if stored:
            return stored
        typed = with_slashes(typed)
        # LFW's lists name no folder, so its images may as well lie in one.
        other = self._finder.shortened(typed) if is_image(typed) else typed.rpartition("/")[2]
        for end in typed, other:
            files, stem = self._by_end.get(folded(_stem(end)), []), _stem(end)
            files = [file for file in files if folded(_stem(file)) == folded(stem)] or files
            files = [file for file in files if _stem(file).endswith(stem)] or files
            files = [file for file in files if folded(file).endswith(folded(end))] or files
            if len(set(map(_stem, files))) > 1:
                raise row.error(f"{typed} could be {files[0]} or {files[-1]}. Keep one of them")
            if files:
                return files[-1]
        raise row.error(
            f"there is no image {_stem(typed)}.* in {self._finder.folder}, and leaving it out "
            "would change the score"
        )


def _scored(lists: list[Path]) -> list[Path]:
    """`pairs.txt` is the protocol of its set, whatever lists lie beside it."""
    main = [path for path in lists if path.stem.lower() == "pairs"]
    return [path for path in main if path.suffix.lower() == ".txt"] or main or lists


def _named(name: str, by_list: dict[Path, list[Trial]], faces: Faces) -> dict[str, Pairs]:
    named: dict[str, Pairs] = {}
    for path, trials in by_list.items():
        tag = re.sub(r"[\W_]+", "_", PAIR_NAME.sub("", path.stem.lower())).strip("_")
        # LFW's Dev lists must not pass for its protocol.
        rates = name if len(by_list) == 1 and not tag.startswith("dev") else f"{name}-{tag}"
        if rates in named:
            raise BioveilError(f"{path} and another pair list would both be {rates}. Rename one.")
        named[rates] = _pairs(trials, faces)
    return named


def _pairs(trials: list[Trial], faces: Faces) -> Pairs:
    index = {file: n for n, file in enumerate(faces.files())}
    images = torch.tensor([(index[trial.first], index[trial.second]) for trial in trials])
    mated = torch.tensor([trial.mated for trial in trials])
    first, second = faces.labels[images.numpy()].T
    contradicted = np.flatnonzero((first == second) != mated.numpy())
    if faces.labelled and contradicted.size:
        trial = trials[contradicted[0]]
        people = "one person" if trial.mated else "two people"
        raise trial.row.error(f"{trial.first} and {trial.second} should show {people}")
    if trials[0].fold is None:
        return Pairs(images, mated, _folds(mated))
    folds = torch.tensor([trial.fold for trial in trials])
    return Pairs(images, mated, folds.unique(return_inverse=True)[1])


def _folds(mated: Tensor) -> Tensor:
    """Consecutive tenths, as insightface has them, or tenths of each kind if one would lack it."""
    parts = mated.tensor_split(FOLDS)
    folds = torch.arange(FOLDS).repeat_interleave(torch.tensor([len(part) for part in parts]))
    if any(part.all() or not part.any() for part in parts):
        for kind in mated, ~mated:
            count = int(kind.sum())
            folds[kind] = torch.arange(count) * FOLDS // max(count, 1)
    return folds


def _person_in(trials: Sequence[Trial]) -> Callable[[str], str] | None:
    """The part of a path that tells most mated pairs from most others, if there is one."""
    for person in folder_of, lambda file: _stem(file).rpartition("_")[0]:
        who = cache(person)
        votes = Counter((t.mated, who(t.first) == who(t.second)) for t in trials)
        if (votes[True, True] > votes[True, False]) != (votes[False, True] > votes[False, False]):
            return person
    return None


def _rfw_images(path: Path) -> Path | None:
    """`data/African` for `txts/African/African_pairs.txt`."""
    above = path.resolve().parent
    images = above.parent.with_name("data") / above.name if above.parent.name == "txts" else None
    return images if images and images.is_dir() else None


def _stem(file: str) -> str:
    return file.rpartition(".")[0] if is_image(file) else file
