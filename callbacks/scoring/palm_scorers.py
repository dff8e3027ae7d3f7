"""The rates of a federation's clients, on known palms and on unseen ones.

P probes, G references.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bioveil import files
from bioveil.callbacks.scoring import palm_plots
from bioveil.callbacks.scoring.evaluation import Scorer
from bioveil.metrics import Estimate, EvaluationSet, palms, roc
from bioveil.metrics.palms import PalmSet
from bioveil.metrics.protocols import flagged
from bioveil.results.records import EMBEDDINGS_FORMAT, Outputs

_FARS = 0.01, 0.001, 0.0001
_CURVE = np.geomspace(1e-4, 1, 81)
_SAMPLED_NON_MATED = 10_000


class ClientsScorer(Scorer):
    """A scorer that sees all of a federation's models at once."""

    @abstractmethod
    def score_clients(
        self, dataset: PalmSet, features: Tensor, outputs: Outputs | None
    ) -> dict[str, Estimate]:
        """Score `features` (rows, D), which have the length that the models gave them."""

    def score(
        self, dataset: EvaluationSet, embeddings: Tensor, outputs: Outputs | None
    ) -> dict[str, Estimate]:
        if not isinstance(dataset, PalmSet):
            return {}
        return self.score_clients(dataset, embeddings, outputs)


class KnownPalms(ClientsScorer):
    """How well each client's model names the classes: on its own images, and on the others'."""

    def score_clients(
        self, dataset: PalmSet, features: Tensor, outputs: Outputs | None
    ) -> dict[str, Estimate]:
        if not dataset.protocol.classifies:
            return {}
        statistics = [self._statistic(dataset, client, client) for client in dataset.clients]
        headings = [dataset.name, *dataset.headings().values()]
        estimates = _named(headings, palms.RATES, statistics)
        if outputs and dataset.name != "val":
            estimates |= self._matrix(dataset, outputs)
        return estimates

    def _statistic(self, dataset: PalmSet, model: str, source: str) -> palms.Statistic:
        rows = dataset.rows(model, "known", [source])
        return palms.closed_set(dataset.predicted[rows], dataset.identities[rows])

    def _matrix(self, dataset: PalmSet, outputs: Outputs) -> dict[str, Estimate]:
        name, clients = dataset.name, dataset.clients
        estimates, lines, accuracies = {}, [], []
        for model in clients:
            statistics = [self._statistic(dataset, model, source) for source in clients]
            line = [rates[0] for rates in palms.with_mean(statistics)[:-1]]
            accuracies.append([accuracy.value for accuracy in line])
            for source, accuracy in zip(clients, line, strict=True):
                estimates[f"{name}/accuracy of/{model}/on {source}"] = accuracy
                for row in dataset.blocks[model, "known", source]:
                    palm = dataset.palm_names[dataset.identities[row]]
                    predicted = dataset.palm_names[dataset.predicted[row]]
                    lines.append((model, source, dataset.files[row], palm, predicted))
        header = "model", "device", "file", "palm", "predicted"
        files.write_rows(outputs.path(f"scores/{name}.predictions.csv"), header, lines)
        figure = outputs.figure(f"{name}.matrix", upload=True)
        palm_plots.matrix(figure, flagged(name, dataset.flags), clients, accuracies)
        return estimates


class _Trials(NamedTuple):
    """One model's scores (P, G), with the set's rows of its probes and references."""

    scores: Tensor
    probes: Tensor
    references: Tensor
    mated: Tensor

    @property
    def has_both_kinds(self) -> bool:
        return bool(self.mated.any() and not self.mated.all())

    def against(self, references: Tensor) -> "_Trials":
        kept = torch.isin(self.references, references)
        return _Trials(self.scores[:, kept], self.probes, references, self.mated[:, kept])

    def all_pairs(self, dataset: PalmSet, fars: Sequence[float] = ()) -> palms.Statistic:
        labels = dataset.identities
        return palms.all_pairs(self.scores, labels[self.probes], labels[self.references], fars)

    def sampled_pairs(self) -> Tensor:
        """The places (T, 2) of all mated pairs, and of a fixed draw of the others."""
        others = (~self.mated).nonzero()
        drawn = torch.randperm(len(others), generator=torch.Generator().manual_seed(0))
        return torch.cat([self.mated.nonzero(), others[drawn[:_SAMPLED_NON_MATED]]])


