"""From the files, folders and lists that a command names to people's photos, and to embeddings."""

import re
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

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
from bioveil.recognizers.loader import Model, load_recognizer

if TYPE_CHECKING:
    from bioveil.hands import PalmCutter

Photo = str | Path | Image.Image
_BATCH = 16
# The folders within a person's own that the published sets have.
_SITTING = re.compile(r"session[ _-]?\d+|frontal|profile", re.IGNORECASE)


class _Unreadable(str):
    """A reason that names its file already."""


class Embedder:
    """Embeds as the run's own evaluation does, on the CPU.

    Args:
        model: A face or palm run, its checkpoint, or any `Recognizer`.
        client: The client of a federation whose model to use.
        align: True to find the face or the palm's ROI in every photo, and False to take every photo
            as a crop. By default, a photo is aligned unless it is a crop already.
        kind: `face` or `palm`, to refuse a model of the other kind.

    Attributes:
        kind: `face` or `palm`.
        seen: The people or palms that it was trained and validated on.
    """

    def __init__(
        self,
        model: Model,
        client: str | None = None,
        align: bool | None = None,
        kind: str | None = None,
    ) -> None:
        recognizer = load_recognizer(model, client, kind)
        self.recognizer, self.align = recognizer, align
        self.kind, self.size, self.seen = recognizer.kind, recognizer.size, list(recognizer.seen)

    @property
    def fingerprint(self) -> str:
        """Tells this model's embeddings from any other's."""
        return self.recognizer.fingerprint

    def __call__(self, photos: Sequence[Photo]) -> Tensor:
        """Unit-length embeddings (photos, D). A photo that cannot be acquired is an error."""
        embeddings = []
        for photo, result in zip(photos, self.try_each(photos), strict=True):
            if isinstance(result, _Unreadable):
                raise BioveilError(result)
            if isinstance(result, str):
                raise BioveilError(
                    f"Not acquired: in {photo}, {result}. Leave it out, or add --no-align if every "
                    "photo is a crop."
                )
            embeddings.append(result)
        return torch.stack(embeddings)

    def try_each(self, photos: Sequence[Photo]) -> list[Tensor | str]:
        """Each photo's embedding, or the reason that there is none."""
        if isinstance(photos, str) or not photos:
            raise BioveilError("Give a list of one photo or more.")
        results: list[Tensor | str] = []
        for start in progress(range(0, len(photos), _BATCH), "embedding"):
            crops = [self._pixels(photo) for photo in photos[start : start + _BATCH]]
            acquired = [crop for crop in crops if isinstance(crop, Tensor)]
            embeddings = iter(self.recognizer.embed(torch.stack(acquired)) if acquired else ())
            results += [crop if isinstance(crop, str) else next(embeddings) for crop in crops]
        return results

    def embed_crops(self, crops: Sequence[Image.Image]) -> Tensor:
        """Of RGB images that are taken as crops, whatever they show."""
        pixels = [torch.from_numpy(square_pixels(crop, self.size)) for crop in crops]
        return self.recognizer.embed(torch.stack(pixels))

    def validation(self) -> tuple[Tensor, Tensor]:
        """The embeddings and identities that the run saved of its validation data."""
        return self.recognizer.validation()

    @cached_property
    def _acquirer(self) -> "FaceAligner | PalmCutter":
        if self.kind == "face":
            return FaceAligner(device="cpu")
        from bioveil.hands import PalmCutter  # faces do not wait for scipy

        return PalmCutter()

    def _pixels(self, photo: Photo) -> Tensor | str:
        """The model's input. Only this outlives the call, so one whole photo is held at a time."""
        crop: Image.Image | str
        try:
            crop = upright_rgb(photo) if isinstance(photo, Image.Image) else read_image(Path(photo))
        except BioveilError as error:
            return _Unreadable(error)
        if self.align is None:
            crop = self._acquirer.unless_cropped(crop)
        elif self.align:
            (crop,) = self._acquirer([crop])
        return crop if isinstance(crop, str) else torch.from_numpy(square_pixels(crop, self.size))


def listed(paths: Sequence[Path], label_column: str | None = None) -> list[Path]:
    """Every photo, once."""
    photos = list(dict.fromkeys(photo for path in paths for photo in _labelled(path, label_column)))
    _announce(paths, f"{len(photos):,} images")
    return photos


def by_person(
    paths: Sequence[Path], name: str | None, label_column: str | None = None
) -> dict[str, list[Path]]:
    """Each person's photos, named by a list's label, by their folder, or all by `name`."""
    sources = {path: _labelled(path, label_column) for path in paths}
    labels: dict[Path, str | None] = {}
    for photos in sources.values():
        for photo, label in photos.items():
            earlier = labels.get(photo)
            if earlier and label and folded(earlier) != folded(label):
                raise BioveilError(f"{photo} is given as {earlier} and as {label}. Correct one.")
            labels[photo] = earlier or label
    people: dict[str, list[Path]] = {}
    if name is None:
        _check_folders(sources)
        for photo, label in labels.items():
            people.setdefault(label or photo.absolute().parent.name, []).append(photo)
    else:
        named = set(labels.values()) - {None}
        if len(named) > 1:
            raise BioveilError(f"--name is for one person, and these photos are of {len(named)}.")
        people[name] = list(labels)
    _announce(paths, f"{len(people):,} people, {len(labels):,} images")
    return people


def _labelled(path: Path, label_column: str | None) -> dict[Path, str | None]:
    """Each photo, with the name that a list or a subfolder gives."""
    if not path.exists():
        raise BioveilError(f"{path} does not exist.")
    if is_list(path):
        entries = read_entries(path, label_column=label_column)
        return {path.parent / entry.file: entry.label for entry in entries}
    if not path.is_dir():
        return {path: None}
    files = list_tree(path)
    if not files:
        raise BioveilError(f"{path} holds no images.")
    return {path / file: file.partition("/")[0] if "/" in file else None for file in files}


def _check_folders(sources: dict[Path, dict[Path, str | None]]) -> None:
    """Refuse folders that may hold more than one person."""
    loose, subfolders = set(), set()
    for path, photos in sources.items():
        is_folder = path.is_dir()
        for photo, label in photos.items():
            if label is None:
                loose.add(photo.absolute().parent)
            elif is_folder:
                *above, _ = photo.relative_to(path).parts
                if not all(map(_SITTING.fullmatch, above[1:])):
                    raise BioveilError(
                        f"{path} has photos in deeper folders, such as {photo.relative_to(path)}, "
                        f"so {label} may be no person. Give the folder that directly holds one "
                        f"folder for each person, such as {path.joinpath(*above[:-1])}, or a list "
                        "of path,label."
                    )
                subfolders.add((path / label).absolute())
    # One folder of loose photos could as well be one person as a whole staff.
    if len(loose) == 1:
        raise BioveilError(
            f"Whose are the photos in {loose.pop()}? Give --name for one person, or a folder for "
            "each person, or a list of path,label."
        )
    by_name: dict[str, Path] = {}
    for folder in sorted(loose | subfolders):
        twin = by_name.setdefault(folder.name, folder)
        if twin != folder:
            raise BioveilError(
                f"Two folders have one name, and may be two people: {twin} and {folder}. Give the "
                "folder that holds one for each person, or a list of path,label."
            )


def _announce(paths: Sequence[Path], counts: str) -> None:
    source = paths[0] if len(paths) == 1 else f"{len(paths):,} paths"
    print(f"Read {source}: {counts}.", file=sys.stderr)
