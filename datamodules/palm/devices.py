"""Simulated phones and lights, for palm sets from one device. They are no measured cameras."""

import zlib
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter


class _Phone(NamedTuple):
    gains: tuple[float, float, float]
    gamma: float
    blur: float  # the Gaussian's σ, as a share of the side
    noise: float  # σ, on 0..1


_PHONES = {
    "A": _Phone((1.0, 0.98, 0.92), 0.85, 0.004, 0.008),
    "B": _Phone((0.9, 1.0, 1.08), 1.25, 0.009, 0.02),
}
_LIGHTS = {"flash": (1.0, 1.0, 1.05), "daylight": (1.0, 0.92, 0.8)}
_SKIN = 1.0, 0.8, 0.7
_DEGREES, _SCALE, _SHIFT = 10, 0.1, 0.06  # the most that an ROI is misplaced by
CLIENTS = [f"{phone}-{light}" for phone in _PHONES for light in _LIGHTS]


def conditions(client: str) -> dict[str, str]:
    return dict(zip(("device", "light"), client.split("-"), strict=True))


def misplace(image: Image.Image, name: str) -> Image.Image:
    """The ROI turned, scaled and shifted by uniform draws, which `name` fixes.

    What comes into view from beyond its edge is its mirror image.
    """
    turn, zoom, *shift = np.random.default_rng([1, zlib.crc32(name.encode())]).uniform(-1, 1, 4)
    size, angle = np.array(image.size), np.radians(_DEGREES * turn)
    inverse = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    inverse /= 1 + _SCALE * zoom
    margin = max(image.size) // 3
    padded = np.pad(np.asarray(image), [(margin, margin)] * 2 + [(0, 0)], "symmetric")
    offset = margin + size / 2 - inverse @ (size * (0.5 + _SHIFT * np.array(shift)))
    matrix = np.column_stack([inverse, offset]).ravel().tolist()
    return Image.fromarray(padded).transform(
        image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR
    )


def simulate(image: Image.Image, client: str, name: str) -> Image.Image:
    """The image as that client would have taken it. `name` fixes what varies between shots."""
    phone_name, light = conditions(client).values()
    phone = _PHONES[phone_name]
    chance = np.random.default_rng(zlib.crc32(name.encode()))
    blurred = image.filter(ImageFilter.GaussianBlur(phone.blur * image.width))
    pixels = np.asarray(blurred, np.float32) / 255
    y, x = np.linspace(-1, 1, image.height)[:, None], np.linspace(-1, 1, image.width)
    if light == "flash":
        spot = chance.uniform(-0.3, 0.3, 2)
        shading = 1.35 / (1 + 0.45 * ((x - spot[0]) ** 2 + (y - spot[1]) ** 2))
    else:
        angle = chance.uniform(0, 2 * np.pi)
        shading = 0.85 * (1 + 0.25 * (x * np.cos(angle) + y * np.sin(angle)))
    exposure = chance.uniform(0.85, 1.15) * shading[..., None]
    colour = np.multiply(_SKIN, _LIGHTS[light]) * phone.gains
    taken = (pixels * exposure * colour) ** phone.gamma
    taken += chance.normal(0, phone.noise, taken.shape)
    return Image.fromarray((255 * taken).round().clip(0, 255).astype(np.uint8))
