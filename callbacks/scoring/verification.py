"""1:1 evaluation: of a whole set, and of each group at one threshold for all."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from bioveil import files
from bioveil.callbacks.scoring.evaluation import Rates, Scorer
from bioveil.errors import BioveilError
from bioveil.metrics import EvaluationSet, Pairs, verification
from bioveil.metrics.protocols import ACROSS, ALL, Templates, evenly, flagged
from bioveil.reports import plots
from bioveil.results.embeddings import read_validation
from bioveil.results.records import SCORES_FORMAT, Outputs

_VALIDATION_IMAGES = 1000


class Verification(Scorer):
    """Ten-fold accuracy, EER and TAR at fixed FAR, on each of a set's pair lists.

    IJB has no folds, and gets TAR at each FAR from 1e-6 to 0.1 besides the `fars`.

    Args:
        fars: False accept rates, as fractions.
    """

    during_fit = True

    def __init__(self, fars: Sequence[float] = (0.01, 0.001)) -> None:
        self.fars = verification.check_targets("fars", fars)

    def settings(self) -> dict[str, Any]:
        return {"fars": self.fars}

    def score(self, dataset: EvaluationSet, embeddings: Tensor, outputs: Outputs | None) -> Rates:
        embeddings = embeddings.cpu()
        if dataset.templates is not None:
            return self._score_templates(dataset, dataset.templates, embeddings, outputs)
        estimates: Rates = {}
        for name, pairs in dataset.pairs.items():
            (images, mated, folds), cosines = pairs, pairs.cosines(embeddings)
            identities = None if dataset.identities is None else dataset.identities[images]
            rates = verification.verification_rates(cosines, mated, folds, identities, self.fars)
            estimates |= {f"{name}/{rate}": estimate for rate, estimate in rates.items()}
            if outputs:
                first, second = ([dataset.files[i] for i in side] for side in images.T.tolist())
                columns = {"first": first, "second": second, "mated": mated.int().tolist()}
                columns |= {"fold": folds.tolist(), "cosine": cosines.tolist()}
                files.write_csv(outputs.path(f"scores/{name}.pairs.csv"), columns)
                far, tar = verification.Roc(cosines, mated).curve()
                title = flagged(name, dataset.flags)
                plots.det(outputs.figure(f"{name}.det", upload=True), title, far[0], tar[0])
        return estimates

    def _score_templates(
        self, dataset: EvaluationSet, listed: Templates, embeddings: Tensor, outputs: Outputs | None
    ) -> Rates:
        name, pooled = dataset.name, verification.pool_templates(listed, embeddings, dataset.norms)
        cosines = verification.template_cosines(pooled, listed.pairs)
        curve = verification.TemplateRoc(cosines, listed)
        wanted = sorted({*verification.TEMPLATE_FARS, *self.fars})
        fars = verification.measurable(wanted, int((~listed.mated).sum()))
        if not fars:
            raise BioveilError(f"{name} has too few non-mated pairs to show any false accept rate.")
        if outputs:
            arrays = {"format": SCORES_FORMAT, "cosine": cosines, "mated": listed.mated}
            files.write_arrays(outputs.path(f"scores/{name}.pairs.npz"), arrays)
            steps = np.geomspace(fars[0], fars[-1], 51)
            path, title = outputs.figure(f"{name}.roc", upload=True), flagged(name, dataset.flags)
            with plots.axes(path, title, "False accept rate", "True accept rate (%)") as plot:
                plot.semilogx(steps, 100 * curve.tars(steps.tolist())[0], color=plots.COLOURS[1])
        return {f"{name}/{rate}": estimate for rate, estimate in curve.estimates(fars).items()}


class Groups(Scorer):
    """FMR and FNMR for each of a set's pair lists, as RFW has them, and each of its --data.groups.

    Args:
        threshold: The least cosine that matches. `val` sets it on the validation people, and
            `pooled` on the benchmark's own non-mated pairs, of all groups together.
        fmr: The false-match rate that `val` and `pooled` allow, as a fraction.
    """

    benchmarks_only = True

    def __init__(self, threshold: float | Literal["val", "pooled"], fmr: float = 0.001) -> None:
        if threshold not in ("val", "pooled") and not -1 <= float(threshold) <= 1:
            raise BioveilError(f"--groups.threshold is val, pooled or a cosine, got {threshold}.")
        self.threshold, (self.fmr,) = threshold, verification.check_targets("FMRs", [fmr])
        self._run = Path()

    def settings(self) -> dict[str, Any]:
        return {"threshold": self.threshold, "fmr": self.fmr}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._run = Path(trainer.default_root_dir)

    def check(self, datasets: Sequence[EvaluationSet]) -> None:
        """Refuse before any training or embedding what `score` could not do."""
        grouped = [dataset for dataset in datasets if _has_groups(dataset)]
        if not grouped:
            raise BioveilError(
                "--groups needs a benchmark with several pair lists, as RFW has, or a file of "
                "groups, as in --data.groups.lfw FILE. --groups null turns it off."
            )
        for dataset in grouped if self.threshold == "pooled" else ():
            non_mated = sum(int((~pairs.mated).sum()) for pairs in dataset.pairs.values())
            self._check_count(dataset.name, non_mated)

    def score(self, dataset: EvaluationSet, embeddings: Tensor, outputs: Outputs | None) -> Rates:
        if not _has_groups(dataset):
            return {}
        pairs = Pairs(*map(torch.cat, zip(*dataset.pairs.values(), strict=True)))
        people = None if dataset.identities is None else dataset.identities[pairs.images]
        cosines, others = pairs.cosines(embeddings.cpu()), ~pairs.mated
        fixed = self.threshold
        if fixed == "pooled":
            self._check_count(dataset.name, int(others.sum()))
        elif fixed == "val":
            if not (self._run / f"embeddings/{dataset.name}.npz").exists():
                return {}  # in `estimate`, which saves nothing and keeps no rate
            fixed = self._from_validation(dataset.name)

        def threshold(weights: Tensor) -> Tensor:
            if fixed == "pooled":
                return verification.threshold_at(cosines[others], weights[:, others], self.fmr)
            return weights.new_full((len(weights), 1), float(fixed))

        members = dict(_members(dataset, pairs))
        rates, counts = verification.group_errors(cosines, pairs.mated, members, people, threshold)
        if outputs:
            chosen = float(threshold(torch.ones_like(cosines)[None]))
            outputs.measures |= counts | {f"{dataset.name}/groups/threshold": chosen}
        # The rate's name says how the threshold was set, wherever it is quoted.
        named = isinstance(self.threshold, str)
        origin = f"{self.threshold}={self.fmr:g}" if named else f"cosine={self.threshold:g}"
        return {f"{rate}@{origin}": estimate for rate, estimate in rates.items()}

    def _from_validation(self, name: str) -> float:
        saved = read_validation(self._run, name)
        if saved is None:
            raise BioveilError(
                f"{self._run} has no validation people embedded by the weights that embedded "
                f"{name}. Run `bioveil validate` there, or give `bioveil evaluate` --calibrate, "
                "or choose another --groups.threshold."
            )
        embeddings, people = (part[evenly(len(part), _VALIDATION_IMAGES)] for part in saved)
        cosines = (embeddings.double() @ embeddings.double().T)[(people[:, None] != people).triu()]
        self._check_count("The validation set", len(cosines))
        weights = torch.ones(1, len(cosines)).double()
        return float(verification.threshold_at(cosines, weights, self.fmr))

    def _check_count(self, what: str, non_mated: int) -> None:
        if not verification.measurable([self.fmr], non_mated):
            raise BioveilError(
                f"{what} has {non_mated:,} non-mated pairs, too few to show a false-match rate "
                f"of {self.fmr:g}. Raise --groups.fmr."
            )


def _has_groups(dataset: EvaluationSet) -> bool:
    return bool(dataset.groups) or len(dataset.pairs) > 1


def _members(dataset: EvaluationSet, pairs: Pairs) -> Iterator[tuple[str, Tensor]]:
    """Which of the lists' joined `pairs` each row of rates has."""
    groups = {name: images[pairs.images].all(1) for name, images in dataset.groups.items()}
    if groups:
        groups[ACROSS] = ~torch.stack(list(groups.values())).any(0)
    lengths = torch.tensor([len(listed.mated) for listed in dataset.pairs.values()])
    for number, protocol in enumerate(dataset.pairs):
        listed = torch.repeat_interleave(lengths) == number
        for name, members in ({ALL: listed} | groups).items():
            if (members & listed).any():
                yield f"{protocol}/{name}", members & listed
