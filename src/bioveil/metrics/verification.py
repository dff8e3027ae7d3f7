"""ROC curves, and 1:1 rates: of lists of pairs, of groups of pairs, and of IJB's templates.

A score at the threshold is accepted.

R replicates, T pairs, S rates, N images, M templates, P people, F false accept rates.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bioveil.errors import BioveilError
from bioveil.metrics.bootstrap import Estimate, bootstrap, columns, draws, intervals
from bioveil.metrics.protocols import Templates

_KINDS = {"fmr": ("non-mated pairs", "false matches"), "fnmr": ("mated pairs", "false non-matches")}
TEMPLATE_FARS = 0.1, 0.01, 0.001, 1e-4, 1e-5, 1e-6
_IMAGES_AT_ONCE, _ROWS_AT_ONCE, _BLOCK = 1 << 12, 512, 1 << 16
_THRESHOLDS = torch.arange(400, dtype=torch.float64) * 0.01
_BINS = len(_THRESHOLDS) + 1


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


class Folds:
    """Pairs binned once, for accuracies under any number of weightings.

    A pair matches where its squared distance, 2 - 2·cosine, is below the threshold.
    """

    def __init__(self, cosines: Tensor, mated: Tensor, folds: Tensor) -> None:
        distinct, self._folds = folds.unique(return_inverse=True)
        self._count, self._mated = len(distinct), mated
        distances = (2 - 2 * cosines.double()).clamp(min=0)
        first_accepting = torch.searchsorted(_THRESHOLDS, distances, right=True)
        self._bins = self._folds * _BINS + first_accepting

    def accuracies(self, weights: Tensor) -> Tensor:
        """Each fold's accuracy at the first best threshold of the other folds. -> (R, folds)."""
        count, folds, mated = self._count, self._folds, self._mated

        def total(index: Tensor, size: int, values: Tensor) -> Tensor:
            return weights.new_zeros(len(weights), size).index_add_(1, index, values)

        gains = total(self._bins, count * _BINS, weights * (2 * mated - 1))
        correct = gains.view(-1, count, _BINS).cumsum(2)[..., :-1]
        correct = correct + total(folds, count, weights * ~mated)[..., None]
        chosen = (correct.sum(1, keepdim=True) - correct).argmax(2, keepdim=True)
        return correct.gather(2, chosen)[..., 0] / total(folds, count, weights)


def verification_rates(
    cosines: Tensor,
    mated: Tensor,
    folds: Tensor,
    people: Tensor | None = None,
    fars: Sequence[float] = (0.01, 0.001),
) -> dict[str, Estimate]:
    """insightface's `accuracy` over folds, `eer`, and `tar@far=…` where the pairs can show it.

    The first three arguments are (T,). Without `people` (T, 2), the pairs are resampled.
    """
    if not cosines.isfinite().all():
        raise BioveilError("Some 1:1 scores are not finite, so no rate can be computed.")
    if mated.all() or not mated.any() or len(folds.unique()) < 2:
        raise BioveilError("1:1 rates need mated and non-mated pairs, in two folds or more.")
    fars = measurable(fars, int((~mated).sum()))
    curves, binned = Roc(cosines, mated), Folds(cosines, mated, folds)

    def statistics(weights: Tensor) -> Tensor:
        far, tar = curves.curve(weights)
        accuracy = binned.accuracies(weights).nanmean(1)
        tars = [tar_at_far(far, tar, target) for target in fars]
        return torch.stack([accuracy, equal_error_rate(far, tar), *tars], 1)

    estimates = bootstrap(statistics, *_resampled(people, len(mated)))
    by_fold = binned.accuracies(torch.ones(1, len(mated)).double())
    estimates[0] = estimates[0]._replace(std=100 * by_fold.std(correction=0).item())
    names = ["accuracy", "eer", *(f"tar@far={target:g}" for target in fars)]
    return dict(zip(names, estimates, strict=True))


def _resampled(people: Tensor | None, pairs: int) -> tuple[Tensor, str]:
    """The units (T, 2) that the bootstrap draws, and what they are."""
    if people is None:
        return torch.arange(pairs).expand(2, -1).T, "pairs"
    return people, "identities"


def threshold_at(non_mated: Tensor, weights: Tensor, fmr: float) -> Tensor:
    """The lowest that at most the share `fmr` of these cosines reach. -> (R, 1)."""
    cosines, order = non_mated.sort(descending=True)
    false = columns(weights, order).cumsum(1)
    refused = cosines[(false / false[:, -1:] <= fmr).sum(1, keepdim=True)]
    return refused.nextafter(refused + 1)


