"""Error rates as functions of mated and non-mated scores. A score at the threshold is accepted.

R replicates, T trials.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from bioveil.errors import BioveilError
from bioveil.metrics.bootstrap import columns


class Roc:
    """Trials sorted once, for curves under any number of weightings."""

    def __init__(self, scores: Tensor, mated: Tensor) -> None:
        scores, self._order = scores.sort(descending=True)
        self._mated = mated[self._order]
        # No threshold separates equal scores.
        self._steps = F.pad(scores[1:] != scores[:-1], (0, 1), value=True).nonzero()[:, 0]

    def curve(self, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """False and true accept rates (R, thresholds), from accepting nothing to everything."""
        if weights is None:
            weights = torch.ones(1, len(self._order), dtype=torch.float64)
        weights = columns(weights, self._order)
        false, true = (
            F.pad(columns((weights * kind).cumsum(1), self._steps), (1, 0))
            for kind in (~self._mated, self._mated)
        )
        return false / false[:, -1:], true / true[:, -1:]


def equal_error_rate(far: Tensor, tar: Tensor) -> Tensor:
    """Where the line through the curve's points crosses FAR = 1 - TAR. -> (R,)."""
    gap = far + tar - 1
    after = (gap < 0).sum(1, keepdim=True).clamp(min=1)
    before = after - 1
    share = gap.gather(1, before) / (gap.gather(1, before) - gap.gather(1, after))
    return torch.lerp(far.gather(1, before), far.gather(1, after), share)[:, 0]


def tar_at_far(far: Tensor, tar: Tensor, target: float) -> Tensor:
    """The highest TAR of any threshold whose FAR is at most `target`. -> (R,)."""
    return tar.masked_fill(far > target, 0).masked_fill(far.isnan(), torch.nan).amax(1)


def check_targets(name: str, targets: Iterable[float]) -> tuple[float, ...]:
    targets = tuple(targets)
    if not all(0 < target < 1 for target in targets):
        raise BioveilError(f"{name} are fractions between 0 and 1, such as 0.01; got {targets}.")
    return targets


def measurable(targets: Iterable[float], non_mated: int) -> list[float]:
    """The false accept rates that this many trials can show: one error must fit within them."""
    return [target for target in targets if 1 / non_mated <= target]
