"""A plane from its AC coefficients, by weighted least squares.

Frequency (u, v) is Aᵤ·X·Aᵥᵀ with tridiagonal A, so the normal equations are banded, whatever weight
each element has. Learned noise differs a thousandfold between elements, which rules out the
eigendecomposition that equal weights would allow.

F the 63 AC frequencies, N pixels along an axis, H and W height and width.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.fft import dctn, idctn
from scipy.linalg import solveh_banded
from scipy.sparse import dia_array
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

from bioveil.transforms.dct import BLOCK, three_taps

Array = NDArray[np.float64]
_REACH = np.arange(-2, 3)
_SMALL_SIDE = 64  # up to which factorising is as fast as iterating


class CoefficientSolver:
    """For planes of one size, in float64.

    The banded system itself is solved on the host, since torch has no solver for one.
    """

    def __init__(self, height: int, width: int, device: torch.device | None = None) -> None:
        self._down, self._across = three_taps(height).to(device), three_taps(width).to(device)

    def coefficients(self, planes: Tensor) -> Tensor:
        """(..., H, W) -> (..., F, H, W)."""
        rows = torch.einsum(
            "...ijb,vjb->...vij", F.pad(planes, (1, 1)).unfold(-1, 3, 1), self._across
        )
        columns = F.pad(rows, (0, 0, 1, 1)).unfold(-2, 3, 1)
        return torch.einsum("...vija,uia->...uvij", columns, self._down).flatten(-4, -3)[
            ..., 1:, :, :
        ]

    def solve(self, weights: Tensor, weighted: Tensor, ridge: float) -> Tensor:
        """The X (H, W) that minimises Σ w·(coefficient − target)² + ridge·ΣX².

        `weights` is w and `weighted` is w·target, both (F, H, W).
        """
        weights, weighted = (
            F.pad(values, (0, 0, 0, 0, 1, 0)).unflatten(0, (BLOCK, BLOCK))
            for values in (weights, weighted)
        )
        right = _spread(self._down, weighted.permute(2, 0, 1, 3))  # (H, v, W)
        right = _spread(self._across, right.permute(2, 1, 0)).T
        rows = _spread(_products(self._down), weights.permute(2, 0, 1, 3))  # (H, 5, v, W)
        stencil = _spread(_products(self._across), rows.permute(3, 2, 1, 0)).permute(2, 1, 3, 0)
        stencil[2, 2] += ridge
        system = stencil.contiguous().cpu().numpy(), right.flatten().cpu().numpy()
        solved = _iterated(*system, ridge) if right.shape[1] > _SMALL_SIDE else None
        solved = _factorised(*system) if solved is None else solved
        return torch.from_numpy(solved).to(right.device).view(right.shape)


def _products(taps: Tensor) -> Tensor:
    """(8, N, 3) -> (8, N, 3, 5): each tap times those that lie -2 to 2 pixels from it."""
    return taps[..., None] * F.pad(taps, (2, 2)).unfold(-1, 5, 1)


def _spread(taps: Tensor, values: Tensor) -> Tensor:
    """Sum (N, 8, …) over frequencies, onto the pixels that `taps` (8, N, 3, …) read. -> (N, …)."""
    parts = taps.flatten(2).permute(1, 2, 0) @ values.flatten(2)
    parts = parts.view(len(values), *taps.shape[2:], *values.shape[2:])
    summed = parts[:, 1].clone()
    summed[:-1] += parts[1:, 0]
    summed[1:] += parts[:-1, 2]
    return summed


def _diagonals(stencil: Array) -> tuple[Array, Any]:
    """(5, 5, H, W) -> each pixel's entries (25, H·W), and how far from the diagonal they lie."""
    return stencil.reshape(25, -1), np.add.outer(stencil.shape[3] * _REACH, _REACH).ravel()


def _factorised(stencil: Array, right: Array) -> Array:
    entries, offsets = _diagonals(stencil)
    bands = np.zeros((offsets[-1] + 1, len(right)), order="F")  # LAPACK has (p + d, p) at [d, p]
    for offset, diagonal in zip(offsets[offsets >= 0], entries[offsets >= 0], strict=True):
        bands[offset] += diagonal
    return solveh_banded(bands, right, overwrite_ab=True, lower=True)  # type: ignore[no-any-return]


def _iterated(stencil: Array, right: Array, ridge: float) -> Array | None:
    """Conjugate gradients, or None where the weights are too uneven for them to finish soon.

    The DCT all but diagonalises the mean stencil, which makes that the preconditioner.
    """
    (entries, offsets), grid = _diagonals(stencil), stencil.shape[2:]
    down, across = (np.cos(np.outer(np.arange(n) * np.pi / n, _REACH)) for n in grid)
    gains = np.maximum(down @ stencil.mean((2, 3)) @ across.T, ridge)

    def roughly(residual: Array) -> Any:
        return idctn(dctn(residual.reshape(grid)) / gains).ravel()

    normal = dia_array((entries, -offsets), shape=(len(right), len(right)))
    inverse = LinearOperator(normal.shape, roughly, dtype=float)
    solved, unfinished = cg(normal, right, rtol=1e-6, maxiter=60, M=inverse)
    return None if unfinished else solved
