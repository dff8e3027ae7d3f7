"""Drawn palms for the demo and the tests: no files, no network, no real person."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from torch import nn

from bioveil.datamodules.palm.datamodule import PalmDataModule
from bioveil.datamodules.palm.layouts import Shot
from bioveil.datamodules.palm.split import Partition
from bioveil.errors import require_at_least

_SIDE = 64
# The start, bend and end of the heart, head and life lines, on 0..1.
_LINES = (
    ((0.0, 0.25), (0.45, 0.3), (0.75, 0.05)),
    ((1.0, 0.25), (0.55, 0.35), (0.15, 0.65)),
    ((1.0, 0.35), (0.55, 0.55), (0.6, 1.0)),
)


def draw_palm(palm: int, session: int, shot: int) -> Image.Image:
    """A palm fixes the lines and wrinkles. Each session, and less each shot, moves the hand."""
    trait = np.random.default_rng([2, palm]).uniform
    sitting = np.random.default_rng([3, palm, session]).uniform
    chance = np.random.default_rng([4, palm, session, shot]).uniform
    skin = round(150 * chance(0.9, 1.1))
    image = Image.new("L", (_SIDE, _SIDE), skin)
    pen = ImageDraw.Draw(image)
    t = np.linspace(0, 1, 12)[:, None]

    def crease(points: np.ndarray, depth: float, width: int) -> None:
        curve = (1 - t) ** 2 * points[0] + 2 * t * (1 - t) * points[1] + t**2 * points[2]
        pen.line((curve * _SIDE).ravel().tolist(), round(skin * (1 - depth)), width, "curve")

    for _ in range(8):
        crease(trait(0, 1, 2) + trait(-0.25, 0.25, (3, 2)), trait(0.15, 0.35), 2)
    for line in _LINES:
        crease(np.add(line, trait(-0.17, 0.17, (3, 2))), trait(0.35, 0.55), 3)
    x, y = (sitting(-1, 1, 2) + chance(-1, 1, 2)).round().astype(int).tolist()
    angle = sitting(-3, 3) + chance(-3, 3)
    image = image.rotate(angle, Image.Resampling.BILINEAR, translate=(x, y), fillcolor=skin)
    return image.filter(ImageFilter.GaussianBlur(0.7)).convert("RGB")


class SyntheticPalmDataModule(PalmDataModule):
    """Drawn palms in two sessions, dealt to four simulated devices, or by a `partition` to sites.

    Args:
        shots: Images of each palm in each session. The other options are `PalmDataModule`'s.
    """

    synthetic = True

    def __init__(
        self,
        palms: int = 36,
        public_palms: int = 4,
        open_palms: int = 12,
        shots: int = 10,
        image_size: int = 32,
        batch_size: int = 8,
        augmentation: nn.Module | None = None,
        validation_palms: int = 0,
        partition: Partition | None = None,
        misplace: bool = False,
        newcomer: str | None = None,
        site: str | None = None,
    ) -> None:
        super().__init__(
            folder="synthetic",
            simulate=not partition,
            palms=palms,
            public_palms=public_palms,
            open_palms=open_palms,
            image_size=image_size,
            batch_size=batch_size,
            augmentation=augmentation,
            validation_palms=validation_palms,
            partition=partition,
            misplace=misplace,
            newcomer=newcomer,
            site=site,
        )
        require_at_least("--data.", 2, shots=shots)
        self._shape = palms, 2, shots

    def _read_shots(self) -> tuple[Path, list[Shot]]:
        return Path(), [
            Shot(str(palm), "drawn", 1 + session, str(shot), f"{palm}/{1 + session}/{shot}")
            for palm, session, shot in np.ndindex(self._shape)
        ]

    def _read_image(self, shot: Shot) -> Image.Image:
        return draw_palm(int(shot.palm), shot.session, int(shot.number))
