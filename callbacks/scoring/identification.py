"""1:N evaluation, on original and on protected embeddings."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from bioveil import files
from bioveil.callbacks.scoring.evaluation import Scorer, callbacks_of
from bioveil.errors import BioveilError
from bioveil.metrics import Estimate, EvaluationSet, roc
from bioveil.metrics.protocols import flagged, gallery_and_queries
from bioveil.metrics.search import Searches, cosine_search, identification_rates
from bioveil.protection import PolyProtect, TemplateProtection
from bioveil.protection.scenarios import ProtectedGallery
from bioveil.reports import plots
from bioveil.results.records import Outputs

_CMC_RANKS = range(1, 51)


class Enrolment(NamedTuple):
    """A set as N gallery rows and Q queries. `enrolled` and `searched` index its images."""

    enrolled: Tensor
    searched: Tensor
    mates: Tensor  # each query's row
    gallery: Tensor
    queries: Tensor
    protected: ProtectedGallery


class Identification(Scorer):
    """Rank rates, the CMC curve and open-set FNIR, with one gallery image for each identity.

    Args:
        protection: The template protection. Default: PolyProtect as in the paper.
        queries: The most queries of one identity.
        ranks: The ranks to report. The curve has 1 to 50 besides.
        fpirs: False positive identification rates, as fractions.
        key_seed: Seeds the gallery's keys, which serve the experiment and are no secret.
    """

    def __init__(
        self,
        protection: TemplateProtection | None = None,
        queries: int = 5,
        ranks: Sequence[int] = (1, 5, 10),
        fpirs: Sequence[float] = (0.1, 0.01),
        key_seed: int = 0,
    ) -> None:
        if queries < 1:
            raise BioveilError(f"--identification.queries must be at least 1, got {queries}.")
        if min(ranks, default=1) < 1:
            raise BioveilError(f"--identification.ranks are from 1 up, got {ranks}.")
        self.protection = protection or PolyProtect()
        self.queries, self.key_seed = queries, key_seed
        self.ranks, self.fpirs = sorted(set(ranks)), roc.check_targets("fpirs", fpirs)
        self._curve_only = {f"rank{rank}" for rank in _CMC_RANKS if rank not in ranks}

    def settings(self) -> dict[str, Any]:
        return {
            "protection": repr(self.protection),
            "queries": self.queries,
            "key_seed": self.key_seed,
            "ranks": self.ranks,
            "fpirs": self.fpirs,
        }

    def enrol(self, dataset: EvaluationSet, embeddings: Tensor) -> Enrolment | None:
        """The same split and keys on every call, or None if the set allows no 1:N search."""
        if dataset.identities is None:
            return None
        enrolled, searched, mates = gallery_and_queries(dataset.identities, self.queries)
        if len(mates.unique()) < 2:
            rank_zero_warn(f"{dataset.name} has no 1:N figures: they need two people with queries.")
            return None
        gallery, queries = embeddings[enrolled], embeddings[searched]
        protected = ProtectedGallery(self.protection, gallery, self.key_seed)
        return Enrolment(enrolled, searched, mates.to(gallery.device), gallery, queries, protected)

    def score(
        self, dataset: EvaluationSet, embeddings: Tensor, outputs: Outputs | None
    ) -> dict[str, Estimate]:
        enrolment = self.enrol(dataset, embeddings)
        if enrolment is None:
            return {}
        _, searched, mates, gallery, queries, protected = enrolment
        searches = {
            "original": cosine_search(queries, gallery, mates),
            "own-key": protected.own_key(queries, mates),
            "stolen-key": protected.stolen_key(queries, mates),
            "wrong-face": protected.wrong_face(queries, mates),
        }
        ranks = sorted({*self.ranks, *_CMC_RANKS})
        rates = {
            scenario: identification_rates(results, mates, ranks, self.fpirs)
            for scenario, results in searches.items()
        }
        if outputs:
            self._write_searches(outputs, dataset, searched, searches)
            self._write_curves(outputs, dataset, len(gallery), rates)
        return {
            f"{dataset.name}/{scenario}/{name}": estimate
            for scenario, estimates in rates.items()
            for name, estimate in estimates.items()
            if name not in self._curve_only
        }

    def _write_searches(
        self,
        outputs: Outputs,
        dataset: EvaluationSet,
        searched: Tensor,
        searches: dict[str, Searches],
    ) -> None:
        names = [dataset.files[index] for index in searched.tolist()]
        columns = zip(Searches._fields, zip(*searches.values(), strict=True), strict=True)
        files.write_csv(
            outputs.path(f"scores/{dataset.name}.searches.csv"),
            {
                "scenario": [scenario for scenario in searches for _ in names],
                "query": names * len(searches),
                **{name: torch.cat(parts).tolist() for name, parts in columns},
            },
        )

    def _write_curves(
        self,
        outputs: Outputs,
        dataset: EvaluationSet,
        rows: int,
        rates: dict[str, dict[str, Estimate]],
    ) -> None:
        curves = {
            scenario: {rank: estimates[f"rank{rank}"] for rank in _CMC_RANKS[:rows]}
            for scenario, estimates in rates.items()
        }
        points = [(s, rank, *e[:3]) for s, curve in curves.items() for rank, e in curve.items()]
        header = "scenario", "rank", "value", "low", "high"
        files.write_rows(outputs.path(f"scores/{dataset.name}.cmc.csv"), header, points)
        title = f"{flagged(dataset.name, dataset.flags)}, gallery of {rows:,}"
        plots.cmc(outputs.figure(f"{dataset.name}.cmc", upload=True), title, curves)


class GalleryStudy(Scorer):
    """Looks further into `Identification`'s gallery, with its queries, protection and keys."""

    benchmarks_only = True
    identification = Identification()  # until a Trainer has another

    @abstractmethod
    def study(self, dataset: EvaluationSet, enrolment: Enrolment, outputs: Outputs) -> None: ...

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        identifications = callbacks_of(trainer, Identification)
        if not identifications:
            raise BioveilError(f"{type(self).__name__} needs --identification, which is off.")
        self.identification = identifications[0]

    def score(
        self, dataset: EvaluationSet, embeddings: Tensor, outputs: Outputs | None
    ) -> dict[str, Estimate]:
        enrolment = self.identification.enrol(dataset, embeddings.cpu())
        if outputs and enrolment:
            self.study(dataset, enrolment, outputs)
        return {}
