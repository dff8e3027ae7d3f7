"""From the files, folders and lists that a command names to people's photos, and to embeddings."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from bioveil._progress import progress
from bioveil.alignment import FaceAligner
from bioveil.datamodules.formats.image_lists import read_entries
from bioveil.datamodules.formats.image_set import square_pixels
from bioveil.datamodules.formats.images import list_tree, read_image, upright_rgb
from bioveil.datamodules.formats.lists import is_list
from bioveil.errors import BioveilError
from bioveil.names import folded
from bioveil.recognizers.base import Model, load_recognizer

Photo = str | Path | Image.Image
Photos = Sequence[Photo]
# The folders within a person's own that the published sets have.
_SITTING = re.compile(r"session[ _-]?\d+|frontal|profile", re.IGNORECASE)
_REMEDY = "a folder for each person, or a list of path,label"


class Embedder:
    """Embeds as the run's own evaluation does, on the CPU and one photo at a time.

    Args:
        model: A face or palm run, its checkpoint, or any `Recognizer`.
        client: The client of a federation whose model to use.
        align: True to find the face or the palm's ROI in every photo, and False to take every photo
            as a crop. By default, a photo is aligned unless it is a crop already.
    """

    def __init__(self, model: Model, client: str | None = None, align: bool | None = None) -> None:
        self.recognizer, self.align = load_recognizer(model, client), align

    def __call__(self, photos: Photos) -> Tensor:
        """Unit-length embeddings (photos, D). A photo that cannot be acquired is an error."""
        return torch.cat([self.recognizer.embed(self._pixels(photo)) for photo in _some(photos)])

    def try_each(self, photos: Photos) -> list[Tensor | str]:
        """Each photo's embedding, or the reason that there is none."""
        results: list[Tensor | str] = []
        for photo in _some(photos):
            try:
                pixels = self._pixels(photo)
            except BioveilError as error:
                results.append(str(error))
            else:
                results.append(self.recognizer.embed(pixels)[0])
        return results

    def _pixels(self, photo: Photo) -> Tensor:
        """The model's input, as a batch of one."""
        image = upright_rgb(photo) if isinstance(photo, Image.Image) else read_image(Path(photo))
        acquire: Any = FaceAligner()
        if self.recognizer.kind == "palm":
            from bioveil.hands import PalmCutter  # faces do not wait for scipy

            acquire = PalmCutter()
        if self.align is None:
            crop = acquire.unless_cropped(image)
        else:
            crop = acquire([image])[0] if self.align else image
        if isinstance(crop, str):
            raise BioveilError(f"In {photo}, {crop}. Leave it out, or add --no-align for crops.")
        return torch.from_numpy(square_pixels(crop, self.recognizer.size))[None]


def _some(photos: Photos) -> Photos:
    if isinstance(photos, str | Path) or not photos:
        raise BioveilError(f"Give a list of one photo or more, and not {photos!r}.")
    return progress(photos, "embedding", unit="photo")  # type: ignore[no-any-return]


class _Entry(NamedTuple):
    photo: Path
    label: str | None  # from a list or a subfolder
    folder: Path | None  # the one that would name the person, where no list does


def listed(paths: Sequence[Path], label_column: str | None = None) -> list[Path]:
    """Every photo, once."""
    photos = {entry.photo: None for path in paths for entry in _entries(path, label_column)}
    _announce(paths, f"{len(photos):,} images")
    return list(photos)


def by_person(
    paths: Sequence[Path], name: str | None, label_column: str | None = None
) -> dict[str, list[Path]]:
    """Each person's photos, named by a list's label, by their folder, or all by `name`."""
    entries = [entry for path in paths for entry in _entries(path, label_column)]
    labels: dict[Path, str] = {}
    for photo, label, _ in entries:
        if label and folded(labels.setdefault(photo, label)) != folded(label):
            raise BioveilError(f"{photo} is given as {labels[photo]} and as {label}. Correct one.")
    if name is None:
        _check_folders(entries)
    elif len(set(labels.values())) > 1:
        raise BioveilError("--name is for one person, and these photos are of several.")
    people: dict[str, list[Path]] = {}
    for photo in dict.fromkeys(entry.photo for entry in entries):
        owner = labels.get(photo, photo.absolute().parent.name) if name is None else name
        people.setdefault(owner, []).append(photo)
    _announce(paths, f"{len(people):,} people, {sum(map(len, people.values())):,} images")
    return people


def _entries(path: Path, label_column: str | None) -> list[_Entry]:
    if not path.exists():
        raise BioveilError(f"{path} does not exist.")
    if is_list(path):
        rows = read_entries(path, label_column=label_column)
        return [_Entry(path.parent / row.file, row.label, None) for row in rows]
    if not path.is_dir():
        return [_Entry(path, None, path.parent)]
    entries = []
    for file in list_tree(path):
        label = file.partition("/")[0] if "/" in file else None
        entries.append(_Entry(path / file, label, path / (label or "")))
    if not entries:
        raise BioveilError(f"{path} holds no images.")
    return entries


def _check_folders(entries: list[_Entry]) -> None:
    """Refuse folders that may hold more than one person."""
    # One folder of loose photos could as well be one person as a whole staff.
    loose = {folder.absolute() for _, label, folder in entries if folder and not label}
    if len(loose) == 1:
        raise BioveilError(f"Whose are the photos in {loose.pop()}? Give --name, or {_REMEDY}.")
    by_name: dict[str, Path] = {}
    for photo, label, folder in entries:
        if folder is None:
            continue
        if not all(map(_SITTING.fullmatch, photo.parent.relative_to(folder).parts)):
            raise BioveilError(
                f"{photo} lies in a deeper folder, so {label} may be no person. Give what directly "
                f"holds one folder for each person, such as {photo.parents[1]}, or a list."
            )
        twin = by_name.setdefault(folder.absolute().name, folder.absolute())
        if twin != folder.absolute():
            raise BioveilError(f"{twin} and {folder} may be two people. Give {_REMEDY}.")


def _announce(paths: Sequence[Path], counts: str) -> None:
    source = paths[0] if len(paths) == 1 else f"{len(paths):,} paths"
    print(f"Read {source}: {counts}.", file=sys.stderr)
