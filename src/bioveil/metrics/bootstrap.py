"""95% intervals from resampling identities, and paired tests between systems.

Trials of one person are correlated, so resampling trials would give intervals that are too narrow.
A replicate draws the identities with replacement and weights each trial by how often its
identities were drawn: once for a trial of one person, the product for a trial of two.

R replicates, T trials, S statistics.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

REPLICATES = 1000
LEVEL = 0.05
_TAIL = LEVEL / 2
_WEIGHTS_AT_ONCE = 1 << 18  # few enough to stay in cache


class Estimate(NamedTuple):
    """A rate and its 95% interval, in percent. `resampled` is `identities` or `pairs`."""

    value: float
    low: float
    high: float
    resampled: str
    std: float | None = None  # across folds, where the protocol has them
    replicates: tuple[float, ...] = ()  # for paired tests

    def __repr__(self) -> str:
        return f"Estimate({self.value}, low={self.low}, high={self.high}, over {self.resampled})"


def columns(matrix: Tensor, index: Tensor) -> Tensor:
    """`matrix[:, index]`, several times faster."""
    return matrix.gather(1, index.expand(len(matrix), -1))


def bootstrap(
    statistics: Callable[[Tensor], Tensor],
    units: Tensor,
    resampled: str = "identities",
    among: Tensor | None = None,
) -> list[Estimate]:
    """Estimate the rates that `statistics` computes from trial weights, (R, T) -> (R, S) in 0..1.

    `units` is (T, 2): each trial's two identities, the same one twice for a trial of one person.
    The draws are fixed, so two systems scored on the same trials share their replicates.
    `among` (S,) counts the identities of each rate, where that is not all of them.
    """
    distinct, units = units.unique(return_inverse=True)
    count, (first, second) = len(distinct), units.T.contiguous()
    alone = first == second
    replicates = []
    for times in draws(count, max(1, _WEIGHTS_AT_ONCE // len(units))):
        others = columns(times, second).masked_fill_(alone, 1)
        replicates.append(statistics(columns(times, first).mul_(others)))
    value = statistics(torch.ones(1, len(units), dtype=torch.float64))[0]
    return intervals(
        value, torch.cat(replicates), count if among is None else among.double(), resampled
    )


def draws(count: int, at_once: int = REPLICATES) -> Iterator[Tensor]:
    """How often each of `count` identities is drawn, for `at_once` replicates at a time."""
    generator = torch.Generator().manual_seed(0)
    for part in torch.arange(REPLICATES).split(at_once):
        drawn = torch.randint(count, (len(part), count), generator=generator)
        yield torch.zeros_like(drawn).scatter_add_(1, drawn, torch.ones_like(drawn)).double()


def intervals(
    value: Tensor, drawn_rates: Tensor, count: int | Tensor, resampled: str = "identities"
) -> list[Estimate]:
    """From rates (S,) among `count` identities, and their replicates (R, S), in 0..1."""
    tails = torch.tensor([_TAIL, 1 - _TAIL], dtype=torch.float64)
    low, high = drawn_rates.nanquantile(tails, dim=0)
    low, high = low.fmin(value), high.fmax(value)
    # Resampling cannot show errors that the sample lacks: at 100% the interval would be a point.
    # So no end lies closer to the edge than the exact binomial bound of a perfect result.
    bound = torch.as_tensor(_TAIL ** (1 / count), dtype=torch.float64)
    low, high = low.clamp(max=bound), high.clamp(min=1 - bound)
    rows = 100 * torch.cat([torch.stack([value, low, high]), drawn_rates]).T
    return [Estimate(v, lo, hi, resampled, None, tuple(rest)) for v, lo, hi, *rest in rows.tolist()]


class Difference(NamedTuple):
    """In percentage points, with a 95% interval and a two-sided p."""

    value: float
    low: float
    high: float
    p: float


def over_seeds(estimates: Sequence[Estimate]) -> Estimate:
    """The mean. Each side of its interval adds, in quadrature, Student's interval over seeds."""
    from scipy import stats  # slow to import, and a gallery's commands need none of it

    count = len(estimates)
    if count == 1:
        return estimates[0]
    values = [estimate.value for estimate in estimates]
    value, low, high = np.mean([estimate[:3] for estimate in estimates], 0).tolist()
    spread = stats.t.ppf(1 - LEVEL / 2, count - 1) * stats.sem(values)
    low, high = value - math.hypot(value - low, spread), value + math.hypot(high - value, spread)
    return Estimate(value, max(low, 0.0), min(high, 100.0), estimates[0].resampled)


def over_clients(estimates: Sequence[Estimate]) -> Estimate:
    """The mean of the values, of each end, and of the replicates if all have them."""
    value, low, high = np.mean([estimate[:3] for estimate in estimates], 0).tolist()
    drawn = [estimate.replicates for estimate in estimates]
    replicates = tuple(np.mean(drawn, 0).tolist()) if all(drawn) else ()
    return Estimate(value, low, high, estimates[0].resampled, None, replicates)


def paired_difference(first: Sequence[Estimate], second: Sequence[Estimate]) -> Difference:
    """First minus second, seed by seed. Both must come from the same trials.

    They then share the bootstrap's draws, so the replicates' differences give the variance that is
    due to the test identities. Several seeds add that of training, with Satterthwaite's degrees of
    freedom.
    """
    from scipy import stats

    pairs = list(zip(first, second, strict=True))
    by_seed = [a.value - b.value for a, b in pairs]
    by_draw = np.mean([np.subtract(a.replicates, b.replicates) for a, b in pairs], 0)
    value, seeds = float(np.mean(by_seed)), len(pairs)
    training = float(np.var(by_seed, ddof=1)) / seeds if seeds > 1 else 0.0
    variance = float(np.nanvar(by_draw, ddof=1)) + training
    if variance < 1e-18:  # rounding alone
        return Difference(value, value, value, float(abs(value) < 1e-9))
    student = stats.t((seeds - 1) * (variance / training) ** 2) if training else stats.norm
    error = math.sqrt(variance)
    margin = float(student.ppf(1 - LEVEL / 2)) * error
    return Difference(
        value, value - margin, value + margin, 2 * float(student.sf(abs(value) / error))
    )


def holm(p: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them stays at the level."""
    adjusted, floor = [0.0] * len(p), 0.0
    for place, index in enumerate(np.argsort(p).tolist()):
        adjusted[index] = floor = max(floor, min(1.0, (len(p) - place) * p[index]))
    return adjusted
