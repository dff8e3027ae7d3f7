"""A recogniser as a function from photographs to embeddings."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from bioveil._progress import progress
from bioveil.alignment import Acquirer
from bioveil.datamodules.formats.image_set import square_pixels
from bioveil.datamodules.formats.images import read_image, upright_rgb
from bioveil.errors import BioveilError
from bioveil.preparation import FaceAligner, PalmCutter
from bioveil.recognizers.loader import Model, load_recognizer

Photo = str | Path | Image.Image
_BATCH = 16


class _Unreadable(str):
    """A reason that names its file already."""


class Embedder:
    """Embeds as the run's own evaluation does, on the CPU.

    Args:
        model: A face or palm run, its checkpoint, or any `Recognizer`.
        client: The client of a federation whose model to use.
        align: Whether to find the face or the palm's ROI first. Otherwise photos are crops already.
        kind: `face` or `palm`, to refuse a model of the other kind.

    Attributes:
        kind: `face` or `palm`.
        fingerprint: Tells this model's embeddings from any other's.
        seen: The people or palms that it was trained and validated on.
    """

    def __init__(
        self,
        model: Model,
        client: str | None = None,
        align: bool = False,
        kind: str | None = None,
    ) -> None:
        self.recognizer, self.align = (found := load_recognizer(model, client, kind)), align
        self.kind, self.size, self.seen = found.kind, found.size, list(found.seen)
        self.fingerprint = found.fingerprint
        self.checkpoint: Path | None = getattr(found, "checkpoint", None)
        self.client: str | None = getattr(found, "client", None)

    def __call__(self, photos: Sequence[Photo]) -> Tensor:
        """Unit-length embeddings (photos, D). A photo that cannot be acquired is an error."""
        found = self.try_each(photos)
        for photo, each in zip(photos, found, strict=True):
            if isinstance(each, str):
                raise BioveilError(
                    each if isinstance(each, _Unreadable) else f"In {photo}, {each}."
                )
        return torch.stack([each for each in found if isinstance(each, Tensor)])

    def try_each(self, photos: Sequence[Photo]) -> list[Tensor | str]:
        """Each photo's embedding, or the reason that there is none."""
        if isinstance(photos, str) or not photos:
            raise BioveilError("Give a list of one photo or more.")
        found: list[Tensor | str] = []
        for start in progress(range(0, len(photos), _BATCH), "embedding"):
            crops = self._crops(photos[start : start + _BATCH])
            images = [each for each in crops if not isinstance(each, str)]
            embeddings = iter(self.embed_crops(images).unbind() if images else ())
            found += [each if isinstance(each, str) else next(embeddings) for each in crops]
        return found

    def embed_crops(self, crops: Sequence[Image.Image]) -> Tensor:
        pixels = [torch.from_numpy(square_pixels(each, self.size)) for each in crops]
        return self.recognizer.embed(torch.stack(pixels))

    def embed_pixels(self, images: Tensor) -> Tensor:
        """Of uint8 crops (B, 3, H, W), of any size."""
        crops = (
            [Image.fromarray(x.movedim(0, 2).numpy()) for x in part] for part in images.split(64)
        )
        return torch.cat([self.embed_crops(part) for part in crops])

    def validation(self) -> tuple[Tensor, Tensor]:
        """The embeddings and identities that the run saved of its validation data."""
        return self.recognizer.validation()

    @cached_property
    def _acquire(self) -> Acquirer:
        return FaceAligner() if self.kind == "face" else PalmCutter()

    def _crops(self, photos: Sequence[Photo]) -> list[Image.Image | str]:
        read: list[Image.Image | str] = []
        for photo in photos:
            try:
                read.append(
                    upright_rgb(photo)
                    if isinstance(photo, Image.Image)
                    else read_image(Path(photo))
                )
            except BioveilError as error:
                read.append(_Unreadable(error))
        images = [each for each in read if not isinstance(each, str)]
        if not self.align:
            if any(each.width != each.height or each.width > 224 for each in images):
                message = "Some photos are large or not square. Unless they are crops, add --align."
                warnings.warn(message, stacklevel=2)
            return read
        crops = iter(self._acquire(images))
        return [each if isinstance(each, str) else next(crops) for each in read]
