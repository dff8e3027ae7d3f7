"""Local binary patterns, and their decoded form (HFCF §3.3).

A DLBP pixel is held as eight codes, one for each neighbour, and not as 64 maps of which at most
eight are non-zero. Map k is the sum of 2ⁿ over the neighbours n whose code is k.

B batch, P planes, H and W height and width.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Literal, get_args

import numba
import numpy as np
import torch
import torch.nn.functional as F
from kornia.contrib import extract_tensor_patches
from numpy.typing import NDArray
from torch import Tensor

from bioveil import _jit
from bioveil.errors import BioveilError
from bioveil.transforms.dct import Transform, as_float_rgb

MAPS = 64
# Clockwise from the top left, as offsets into an image padded by one pixel.
_NEIGHBOURS = ((0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0))
# Distances are summed as integers, so that no device's order of summation can change a rank.
_FIXED_POINT = 1 << 16
_SPAN = 6336  # pixels, whose 64 maps fit a core's second-level cache

Combine = Literal["concat", "add", "multi"]
Floats = NDArray[np.float32]


def relative_similarity(images: Tensor) -> Tensor:
    """|a - b| / (min(a, b) + 1) for RG, RB and GB. (B, 3, H, W) -> (B, 3, H, W).

    IEEE division is correctly rounded, so equal ratios are equal on every device.
    """
    red, green, blue = images.unbind(1)
    a, b = torch.stack([red, red, green], 1), torch.stack([green, blue, blue], 1)
    least = torch.minimum(a, b)
    return a.sub_(b).abs_().div_(least.add_(1))


class LBP(Transform):
    """-> (B, 3, H, W): the pattern of each colour, from 0 to 255."""

    def forward(self, images: Tensor) -> Tensor:
        return lbp(as_float_rgb(images)).float()


class DLBP(Transform):
    """-> (B, 64, H, W): the decoded patterns of R, G, B and their three `relative_similarity`."""

    def forward(self, images: Tensor) -> Tensor:
        images = as_float_rgb(images)
        maps = _jit.empty(images, len(images), MAPS, *images.shape[2:])
        every = torch.arange(MAPS, device=images.device).expand(len(images), MAPS)
        return put_dlbp_maps(maps, self.codes(images, relative_similarity), every)

    @staticmethod
    def codes(images: Tensor, similarity: Callable[[Tensor], Tensor]) -> Tensor:
        """The maps of float32 images as uint8 codes (B, 8, H, W), to be ranked and chosen among."""
        # On the CPU a few at a time, so that the planes reuse their memory.
        parts = images.split(4 * torch.get_num_threads()) if _jit.runs_on(images) else [images]
        return torch.cat([dlbp_codes(torch.cat([part, similarity(part)], 1)) for part in parts])


def lbp(planes: Tensor) -> Tensor:
    """Bit n is [neighbour n ≥ centre]. (B, P, H, W) -> uint8 (B, P, H, W)."""
    bits = dlbp_codes(planes.flatten(0, 1)[:, None])  # of one plane, each code is one bit
    bits.mul_(_powers(len(_NEIGHBOURS), bits.device))
    return bits.sum(1, dtype=torch.uint8).view(planes.shape)


def dlbp_codes(planes: Tensor) -> Tensor:
    """Each neighbour's six bits, the first plane highest. (B, 6, H, W) -> uint8 (B, 8, H, W)."""
    batch, count, height, width = planes.shape
    if 1 << count > MAPS:  # the kernels index by code, unchecked
        raise BioveilError(f"DLBP decodes R, G, B and three similarity planes, got {count - 3}.")
    padded = F.pad(planes.detach(), (1, 1, 1, 1), mode="replicate")
    codes = planes.new_zeros((batch, len(_NEIGHBOURS), height, width), dtype=torch.uint8)
    if _jit.runs_on(planes):
        _jit.launch(_codes_kernel, padded.flatten(2).contiguous(), codes)
        return codes
    for index in range(count):  # one at a time, since its nine shifts are copies
        shifts = extract_tensor_patches(padded[:, index, None], (height, width))[:, :, 0]
        bits = shifts >= planes[:, index, None]
        codes.mul_(2).add_(torch.stack([bits[:, 3 * top + left] for top, left in _NEIGHBOURS], 1))
    return codes


def dlbp_distances(codes: Tensor, reference: Tensor) -> Tensor:
    """Squared distance from each map to `reference` (B, H, W), less that of an empty map.

    -> int64 (B, 64), in fixed point. With m = Σ 2ⁿ, m² - 2·m·r is Σ 2ⁿ·(m - 2·r) over the map's
    own neighbours, so only the eight codes are visited.
    """
    twice = (reference.detach() * (2 * _FIXED_POINT)).round().long()
    distances = codes.new_zeros((len(codes), MAPS), dtype=torch.int64)
    if _jit.runs_on(codes):
        _jit.launch(_distances_kernel, codes, twice.contiguous(), distances)
        return distances
    terms = _map_values(codes).long().mul_(_FIXED_POINT).sub_(twice[:, None])
    terms.mul_(_powers(len(_NEIGHBOURS), codes.device))
    return distances.scatter_add_(1, codes.flatten(1).long(), terms.flatten(1))


