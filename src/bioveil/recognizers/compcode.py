"""The competitive code (Kong and Zhang, 2004), which needs no training.

B batch, P probes, G references.
"""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from bioveil.errors import BioveilError
from bioveil.nn.palm.gabor import GaborBank, grey
from bioveil.recognizers.base import Recognizer

_GRID, _SIDE = 32, 35


class CompCode(Recognizer):
    """The strongest of six Gabor orientations, at each point of a 32×32 grid.

    Args:
        shifts: How many grid points a comparison moves a code, at most, along each axis.
    """

    kind, size, mirror = "palm", 128, False
    kernels: Tensor

    def __init__(self, shifts: int = 3) -> None:
        super().__init__()
        if not 0 <= shifts <= _GRID // 2:
            raise BioveilError(f"CompCode's shifts are from 0 to {_GRID // 2}, got {shifts}.")
        self.shifts = shifts
        kernels = GaborBank(_SIDE, 6, [(2.8, 0.09)])().detach()
        self.register_buffer("kernels", kernels, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Three signs a point, (B, 3072). Two winners differ in as many as they are steps apart."""
        padded = F.pad(grey(images, self.size), [_SIDE // 2] * 4, "reflect")
        winners = F.conv2d(padded, self.kernels, stride=self.size // _GRID).argmax(1)
        bits = torch.stack([(winners > bit) & (winners <= bit + 3) for bit in range(3)], 1)
        return 2.0 * bits.flatten(1) - 1

    def compare(self, probes: Tensor, references: Tensor) -> Tensor:
        """1 − 2d/3, where d is the mean angular distance, 0 to 3, at the best shift. -> (P, G)."""
        codes = [x.sign().float().view(-1, 3, _GRID, _GRID) for x in (probes, references)]
        best = codes[0].new_full((len(probes), len(references)), -1)
        for down, right in product(range(-self.shifts, self.shifts + 1), repeat=2):
            first, second = _overlap(codes[0], down, right), _overlap(codes[1], -down, -right)
            best = best.maximum(first @ second.T / first.shape[1])
        return best


def _overlap(codes: Tensor, down: int, right: int) -> Tensor:
    rows, columns = (slice(max(by, 0), _GRID + min(by, 0)) for by in (down, right))
    return codes[..., rows, columns].flatten(1)
