"""The block DCT of an image upsampled eight times, computed without that image (HFCF §3.1, §3.2).

Bilinear upsampling and the DCT are linear and separable, and the eight samples of a block lie
within one pixel of the block's own. So along each axis frequency u at position i is

    before[u, i] * (x[i - 1] - x[i]) + after[u, i] * (x[i + 1] - x[i]) + [u = 0] * sqrt(8) * x[i].

Writing the three taps as differences makes the AC of a flat region exactly zero.

B batch, H and W height and width, K frequencies (8u + v, u vertical), P = H·W.
"""

from functools import lru_cache
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from kornia.core import ImageModule
from numpy.typing import NDArray
from torch import Tensor

from bioveil import _jit
from bioveil.errors import BioveilError
from bioveil.tensors import check_range

BLOCK = 8
FREQUENCIES = BLOCK * BLOCK
_FUSED_PARTS = 6  # of a batch, since fusing takes six times the memory of its result
_DC_GAIN = BLOCK**0.5

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Places = NDArray[np.int64]


class Transform(ImageModule):
    """A kornia module on RGB (B, 3, H, W) in 0..255. kornia has no DCT or LBP of its own."""

    def __init__(self) -> None:
        super().__init__()
        # Otherwise kornia would keep the last output, which for a training batch is a gigabyte.
        self.disable_features = True


class BlockDCT(Transform):
    """-> (B, 192, H, W): the 64 frequencies of Y, then of Cb and of Cr. Without `dc`, 189."""

    def __init__(self, dc: bool = True) -> None:
        super().__init__()
        self.dc = dc

    def forward(self, images: Tensor) -> Tensor:
        return block_dct(images, first=0 if self.dc else 1).flatten(1, 2)


def as_float_rgb(images: Tensor) -> Tensor:
    """Check for (B, 3, H, W) in 0..255, and return contiguous float32."""
    if images.ndim != 4 or images.shape[1] != 3 or 0 in images.shape[2:]:
        raise BioveilError(
            f"Expected RGB images of shape (B, 3, H, W), got {tuple(images.shape)}. "
            "Repeat a grey channel three times, and permute channels-last arrays."
        )
    if images.is_cpu:  # a training step must not wait for a GPU
        check_range(images, 255, "The DCT or LBP")
    return images.float().contiguous()


def centred_ycbcr(images: Tensor) -> Tensor:
    """Full-range JPEG YCbCr minus 128.

    kornia's conversion rounds JPEG's constants to three digits and gives grey a chroma, so it
    would not reproduce DCTDP's coefficients.
    """
    return torch.stack(_ycbcr(*images.unbind(1)), 1)


def rgb_from_ycbcr(planes: Tensor) -> Tensor:
    """The inverse of `centred_ycbcr`."""
    luma, blue, red = planes.unbind(1)
    differences = 1.402 * red, -0.344136286 * blue - 0.714136286 * red, 1.772 * blue
    return torch.stack(differences, 1) + luma[:, None] + 128


def three_taps(size: int) -> Tensor:
    """float64 (8, size, 3): the weights of pixels i - 1, i and i + 1 in each frequency at i."""
    before, after = _taps(size, torch.device("cpu")).double()
    centre = -before - after
    centre[0] += _DC_GAIN
    return torch.stack([before, centre, after], 2)


def block_dct(images: Tensor, first: int = 0) -> Tensor:
    """DCT coefficients of Y, Cb and Cr at each pixel, with DCTDP's conventions.

    RGB (B, 3, H, W) in 0..255 -> float32 (B, 3, 64, H, W). With `first` 1, DC is left out.
    """
    images = as_float_rgb(images)
    if _differentiable_or_foreign(images):
        return _vertical(_horizontal(images))[:, :, first:]
    out = _jit.empty(images, len(images), 3, FREQUENCIES - first, *images.shape[2:])
    _jit.launch(_colours, *_flat(images), first, out.flatten(3))
    return out


