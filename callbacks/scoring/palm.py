"""`Evaluation` for a federation, in which every client's model embeds the set."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from lightning import LightningModule, Trainer
from torch import Tensor

from bioveil import files
from bioveil.callbacks.scoring import palm_plots
from bioveil.callbacks.scoring.evaluation import Embedded, Evaluation, Scorer, callbacks_of
from bioveil.callbacks.scoring.palm_scorers import ClientsScorer, Drift, KnownPalms, UnseenPalms
from bioveil.errors import BioveilError
from bioveil.metrics import Estimate
from bioveil.metrics.bootstrap import over_clients
from bioveil.metrics.palms import PalmSet
from bioveil.metrics.protocols import flagged
from bioveil.results.records import EMBEDDINGS_FORMAT, Outputs, read_metrics


class PalmEvaluation(Evaluation):
    """Scores known and unseen palms, and hands the embeddings to the Trainer's scorers too.

    The module's step returns, for each client's model, by part and then by the place of the client
    whose images they are: `features`, the `predicted` classes, and the number of `branches`. They
    come in the order of the set's `blocks`.
    """

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            folder = Path(trainer.default_root_dir)
            metrics = read_metrics(folder) | {"rounds": list(pl_module.history)}
            files.write_json(folder / "metrics.json", metrics)

    def recorded_settings(self, scorers: Sequence[Scorer]) -> dict[str, Any]:
        baselines = [drift.baseline for drift in callbacks_of(scorers, Drift) if drift.baseline]
        others = [scorer for scorer in scorers if type(scorer) is not Drift]
        return {"PalmEvaluation": {"drift baselines": baselines}} | super().recorded_settings(
            others
        )

    def _gather(self, outputs: Any, batch: Any, place: int) -> None:
        parts = [by_source for result in outputs for by_source in result.values()]
        self._blocks = [block for by_source in parts for block in by_source.values()]

    def _complete(self, model: Any) -> list[Embedded]:
        (dataset,), blocks, self._blocks = self._sets, self._blocks, []
        self._step = len(model.history)
        predicted = torch.full((len(dataset.files),), -1)
        for ((_, role, _), rows), block in zip(dataset.blocks.items(), blocks, strict=True):
            if role == "known":
                predicted[rows.start : rows.stop] = block["predicted"]
        features = torch.cat([block["features"] for block in blocks])
        return [(_embedded(dataset, model, predicted, int(blocks[0]["branches"])), features)]

    def _save(
        self, dataset: Any, embeddings: Tensor, model: Any, checkpoint: Any, outputs: Outputs
    ) -> None:
        """The main rows for a user to read, and all rows as `features` for scoring again."""
        by_client = [dataset.main_rows(client) for client in dataset.clients]
        rows = torch.cat(by_client)
        arrays = {
            "format": EMBEDDINGS_FORMAT,
            "step": self._step,
            "embeddings": F.normalize(embeddings[rows]).numpy(),
            "files": np.array(dataset.files_at(rows), dtype=str),
            "identities": dataset.identities[rows].numpy(),
            "clients": np.repeat(dataset.clients, list(map(len, by_client))),
            "flags": np.array(dataset.flags, dtype=str),
            "features": embeddings.numpy(),
            "predicted": dataset.predicted.numpy(),
            "branches": dataset.branches,
        }
        path = outputs.path(f"embeddings/{dataset.name}.npz")
        files.write_arrays(path, arrays | _evidence(dataset, checkpoint))

    def _find(self, run: Path, dataset: Any, model: Any, checkpoint: Any) -> Embedded | None:
        path = run / f"embeddings/{dataset.name}.npz"
        if not (checkpoint and path.is_file()):
            return None
        saved = files.read_arrays(path, EMBEDDINGS_FORMAT)
        if any(saved.get(name) != value for name, value in _evidence(dataset, checkpoint).items()):
            return None
        self._step, predicted = len(model.history), torch.from_numpy(saved["predicted"])
        dataset = _embedded(dataset, model, predicted, int(saved["branches"]))
        return dataset, torch.from_numpy(saved["features"])

    def _score(
        self, scorers: list[Scorer], dataset: Any, embeddings: Tensor, outputs: Outputs | None
    ) -> dict[str, Estimate]:
        estimates: dict[str, Estimate] = {}
        for scorer in KnownPalms(), UnseenPalms(), *scorers:
            if isinstance(scorer, ClientsScorer):
                estimates |= super()._score([scorer], dataset, embeddings, outputs)
            else:
                rates = self._score_each_model(scorer, dataset, embeddings, outputs)
                taken = sorted(rates.keys() & estimates.keys())
                if taken:  # it would replace a rate that chooses the round or fills a table
                    raise BioveilError(
                        f"{type(scorer).__name__} gives {taken[0]}, which a palm run has already. "
                        "Give its rate another name."
                    )
                estimates |= rates
        return estimates

    def _score_each_model(
        self, scorer: Scorer, dataset: PalmSet, features: Tensor, outputs: Outputs | None
    ) -> dict[str, Estimate]:
        """Run a scorer that knows nothing of clients. Model N's files go under `models/N/`."""
        estimates: dict[str, Estimate] = {}
        of_members: dict[str, list[Estimate]] = {}
        for number, (model, heading) in enumerate(dataset.headings().items(), 1):
            plain, rows = dataset.of_model(model)
            apart = outputs and Outputs(outputs.folder / f"models/{number}")
            rates = super()._score([scorer], plain, F.normalize(features[rows]), apart)
            for name, rate in rates.items():
                estimates[f"{heading}/{name.removeprefix(f'{dataset.name}/')}"] = rate
                if model in dataset.members:
                    of_members.setdefault(name, []).append(rate)
            if outputs and apart:
                outputs.written += [f"models/{number}/{file}" for file in apart.written]
                outputs.uploads |= {f"{key}/{model}": path for key, path in apart.uploads.items()}
                for name, value in apart.measures.items():
                    outputs.measures[f"{heading}/{name.removeprefix(f'{dataset.name}/')}"] = value
        means = {
            name: over_clients(rates)
            for name, rates in of_members.items()
            if len(rates) == len(dataset.members)
        }
        return means | estimates

    def _describe(self, model: Any, dataset: Any, outputs: Outputs) -> dict[str, Any]:
        if dataset.name != "val":
            _write_rounds(model, dataset, outputs)
        defences = {"defences": model.defences} if model.defences else {}
        return {"protocol": dataset.protocol.name, **defences}

    def _log(self, module: LightningModule, rates: dict[str, float]) -> None:
        # float64, and the largest of equal values: neither may round the rate that chooses a round.
        values = torch.tensor(list(rates.values()), dtype=torch.float64)
        on_device = dict(zip(rates, values.to(module.device), strict=True))  # as NCCL needs them
        module.log_dict(on_device, batch_size=1, sync_dist=True, reduce_fx="max")