def put_dlbp_maps(out: Tensor, codes: Tensor, chosen: Tensor, how: Combine = "concat") -> Tensor:
    """Write, add or multiply the maps `chosen` (B, K) into the last K channels of `out`."""
    if _jit.runs_on(out) and not out.requires_grad:
        arguments = codes.flatten(2), chosen.contiguous(), get_args(Combine).index(how)
        _jit.launch(_maps_kernel, *arguments, out.flatten(2))
        return out
    maps = codes.new_zeros((len(out), MAPS, *out.shape[2:]))
    # Neighbours with one code write one value, so their order does not matter.
    maps.scatter_(1, codes.long(), _map_values(codes))
    maps = maps.gather(1, chosen[..., None, None].expand(-1, -1, *out.shape[2:]))
    last = out[:, -chosen.shape[1] :]
    if how == "concat":
        last.copy_(maps)
    elif how == "add":
        last.add_(maps)
    else:
        last.mul_(maps)
    return out


def _map_values(codes: Tensor) -> Tensor:
    """For each neighbour, the value of the map that its code names. uint8 (B, 8, H, W)."""
    same = (codes[:, :, None] == codes[:, None]).view(torch.uint8)
    return same.mul_(_powers(len(_NEIGHBOURS), codes.device)).sum(2, dtype=torch.uint8)


@lru_cache(maxsize=32)
def _powers(count: int, device: torch.device) -> Tensor:
    return 1 << torch.arange(count, dtype=torch.uint8, device=device)[:, None, None]


@_jit.inline
def _append_bit(code: NDArray[np.uint8], centre: Floats, neighbour: Floats) -> None:
    for p in range(len(code)):
        code[p] = 2 * code[p] + (neighbour[p] >= centre[p])


@_jit.kernel
def _codes_kernel(padded: Floats, codes: NDArray[np.uint8]) -> None:
    batch, neighbours, height, width = codes.shape
    for image in numba.prange(batch):
        # Flat, with the padding's columns, so that the loop is long enough to vectorise.
        wide = np.empty((height, width + 2), np.uint8)
        code = wide.ravel()[:-2]
        for n in range(neighbours):
            top, left = _NEIGHBOURS[n]
            code[:] = 0
            for index in range(padded.shape[1]):
                plane = padded[image, index]
                _append_bit(code, plane[width + 3 :], plane[top * (width + 2) + left :])
            for i in range(height):
                source, target = wide[i], codes[image, n, i]
                for j in range(width):
                    target[j] = source[j]


@_jit.kernel
def _distances_kernel(
    codes: NDArray[np.uint8], twice: NDArray[np.int64], distances: NDArray[np.int64]
) -> None:
    batch, neighbours, height, width = codes.shape
    for image in numba.prange(batch):
        values = np.empty(width, np.uint8)
        total = distances[image]
        for n in range(neighbours):
            for i in range(height):
                code = codes[image, n, i]
                values[:] = 0
                for other in range(neighbours):
                    rival, weight = codes[image, other, i], np.uint8(1 << other)
                    for j in range(width):
                        values[j] += weight * (rival[j] == code[j])
                for j in range(width):
                    total[code[j]] += (np.int64(values[j]) * _FIXED_POINT - twice[image, i, j]) << n


@_jit.inline
def _combine(values: NDArray[np.uint8], how: int, out: Floats) -> None:
    if how == 0:
        for p in range(len(out)):
            out[p] = values[p]
    elif how == 1:
        for p in range(len(out)):
            out[p] += values[p]
    else:
        for p in range(len(out)):
            out[p] *= values[p]


@_jit.kernel
def _maps_kernel(
    codes: NDArray[np.uint8], chosen: NDArray[np.int64], how: int, out: Floats
) -> None:
    first = out.shape[1] - chosen.shape[1]
    for image in numba.prange(len(codes)):
        # Scattered as bytes that stay in cache, so that `out` is visited once and in order.
        maps = np.empty((MAPS, _SPAN), np.uint8)
        for start in range(0, codes.shape[2], _SPAN):
            maps[:] = 0
            for n in range(codes.shape[1]):
                code, weight = codes[image, n, start : start + _SPAN], np.uint8(1 << n)
                for p in range(len(code)):
                    maps[code[p], p] += weight
            for k in range(chosen.shape[1]):
                _combine(maps[chosen[image, k]], how, out[image, first + k, start : start + _SPAN])
