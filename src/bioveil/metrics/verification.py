"""1:1 rates: ten-fold accuracy by insightface's protocol, EER, and TAR at fixed FAR.

R replicates, T pairs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from bioveil.errors import BioveilError
from bioveil.metrics import roc
from bioveil.metrics.bootstrap import Estimate, bootstrap

_THRESHOLDS = torch.arange(400, dtype=torch.float64) * 0.01
_BINS = len(_THRESHOLDS) + 1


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


class VerificationRates(Metric):
    """`accuracy`, `eer` and `tar@far=…`, each an `Estimate`.

    Args:
        fars: False accept rates, as fractions. One that the pairs are too few for is left out.
    """

    full_state_update = False
    cosines: list[Tensor]
    trials: list[Tensor]

    def __init__(self, fars: Sequence[float] = (0.01, 0.001), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fars = roc.check_targets("fars", fars)
        self.add_state("cosines", [], dist_reduce_fx="cat")
        self.add_state("trials", [], dist_reduce_fx="cat")

    def update(
        self, cosines: Tensor, mated: Tensor, folds: Tensor, identities: Tensor | None = None
    ) -> None:
        """Add pairs, each argument (T,). Without `identities` (T, 2), pairs are resampled."""
        columns = [mated.long()[:, None], folds[:, None]]
        self.cosines.append(cosines)
        self.trials.append(torch.cat(columns if identities is None else [*columns, identities], 1))

    def compute(self) -> dict[str, Estimate]:
        cosines, trials = dim_zero_cat(self.cosines).cpu(), dim_zero_cat(self.trials).cpu()
        mated, folds, identities = trials[:, 0].bool(), trials[:, 1], trials[:, 2:]
        if not cosines.isfinite().all():
            raise BioveilError("Some 1:1 scores are not finite, so no rate can be computed.")
        if mated.all() or not mated.any() or len(folds.unique()) < 2:
            raise BioveilError("1:1 rates need mated and non-mated pairs, in two folds or more.")
        fars = roc.measurable(self.fars, int((~mated).sum()))
        curves, binned = roc.Roc(cosines, mated), Folds(cosines, mated, folds)

        def statistics(weights: Tensor) -> Tensor:
            far, tar = curves.curve(weights)
            accuracy = binned.accuracies(weights).nanmean(1)
            tars = [roc.tar_at_far(far, tar, target) for target in fars]
            return torch.stack([accuracy, roc.equal_error_rate(far, tar), *tars], 1)

        if identities.numel():
            estimates = bootstrap(statistics, identities)
        else:
            estimates = bootstrap(statistics, torch.arange(len(mated)).expand(2, -1).T, "pairs")
        by_fold = binned.accuracies(torch.ones(1, len(mated)).double())
        estimates[0] = estimates[0]._replace(std=100 * by_fold.std(correction=0).item())
        names = ["accuracy", "eer", *(f"tar@far={target:g}" for target in fars)]
        return dict(zip(names, estimates, strict=True))
