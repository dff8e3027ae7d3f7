"""`dct` on the CPU. Planes are flat, which leaves the loops long and simple to vectorise.

B batch, H and W height and width, P = H·W. Images are RGB (B, 3, P), and the taps are
(2, 8, H) vertically and (2, 8, P) horizontally.
"""

import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from bioveil import _jit

BLOCK = 8
DC_GAIN = math.sqrt(BLOCK)

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Places = NDArray[np.int64]


def ycbcr(red: Any, green: Any, blue: Any) -> tuple[Any, Any, Any]:
    """Of tensors, or in a kernel of floats. Differences from green keep grey's chroma at 0."""
    red, blue = red - green, blue - green
    luma = green - np.float32(128) + red * np.float32(0.299) + blue * np.float32(0.114)
    cb = blue * np.float32(0.5) - red * np.float32(0.168735892)
    return luma, cb, red * np.float32(0.5) - blue * np.float32(0.081312411)


_ycbcr_of_pixel = _jit.inline(ycbcr)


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
    gain, width = np.float32(DC_GAIN if v == 0 else 0), len(steps) - len(rows)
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
    gain, width = np.float32(DC_GAIN if u == 0 else 0), np.uint64(len(steps) - len(rows))
    for i in range(taps.shape[2]):
        before, after, start = taps[0, u, i], taps[1, u, i], np.uint64(i) * width
        for j in range(width):
            p = start + j  # unsigned, or numba would check for a negative index
            out[p] = after * steps[p + width] - before * steps[p] + gain * rows[p]


@_jit.inline
def _fused_vertical_pass(rows: Floats, steps: Floats, taps: Floats, u: int, out: Floats) -> None:
    """As `_vertical_pass`, for three colours, of which it keeps the largest."""
    gain, width = np.float32(DC_GAIN), np.uint64(steps.shape[1] - rows.shape[1])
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


@_jit.inline
def _colours_of(
    image: Floats, vertical: Floats, horizontal: Floats, first: int, out: Floats
) -> None:
    planes, size = _padded_planes(image), image.shape[1]
    rows, steps = np.empty(size, np.float32), np.zeros(size + size // vertical.shape[2], np.float32)
    for colour in range(3):
        for v in range(BLOCK):
            _horizontal_pass(planes[colour], horizontal, v, rows, steps)
            for u in range(1 if v < first else 0, BLOCK):
                _vertical_pass(rows, steps, vertical, u, out[colour, BLOCK * u + v - first])


@_jit.kernel
def colours(images: Floats, vertical: Floats, horizontal: Floats, first: int, out: Floats) -> None:
    for b in numba.prange(len(images)):
        _colours_of(images[b], vertical, horizontal, first, out[b])


@_jit.inline
def _fused_of(
    image: Floats, vertical: Floats, horizontal: Floats, places: Places, out: Floats, sums: Doubles
) -> None:
    planes, size, height = _padded_planes(image), image.shape[1], vertical.shape[2]
    rows, steps = np.empty((3, size), np.float32), np.zeros((3, size + size // height), np.float32)
    spare = np.empty(size, np.float32)
    for v in range(BLOCK):
        for colour in range(3):
            _horizontal_pass(planes[colour], horizontal, v, rows[colour], steps[colour])
        for u in range(BLOCK):
            if places[BLOCK * u + v] >= 0:
                _fused_vertical_pass(rows, steps, vertical, u, out[places[BLOCK * u + v]])
            elif len(sums):
                _fused_vertical_pass(rows, steps, vertical, u, spare)
                sums[BLOCK * u + v] = _energy(spare, size // height)


@_jit.kernel
def fused(
    images: Floats, vertical: Floats, horizontal: Floats, places: Places, out: Floats, sums: Doubles
) -> None:
    """Frequency f goes to channel `places[b, f]`, and other channels are left as they are.

    A frequency whose place is -1 is dropped. Its energy goes to `sums[b, f]`, if that exists.
    """
    for b in numba.prange(len(images)):
        _fused_of(images[b], vertical, horizontal, places[b], out[b], sums[b])