def group_errors(
    cosines: Tensor,
    mated: Tensor,
    members: dict[str, Tensor],
    people: Tensor | None,
    threshold: Callable[[Tensor], Tensor],
) -> tuple[dict[str, Estimate], dict[str, float]]:
    """`group/fmr` and `group/fnmr` where the group has such pairs, and the counts behind them.

    `members` says which pairs (T,) each group has. `threshold` maps the pairs' weights (R, T) to
    the least cosine that matches (R, 1), so that an interval can include the threshold's error.
    """
    wrong = (cosines >= threshold(torch.ones(1, len(mated)).double()))[0] != mated
    trials = {}
    counts: dict[str, float] = {}
    for group, listed in members.items():
        for rate, pairs in ("fmr", listed & ~mated), ("fnmr", listed & mated):
            for name, counted in zip(_KINDS[rate], (pairs, pairs & wrong), strict=True):
                counts[f"{group}/{name}"] = int(counted.sum())
            if pairs.any():
                trials[f"{group}/{rate}"] = pairs
    kinds = torch.stack(list(trials.values()), 1).double()
    units, resampled = _resampled(people, len(mated))

    def statistics(weights: Tensor) -> Tensor:
        return (weights * ((cosines >= threshold(weights)) != mated)) @ kinds / (weights @ kinds)

    # A small group without errors must not borrow the certainty of the whole set.
    among = torch.tensor([len(units[pairs].unique()) for pairs in trials.values()])
    return dict(zip(trials, bootstrap(statistics, units, resampled, among), strict=True)), counts


def pool_templates(templates: Templates, embeddings: Tensor, norms: Tensor | None) -> Tensor:
    """Unit-length embeddings (N, D), at the `norms` that they had -> unit-length (M, D)."""
    weights = templates.weights if norms is None else templates.weights * norms
    sums = torch.zeros(len(templates.people), embeddings.shape[1], dtype=torch.float64)
    parts = (tensor.split(_IMAGES_AT_ONCE) for tensor in (templates.of_images, weights, embeddings))
    for rows, weight, part in zip(*parts, strict=True):
        sums.index_add_(0, rows, weight[:, None] * part)
    return F.normalize(sums)


def template_cosines(pooled: Tensor, pairs: Tensor) -> Tensor:
    """float32 (T,). Whole rows of products are far cheaper than fetching two vectors a pair."""
    enrolled, rows = pairs[:, 0].unique(return_inverse=True)
    cosines = torch.empty(len(pairs))
    for start in range(0, len(enrolled), _ROWS_AT_ONCE):
        products = pooled[enrolled[start:][:_ROWS_AT_ONCE]] @ pooled.T
        here = ((rows >= start) & (rows < start + _ROWS_AT_ONCE)).nonzero()[:, 0]
        cosines[here] = products[rows[here] - start, pairs[here, 1]].float()
    return cosines


class TemplateRoc:
    """`tar_at_far` and its bootstrap over people, without a weight for each of R × T pairs.

    A block of sorted non-mated pairs weighs wᵀCw, where C counts its pairs by their two people and
    w is how often each was drawn. Only the block in which a FAR is reached is read pair by pair.
    """

    def __init__(self, cosines: Tensor, templates: Templates) -> None:
        people = templates.people.numpy()[templates.pairs.numpy()]
        paired = np.zeros(len(templates.people), bool)
        paired[people] = True
        self._count, people = int(paired.sum()), (paired.cumsum(dtype=np.int32) - 1)[people]
        order = np.argsort(-cosines.numpy())
        mated = templates.mated.numpy()[order]
        mates, others = order[mated], order[~mated]
        self._mated, self._owners = cosines.numpy()[mates], people[mates, 0]
        self._others, self._people = cosines.numpy()[others], people[others]

    def tars(self, fars: Sequence[float], times: Tensor | None = None) -> Tensor:
        """With each person drawn `times` (R, P), or else once. -> (R, F)."""
        drawn = np.ones((1, self._count)) if times is None else times.numpy()
        rates = np.full((len(drawn), len(fars)), np.nan)
        for tars, weights, before in zip(rates, drawn, self._before_blocks(drawn), strict=True):
            true = np.append(0, weights[self._owners].cumsum())
            for column, far in enumerate(fars if true[-1] and before[-1] else ()):
                block = np.count_nonzero(before / before[-1] <= far) - 1
                first, second = self._people[block * _BLOCK :][:_BLOCK].T
                false = before[block] + (weights.take(first) * weights.take(second)).cumsum()
                refused = self._others[block * _BLOCK + np.count_nonzero(false / before[-1] <= far)]
                tars[column] = true[np.count_nonzero(self._mated > refused)] / true[-1]
        return torch.from_numpy(rates)

    def estimates(self, fars: Sequence[float]) -> dict[str, Estimate]:
        drawn = self.tars(fars, torch.cat(list(draws(self._count))))
        estimates = intervals(self.tars(fars)[0], drawn, self._count)
        return {f"tar@far={far:g}": rate for far, rate in zip(fars, estimates, strict=True)}

    def _before_blocks(self, drawn: np.ndarray) -> np.ndarray:
        """The weight of the non-mated pairs before each block, and of all. -> (R, blocks + 1)."""
        from scipy import sparse  # slow to import, and a search needs none of it

        by_person, weights = np.ascontiguousarray(drawn.T), [np.zeros(len(drawn))]
        for start in range(0, len(self._people), _BLOCK):
            people = self._people[start:][:_BLOCK].T
            counts = sparse.csr_array((np.ones(people.shape[1]), people), (self._count,) * 2)
            weights.append(np.einsum("pr,pr->r", by_person, counts @ by_person))
        return np.cumsum(weights, 0).T