def inverse_block_dct(coefficients: Tensor) -> Tensor:
    """Any coefficients (B, 3, 64, H, W) -> their image, scaled down by eight: RGB (B, 3, H, W).

    Bilinear scaling reads pixel i from block i alone, so the large image need not exist.
    """
    down, across = (_samples(size).to(coefficients.device) for size in coefficients.shape[3:])
    weights = (down[:, None, :, None] * across[:, None]).flatten(0, 1)
    return rgb_from_ycbcr((coefficients * weights).sum(2))


class Fused:
    """The fused coefficients of float32 images.

    A kernel computes them anew for each method, which takes less time than storing them.
    """

    def __init__(self, images: Tensor) -> None:
        self._images, self._stored = images, None
        if _differentiable_or_foreign(images):
            parts = _horizontal(images).chunk(1 if images.requires_grad else _FUSED_PARTS)
            parts = tuple(fuse_frequencies(_vertical(rows)) for rows in parts)
            self._stored = torch.cat(parts)

    def ac(self) -> Tensor:
        """(B, 63, H, W), in their own order."""
        if self._stored is not None:
            return self._stored[:, 1:]
        return self.select(torch.arange(FREQUENCIES - 1), FREQUENCIES - 1)

    def dc_and_energies(self) -> tuple[Tensor, Tensor]:
        """(B, H, W), and Equation 1 for the AC channels, float64 (B, 63)."""
        if self._stored is not None:
            norms = torch.linalg.vector_norm(self._stored.detach()[:, 1:], dim=-1)
            return self._stored[:, 0], norms.double().square().sum(-1)
        energies = torch.empty(len(self._images), FREQUENCIES, dtype=torch.float64)
        return self._launch(torch.tensor([0]), 1, energies)[:, 0], energies[:, 1:]

    def select(self, order: Tensor, channels: int) -> Tensor:
        """AC frequencies `order`, (B, K) or (K,) from 0, then channels for the caller to fill."""
        batch, _, height, width = self._images.shape
        if self._stored is None:
            return self._launch(1 + order, channels, torch.empty(batch, 0, dtype=torch.float64))
        index = (1 + order)[..., None, None].expand(batch, -1, height, width)
        if self._stored.requires_grad:
            return F.pad(self._stored.gather(1, index), (0, 0, 0, 0, 0, channels - index.shape[1]))
        out = _jit.empty(self._images, batch, channels, height, width)
        torch.gather(self._stored, 1, index, out=out[:, : index.shape[1]])
        return out

    def _launch(self, frequencies: Tensor, channels: int, energies: Tensor) -> Tensor:
        batch, _, height, width = self._images.shape
        places = torch.full((batch, FREQUENCIES), -1)
        kept = torch.arange(frequencies.shape[-1])
        places.scatter_(1, frequencies.expand(batch, -1), kept.expand(batch, -1))
        out = _jit.empty(self._images, batch, channels, height, width)
        _jit.launch(_fused, *_flat(self._images), places, out.flatten(2), energies)
        return out


def fuse_frequencies(coefficients: Tensor) -> Tensor:
    """Keep, per frequency and pixel, the Y, Cb or Cr value of largest magnitude (HFCF §3.2).

    (B, 3, K, H, W) -> (B, K, H, W). The sign is kept, and a tie goes to the earlier colour.
    """
    luma, blue, red = coefficients.unbind(1)
    best = torch.where(blue.abs() > luma.abs(), blue, luma)
    return torch.where(red.abs() > best.abs(), red, best)


def _differentiable_or_foreign(images: Tensor) -> bool:
    return images.requires_grad or not _jit.runs_on(images)


