"""Drawn faces for the demo and the tests: no files, no network, no real person."""

from functools import lru_cache
from pathlib import Path

from PIL import Image
from torch import nn

from bioveil.datamodules.face.datamodule import FaceDataModule
from bioveil.datamodules.formats.image_set import Faces, as_arrays, packed
from bioveil.drawing import draw_face
from bioveil.errors import BioveilError

_drawn = lru_cache(2048)(draw_face)  # the demo's rows all show the same faces


class DrawnFaces(Faces):
    synthetic, flags = True, ("synthetic",)

    def __init__(self, people: range, shots: int) -> None:
        files = {str(person): [f"{person}/{shot}" for shot in range(shots)] for person in people}
        super().__init__(Path("synthetic"), list(files), **as_arrays(map(packed, files.values())))

    def image(self, index: int) -> Image.Image:
        return _drawn(*map(int, self.file(index).split("/")))

    def content_digest(self) -> str:
        return ""

    def content(self, index: int) -> bytes:
        return b""


class SyntheticFaceDataModule(FaceDataModule):
    """Trains on drawn people, and tests on others in the benchmark `synthetic`.

    Args:
        identities: People to train on.
        validation_identities: Further people, who choose the checkpoint.
        test_identities: People in the benchmark.
        shots: Images of each person.
        image_size: Side of the square that images are resized to.
        batch_size: Images of one training step, over all ranks.
        eval_batch_size: Images embedded at once on each rank.
        num_workers: Drawing processes of each rank.
        augmentation: Maps uint8 RGB batches to 0..255. Default: a random mirror.
    """

    def __init__(
        self,
        identities: int = 150,
        validation_identities: int = 20,
        test_identities: int = 150,
        shots: int = 6,
        image_size: int = 32,
        batch_size: int = 32,
        eval_batch_size: int = 64,
        num_workers: int = 0,
        augmentation: nn.Module | None = None,
    ) -> None:
        super().__init__(
            benchmarks={"synthetic": "synthetic"},
            validation_identities=validation_identities,
            image_size=image_size,
            batch_size=batch_size,
            eval_batch_size=eval_batch_size,
            num_workers=num_workers,
            augmentation=augmentation,
        )
        if min(identities, test_identities, shots) < 2:
            raise BioveilError("--data.identities, test_identities and shots must be at least 2.")
        # Even people train and odd people test, whatever the counts of this run or another.
        self._training = range(0, 2 * (identities + validation_identities), 2)
        self._test = range(1, 2 * test_identities, 2)
        self._shots = shots

    def _read_training_set(self) -> Faces:
        return DrawnFaces(self._training, self._shots)

    def _read_benchmark(self, name: str) -> Faces:
        return DrawnFaces(self._test, self._shots)