def _embedded(dataset: PalmSet, model: Any, predicted: Tensor, branches: int) -> PalmSet:
    """With what its scorers must know of the models."""
    return replace(
        dataset,
        flags=(*dataset.flags, *model.caveats),
        caveats=tuple(model.caveats),
        method=model.method,
        compare=model.compare,
        predicted=predicted,
        branches=branches,
    )


def _evidence(dataset: PalmSet, checkpoint: Path | None) -> dict[str, Any]:
    """What must be unchanged for saved features to hold. A state dict lacks the clients' models."""
    evidence = {"fingerprint": dataset.fingerprint, "content": dataset.content}
    if checkpoint:
        with Path(checkpoint).open("rb") as file:
            evidence["weights"] = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    # The blocks tell a prediction from a test.
    return evidence | {"layout": ascii([dataset.image_size, dataset.blocks])}


def _write_rounds(model: Any, dataset: PalmSet, outputs: Outputs) -> None:
    """The table and the plot of the whole run's rounds, and the costs."""
    name, metrics, rounds = dataset.name, read_metrics(outputs.folder), []
    if model.history:
        rounds = metrics.get("rounds") or model.history  # the checkpoint's end with its own
        keys = dict.fromkeys(key for record in rounds for key in record)
        columns = {key: [record.get(key, "") for record in rounds] for key in keys}
        files.write_csv(outputs.path("scores/rounds.csv"), columns)
        figure, title = outputs.figure(f"{name}.rounds", upload=True), flagged(name, dataset.flags)
        palm_plots.rounds(figure, title, dataset.members, rounds, metrics["history"])
    outputs.measures |= {f"{name}/{cost}": value for cost, value in model.costs(rounds).items()}
