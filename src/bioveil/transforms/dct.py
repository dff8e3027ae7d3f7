"""The block DCT of an image upsampled eight times, computed without that image (HFCF §3.1, §3.2).

Bilinear upsampling and the DCT are linear and separable, and the eight samples of a block lie
within one pixel of the block's own. So along each axis frequency u at position i is

    before[u, i] * (x[i - 1] - x[i]) + after[u, i] * (x[i + 1] - x[i]) + [u = 0] * sqrt(8) * x[i].

Writing the three taps as differences makes the AC of a flat region exactly zero.

B batch, H and W height and width, K frequencies (8u + v, u vertical).
"""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from kornia.core import ImageModule
from numpy.typing import NDArray
from torch import Tensor

from bioveil import _jit
from bioveil.errors import BioveilError
from bioveil.tensors import check_range
from bioveil.transforms import dct_kernels as kernels

BLOCK = kernels.BLOCK
FREQUENCIES = BLOCK * BLOCK
_FUSED_PARTS = 6  # of a batch, since fusing takes six times the memory of its result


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
        return colour_coefficients(checked_rgb(images), first=0 if self.dc else 1).flatten(1, 2)


def checked_rgb(images: Tensor) -> Tensor:
    """`as_float_rgb`, which also refuses pixels in 0..1."""
    if images.is_cpu:  # a training step must not wait for a GPU
        check_range(images, 255, "The DCT or LBP")
    return as_float_rgb(images)


def as_float_rgb(images: Tensor) -> Tensor:
    """Check for (B, 3, H, W) and return contiguous float32."""
    if images.ndim != 4 or images.shape[1] != 3 or 0 in images.shape[2:]:
        raise BioveilError(
            f"Expected RGB images of shape (B, 3, H, W), got {tuple(images.shape)}. "
            "Repeat a grey channel three times, and permute channels-last arrays."
        )
    return images.float().contiguous()


def centred_ycbcr(images: Tensor) -> Tensor:
    """Full-range JPEG YCbCr minus 128.

    kornia's conversion rounds JPEG's constants to three digits and gives grey a chroma, so it
    would not reproduce DCTDP's coefficients.
    """
    return torch.stack(kernels.ycbcr(*images.unbind(1)), 1)


def rgb_from_ycbcr(planes: Tensor) -> Tensor:
    """The inverse of `centred_ycbcr`."""
    luma, blue, red = planes.unbind(1)
    differences = 1.402 * red, -0.344136286 * blue - 0.714136286 * red, 1.772 * blue
    return torch.stack(differences, 1) + luma[:, None] + 128


def three_taps(size: int) -> Tensor:
    """float64 (8, size, 3): the weights of pixels i - 1, i and i + 1 in each frequency at i."""
    before, after = _taps(size, torch.device("cpu")).double()
    centre = -before - after
    centre[0] += kernels.DC_GAIN
    return torch.stack([before, centre, after], 2)


def block_dct(images: Tensor) -> Tensor:
    """DCT coefficients of Y, Cb and Cr at each pixel, DC kept, with DCTDP's conventions.

    RGB (B, 3, H, W) in 0..255 -> float32 (B, 3, 64, H, W).
    """
    return colour_coefficients(as_float_rgb(images), first=0)


def inverse_block_dct(coefficients: Tensor) -> Tensor:
    """Any coefficients (B, 3, 64, H, W) -> their image, scaled down by eight: RGB (B, 3, H, W).

    Bilinear scaling reads pixel i from block i alone, so the large image need not exist.
    """
    down, across = (_samples(size).to(coefficients.device) for size in coefficients.shape[3:])
    weights = (down[:, None, :, None] * across[:, None]).flatten(0, 1)
    return rgb_from_ycbcr((coefficients * weights).sum(2))


def colour_coefficients(images: Tensor, first: int) -> Tensor:
    """Frequencies `first` to 63 of each colour. (B, 3, H, W) -> (B, 3, 64 - first, H, W)."""
    if _differentiable_or_foreign(images):
        return _vertical(_horizontal(images))[:, :, first:]
    out = _jit.empty(images, len(images), 3, FREQUENCIES - first, *images.shape[2:])
    _jit.launch(kernels.colours, *_flat(images), first, out.flatten(3))
    return out


class Fused:
    """The fused coefficients of float32 images.

    A kernel computes them anew for each method, which takes less time than storing them.
    """

    def __init__(self, images: Tensor) -> None:
        self._images = images
        foreign = _differentiable_or_foreign(images)
        self._stored = torch.cat(_fused_parts(images)) if foreign else None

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
        _jit.launch(kernels.fused, *_flat(self._images), places, out.flatten(2), energies)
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
    """A kernel's first arguments."""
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


def _fused_parts(images: Tensor) -> list[Tensor]:
    parts = _horizontal(images).chunk(1 if images.requires_grad else _FUSED_PARTS)
    return [fuse_frequencies(_vertical(rows)) for rows in parts]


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
    out[:, :, :1].add_(kernels.DC_GAIN * x)
    return out