def _flat(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A kernel's images (B, 3, P), flat to vectorise well, and taps (2, 8, H) and (2, 8, P)."""
    vertical, horizontal = (_taps(size, images.device) for size in images.shape[2:])
    return images.flatten(2), vertical, horizontal.repeat(1, 1, images.shape[2])


def _basis() -> NDArray[np.float64]:
    """The orthonormal DCT-II, by frequency and sample."""
    sample = np.arange(BLOCK)
    basis = np.cos((2 * sample + 1) * sample[:, None] * np.pi / (2 * BLOCK)) / 2
    basis[0] /= np.sqrt(2)
    return basis


def _samples(size: int) -> Tensor:
    """(8, size): each frequency's wave, where scaling down reads each block."""
    places = np.linspace(0, BLOCK - 1, size)
    return torch.tensor(np.stack([np.interp(places, range(BLOCK), u) for u in _basis()])).float()


@lru_cache(maxsize=32)
def _taps(size: int, device: torch.device) -> Tensor:
    """(2, 8, size): the weights of the previous and the next pixel, by frequency and position."""
    basis = _basis()
    position = np.arange(BLOCK * size).reshape(size, BLOCK) * (size - 1) / (BLOCK * size - 1)
    offset = (position - np.arange(size)[:, None]).T
    taps = np.stack([basis @ np.maximum(-offset, 0), basis @ np.maximum(offset, 0)])
    # A tensor cached during evaluation must still serve autograd later.
    with torch.inference_mode(False):
        return torch.tensor(taps, dtype=torch.float32, device=device)


def _horizontal(images: Tensor) -> Tensor:
    """The torch form, all elementwise, so that autocast and TF32 cannot lower its precision."""
    taps = _taps(images.shape[-1], images.device)
    return _along(centred_ycbcr(images).unsqueeze(2), taps[:, :, None, :], dim=-1)


def _vertical(rows: Tensor) -> Tensor:
    """(B, 3, 8, H, W) -> (B, 3, 64, H, W)."""
    taps = _taps(rows.shape[-2], rows.device)
    return _along(rows.unsqueeze(2), taps[:, :, None, :, None], dim=-2).flatten(2, 3)


def _along(x: Tensor, taps: Tensor, dim: int) -> Tensor:
    """Spread axis 2 of `x`, of length one, into the eight frequencies along `dim`."""
    size = x.shape[dim]
    padded = torch.cat([x.narrow(dim, 0, 1), x, x.narrow(dim, size - 1, 1)], dim)
    out = taps[0] * (padded.narrow(dim, 0, size) - x)
    out.addcmul_(taps[1], padded.narrow(dim, 2, size) - x)
    out[:, :, :1].add_(_DC_GAIN * x)
    return out


def _ycbcr(red: Any, green: Any, blue: Any) -> tuple[Any, Any, Any]:
    """Of tensors, or in a kernel of floats. Differences from green keep grey's chroma at 0."""
    red, blue = red - green, blue - green
    luma = green - np.float32(128) + red * np.float32(0.299) + blue * np.float32(0.114)
    cb = blue * np.float32(0.5) - red * np.float32(0.168735892)
    return luma, cb, red * np.float32(0.5) - blue * np.float32(0.081312411)


_ycbcr_of_pixel = _jit.inline(_ycbcr)


@_jit.inline
def _padded_planes(image: Floats) -> Floats:
    """RGB (3, P) -> YCbCr (3, P + 2). A neighbour beyond its row's end has a tap of zero."""
    planes = np.zeros((3, image.shape[1] + 2), np.float32)
    red, green, blue = image[0], image[1], image[2]
    y, cb, cr = planes[0][1:], planes[1][1:], planes[2][1:]
    for p in range(len(red)):
        y[p], cb[p], cr[p] = _ycbcr_of_pixel(red[p], green[p], blue[p])
    return planes


@_jit.inline
def _horizontal_pass(plane: Floats, taps: Floats, v: int, rows: Floats, steps: Floats) -> None:
    """Fill `rows` (P,) with frequency v, and `steps` (P + W,) with each row less the one above."""
    gain, width = np.float32(_DC_GAIN if v == 0 else 0), len(steps) - len(rows)
    before, after, x, right = taps[0, v], taps[1, v], plane[1:], plane[2:]
    for p in range(len(rows)):
        rows[p] = gain * x[p] + after[p] * (right[p] - x[p]) + before[p] * (plane[p] - x[p])
    below, inner = rows[width:], steps[width:]
    for p in range(len(below)):
        inner[p] = below[p] - rows[p]


@_jit.inline
def _larger(best: np.float32, other: np.float32) -> np.float32:
    return other if abs(other) > abs(best) else best


@_jit.inline
def _vertical_pass(rows: Floats, steps: Floats, taps: Floats, u: int, out: Floats) -> None:
    """Fill `out` (P,) with frequency u of one colour."""
    gain, width = np.float32(_DC_GAIN if u == 0 else 0), np.uint64(len(steps) - len(rows))
    for i in range(taps.shape[2]):
        before, after, start = taps[0, u, i], taps[1, u, i], np.uint64(i) * width
        for j in range(width):
            p = start + j  # unsigned, or numba would check for a negative index
            out[p] = after * steps[p + width] - before * steps[p] + gain * rows[p]


@_jit.inline
def _fused_vertical_pass(rows: Floats, steps: Floats, taps: Floats, u: int, out: Floats) -> None:
    """As `_vertical_pass`, for three colours, of which it keeps the largest."""
    gain, width = np.float32(_DC_GAIN), np.uint64(steps.shape[1] - rows.shape[1])
    for i in range(taps.shape[2]):
        before, after, start = taps[0, u, i], taps[1, u, i], np.uint64(i) * width
        for j in range(width):
            p = start + j
            y = after * steps[0, p + width] - before * steps[0, p]
            cb = after * steps[1, p + width] - before * steps[1, p]
            cr = after * steps[2, p + width] - before * steps[2, p]
            if u == 0:
                y, cb, cr = y + gain * rows[0, p], cb + gain * rows[1, p], cr + gain * rows[2, p]
            out[p] = _larger(_larger(y, cb), cr)


@_jit.inline
def _energy(plane: Floats, width: int) -> float:
    """Short float32 sums down the columns, then float64: close energies keep their order."""
    sums, total = np.zeros(width, np.float32), 0.0
    for start in range(0, len(plane), width):
        row = plane[start:]
        for j in range(width):
            sums[j] += row[j] * row[j]
    for column in sums:
        total += float(column)
    return total


@_jit.kernel
def _colours(images: Floats, vertical: Floats, horizontal: Floats, first: int, out: Floats) -> None:
    """Frequency f of each colour goes to `out[b, colour, f - first]`."""
    size, width = images.shape[2], images.shape[2] // vertical.shape[2]
    for b in numba.prange(len(images)):
        planes = _padded_planes(images[b])
        rows, steps = np.empty(size, np.float32), np.zeros(size + width, np.float32)
        for colour in range(3):
            for v in range(BLOCK):
                _horizontal_pass(planes[colour], horizontal, v, rows, steps)
                for u in range(1 if v < first else 0, BLOCK):
                    _vertical_pass(rows, steps, vertical, u, out[b, colour, BLOCK * u + v - first])


@_jit.kernel
def _fused(
    images: Floats, vertical: Floats, horizontal: Floats, places: Places, out: Floats, sums: Doubles
) -> None:
    """Frequency f goes to channel `places[b, f]`, and other channels are left as they are.

    A frequency whose place is -1 is dropped. Its energy goes to `sums[b, f]`, if that exists.
    """
    size, width = images.shape[2], images.shape[2] // vertical.shape[2]
    for b in numba.prange(len(images)):
        planes, spare = _padded_planes(images[b]), np.empty(size, np.float32)
        rows, steps = np.empty((3, size), np.float32), np.zeros((3, size + width), np.float32)
        for v in range(BLOCK):
            for colour in range(3):
                _horizontal_pass(planes[colour], horizontal, v, rows[colour], steps[colour])
            for u in range(BLOCK):
                place = places[b, BLOCK * u + v]
                if place >= 0:
                    _fused_vertical_pass(rows, steps, vertical, u, out[b, place])
                elif sums.shape[1]:
                    _fused_vertical_pass(rows, steps, vertical, u, spare)
                    sums[b, BLOCK * u + v] = _energy(spare, width)