class UnseenPalms(ClientsScorer):
    """Each client's probes against all clients' references, under that client's model."""

    def score_clients(
        self, dataset: PalmSet, features: Tensor, outputs: Outputs | None
    ) -> dict[str, Estimate]:
        trials = self._trials(dataset, features)
        if not trials:
            return {}
        estimates = self._rates(dataset, trials)
        if outputs is None or dataset.name == "val":
            return estimates
        self._write_scores(dataset, trials, outputs)
        kinds = self._by_device(dataset, trials)
        if dataset.protocol.classifies:
            return self._sampled_eers(dataset, kinds, outputs) | estimates
        for kind, members in kinds.items():
            statistics = [member.all_pairs(dataset) for member in members]
            estimates[f"{dataset.name}/{kind} eer"] = palms.with_mean(statistics)[-1][0]
        return estimates

    def _trials(self, dataset: PalmSet, features: Tensor) -> dict[str, _Trials]:
        """By model. Empty unless each has both mated and non-mated pairs."""
        trials: dict[str, _Trials] = {}
        previous: tuple[Tensor, ...] = ()
        for model in dataset.headings():
            probes, references = dataset.rows(model, "probe"), dataset.rows(model, "reference")
            mated = dataset.identities[probes, None] == dataset.identities[references]
            if mated.all() or not mated.any():
                return {}
            sides = features[probes], features[references]
            # Sites that hold one model have one matrix of scores.
            if not (previous and all(map(torch.equal, sides, previous))):
                previous, scores = sides, dataset.compare(*sides)
            trials[model] = _Trials(scores, probes, references, mated)
        return trials

    def _rates(self, dataset: PalmSet, trials: dict[str, _Trials]) -> dict[str, Estimate]:
        """The members' mean, then each member's, and a newcomer's apart."""
        fars = roc.measurable(_FARS, min(int((~pairs.mated).sum()) for pairs in trials.values()))
        names = ["eer", *(f"tar@far={far:g}" for far in fars), "rank1"]
        statistics = [pairs.all_pairs(dataset, fars) for pairs in trials.values()]
        headings, members = list(dataset.headings().values()), len(dataset.members)
        estimates = _named([dataset.name, *headings[:members]], names, statistics[:members])
        if headings[members:]:
            estimates |= _named([None, *headings[members:]], names, statistics[members:])
        return estimates

    def _by_device(self, dataset: PalmSet, trials: dict[str, _Trials]) -> dict[str, list[_Trials]]:
        """The members' trials against their own references, and against the others'.

        A kind is left out unless every member has mated and non-mated pairs of it.
        """
        if dataset.one_camera:
            return {}
        kinds: dict[str, list[_Trials]] = {"same-device": [], "cross-device": []}
        for client in dataset.members:
            others = [other for other in dataset.clients if other != client]
            for members, sources in zip(kinds.values(), ([client], others), strict=True):
                members.append(trials[client].against(dataset.rows(client, "reference", sources)))
        return {
            kind: members
            for kind, members in kinds.items()
            if all(member.has_both_kinds for member in members)
        }

    def _sampled_eers(
        self, dataset: PalmSet, kinds: dict[str, list[_Trials]], outputs: Outputs
    ) -> dict[str, Estimate]:
        """`open-set/…`, on pairs that are few enough to be listed."""
        estimates, lines = {}, []
        heading = f"{dataset.name}/open-set"
        headings = [heading, *(f"{heading}/{client}" for client in dataset.members)]
        for kind, members in kinds.items():
            statistics = []
            for client, trials in zip(dataset.members, members, strict=True):
                first, second = trials.sampled_pairs().T
                rows = torch.stack([trials.probes[first], trials.references[second]], 1)
                scores, mated = trials.scores[first, second], trials.mated[first, second].int()
                statistics.append(palms.listed_pairs(scores, dataset.identities[rows]))
                columns = *map(dataset.files_at, rows.T), mated.tolist(), scores.tolist()
                lines += [(client, kind, *pair) for pair in zip(*columns, strict=True)]
            estimates |= _named(headings, [f"{kind} eer"], statistics)
        if lines:
            header = "model", "kind", "probe", "reference", "mated", "cosine"
            files.write_rows(outputs.path(f"scores/{dataset.name}.pairs.csv"), header, lines)
        return estimates

    def _write_scores(self, dataset: PalmSet, trials: dict[str, _Trials], outputs: Outputs) -> None:
        """Every score, the members' mean ROC curve, and a plot of each model's."""
        name, tars = dataset.name, {}
        arrays: dict[str, Any] = {"format": EMBEDDINGS_FORMAT, "models": np.array(list(trials))}
        arrays["references"] = np.array(dataset.files_at(trials[dataset.members[0]].references))
        for place, (model, pairs) in enumerate(trials.items()):
            arrays[f"probes {place}"] = np.array(dataset.files_at(pairs.probes))
            arrays[f"scores {place}"] = pairs.scores.float().numpy()
            far, tar = roc.Roc(pairs.scores.flatten(), pairs.mated.flatten()).curve()
            reached = torch.searchsorted(far[0], torch.tensor(_CURVE), right=True) - 1
            tars[model] = 100 * tar[0, reached]
        files.write_arrays(outputs.path(f"scores/{name}.unseen.npz"), arrays)
        mean = torch.stack([tars[client] for client in dataset.members]).mean(0)
        columns = {"far": (100 * _CURVE).tolist(), "tar": mean.tolist()}
        files.write_csv(outputs.path(f"scores/{name}.roc.csv"), columns)
        curves = {model: (100 * _CURVE, tar.numpy()) for model, tar in tars.items()}
        figure = outputs.figure(f"{name}.roc", upload=True)
        palm_plots.roc(figure, flagged(name, dataset.flags), curves)


def _named(
    headings: Sequence[str | None], names: Sequence[str], statistics: Sequence[palms.Statistic]
) -> dict[str, Estimate]:
    """`heading/name`. The first heading is that of the mean, which None leaves out."""
    *clients, mean = palms.with_mean(statistics)
    return {
        f"{heading}/{name}": estimate
        for heading, estimates in zip(headings, [mean, *clients], strict=True)
        for name, estimate in zip(names, estimates, strict=True)
        if heading
    }
