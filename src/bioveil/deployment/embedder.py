"""A recogniser as a function from photographs to embeddings."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from PIL import Image
from torch import Tensor

from bioveil._progress import progress
from bioveil.alignment import FaceAligner
from bioveil.datamodules.formats.image_set import square_pixels
from bioveil.datamodules.formats.images import read_image, upright_rgb
from bioveil.errors import BioveilError
from bioveil.recognizers.loader import Model, load_recognizer

if TYPE_CHECKING:
    from bioveil.hands import PalmCutter

Photo = str | Path | Image.Image
_BATCH = 16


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
