"""Gather each evaluation set's embeddings, hand them to the scorers, and record the results."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from bioveil.callbacks.scoring.recording import (
    GatheredEmbeddings,
    origin,
    record_epoch,
    record_set,
    restore,
)
from bioveil.errors import BioveilError
from bioveil.metrics import Estimate, EvaluationSet
from bioveil.results.embeddings import find_embeddings, fingerprint, write_embeddings
from bioveil.results.records import Outputs, read_metrics

Kind = TypeVar("Kind", bound=Callback)


class Scorer(Callback, ABC):
    """A callback that turns one set's embeddings into rates. It runs on rank 0.

    In a federation it scores each client's model in turn, and the set's rate is their mean.
    """

    during_fit = False  # whether it also scores each validation epoch
    benchmarks_only = False  # whether it leaves out the validation people

    @abstractmethod
    def score(
        self, dataset: EvaluationSet, embeddings: Tensor, outputs: Outputs | None
    ) -> dict[str, Estimate]:
        """Score unit-length `embeddings` (images, D). `outputs` is None during training."""

    def settings(self) -> dict[str, Any]:
        """The options that its rates depend on, as JSON values, to be recorded beside them."""
        return {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not callbacks_of(trainer, Evaluation):
            raise BioveilError(f"{type(self).__name__} needs Evaluation() among the callbacks.")


class Evaluation(Callback):
    """Writes metrics.json and embeddings/ to the Trainer's `default_root_dir`."""

    def __init__(self) -> None:
        self._sets: list[EvaluationSet] = []
        self._gathered: list[GatheredEmbeddings] = []
        self._norms: list[GatheredEmbeddings] = []
        self._step = 0
        self.settings: dict[str, Any] = {}  # recorded beside the scorers' own

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._step = checkpoint["global_step"]

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module, "validate")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module, "test")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module, "predict")

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._gather(outputs, batch, dataloader_idx)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for dataset, embeddings in self._complete_sets(trainer):
            # Rank 0 alone scores, but every rank's checkpoint callback needs the result.
            rates = self._conclude(trainer, dataset, embeddings) if trainer.is_global_zero else {}
            self._log(pl_module, trainer.strategy.broadcast(rates))

    on_test_epoch_end = on_validation_epoch_end

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for dataset, embeddings in self._complete_sets(trainer):
            if trainer.is_global_zero:
                self._save(trainer, dataset, embeddings, Outputs(Path(trainer.default_root_dir)))

    def score_saved(
        self,
        trainer: Trainer,
        model: Any,
        data: Any,
        stage: str,
        checkpoint: Path | None,
        other_runs: Sequence[Path] = (),
    ) -> list[str]:
        """Score the stage's sets whose embeddings are saved already, and return their names.

        They must be of the checkpoint's weights and of the very same images, and lie in the
        Trainer's folder or in one of `other_runs`.
        """
        folder, step = Path(trainer.default_root_dir), restore(model, data, checkpoint)
        weights, scored = fingerprint(model.state_dict()), []
        for dataset in data.evaluation_sets(stage):
            for run in folder, *other_runs:
                saved = find_embeddings(run, dataset, step, weights)
                # A model that came trained may be read otherwise now, with the same weights.
                if saved is None or (hasattr(model, "gave") and not model.gave(*saved)):
                    continue
                if trainer.is_global_zero:
                    outputs = Outputs(folder)
                    if run == folder:
                        outputs.path(f"embeddings/{dataset.name}.npz")
                    else:
                        write_embeddings(outputs, *saved, step, weights)
                    self.rescore(trainer, model, *saved, origin(checkpoint, step), outputs)
                scored.append(dataset.name)
                break
        return scored

    def rescore(
        self,
        trainer: Trainer,
        model: LightningModule,
        dataset: EvaluationSet,
        embeddings: Tensor,
        facts: dict[str, Any],
        outputs: Outputs,
        restored: bool = True,
    ) -> None:
        """Score and log without a Trainer's loop. A `restored` model has the embedding weights."""
        for scorer in scorers_of(trainer, dataset.name):
            scorer.setup(trainer, model, "validate" if dataset.name == "val" else "test")
            if restored and dataset.name != "val":
                scorer.on_test_start(trainer, model)
        rates = self._record(trainer, model, dataset, embeddings, facts, outputs)
        for logger in trainer.loggers:
            logger.log_metrics(rates, facts["checkpoint"]["step"])
            logger.save()

    def recorded_settings(self, scorers: Sequence[Scorer]) -> dict[str, Any]:
        """All besides the embeddings that the rates depend on."""
        return {type(scorer).__name__: scorer.settings() for scorer in scorers} | self.settings

    def _start(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._sets = trainer.datamodule.evaluation_sets(stage)  # type: ignore[attr-defined]
        fitting = trainer.state.fn == "fit"
        scored = {} if fitting else read_metrics(Path(trainer.default_root_dir))["sets"]
        for dataset in self._sets:
            entry = scored.get(dataset.name)
            if entry and entry["fingerprint"] != dataset.fingerprint:
                raise BioveilError(
                    f"{trainer.default_root_dir} has figures of other images under the name "
                    f"{dataset.name}. Name this set otherwise, or choose another --out."
                )
        self._gathered = [GatheredEmbeddings().to(module.device) for _ in self._sets]
        self._norms = [GatheredEmbeddings().to(module.device) for _ in self._sets]
        if fitting or trainer.ckpt_path is None:
            self._step = trainer.global_step

    def _gather(self, outputs: Any, batch: Any, place: int) -> None:
        self._gathered[place].update(outputs, batch["index"])
        if self._sets[place].templates is not None and "norm" in batch:
            self._norms[place].update(batch["norm"], batch["index"])

    def _complete_sets(self, trainer: Trainer) -> list[tuple[EvaluationSet, Tensor]]:
        complete = []
        for dataset, gathered, norms in zip(self._sets, self._gathered, self._norms, strict=True):
            embeddings = gathered.compute()
            gathered.reset()
            if not embeddings.isfinite().all():
                raise BioveilError(
                    f"Some embeddings of {dataset.name} are not finite: training has diverged. "
                    "Lower --model.lr or set --model.warmup_epochs."
                )
            if len(embeddings) == len(dataset.files):
                lengths = norms.compute().cpu() if norms.update_called else None
                complete.append((dataset.with_norms(lengths), embeddings))
            elif not trainer.sanity_checking:
                rank_zero_warn(f"{dataset.name} is not scored: a batch limit left images out.")
        return [] if trainer.sanity_checking else complete

    def _conclude(
        self, trainer: Trainer, dataset: EvaluationSet, embeddings: Tensor
    ) -> dict[str, float]:
        if trainer.state.fn == "fit":
            scorers = [scorer for scorer in scorers_of(trainer, dataset.name) if scorer.during_fit]
            estimates = self._score(scorers, dataset, embeddings, None)
            record_epoch(trainer, self._step, estimates)
            return {name: estimate.value for name, estimate in estimates.items()}
        outputs = Outputs(Path(trainer.default_root_dir))
        self._save(trainer, dataset, embeddings, outputs)
        facts = origin(trainer.ckpt_path, self._step)
        return self._record(trainer, trainer.lightning_module, dataset, embeddings, facts, outputs)

    def _save(
        self, trainer: Trainer, dataset: EvaluationSet, embeddings: Tensor, outputs: Outputs
    ) -> None:
        weights = fingerprint(trainer.lightning_module.state_dict())
        write_embeddings(outputs, dataset, embeddings, self._step, weights)

    def _score(
        self,
        scorers: Sequence[Scorer],
        dataset: EvaluationSet,
        embeddings: Tensor,
        outputs: Outputs | None,
    ) -> dict[str, Estimate]:
        estimates: dict[str, Estimate] = {}
        for scorer in scorers:
            rates = scorer.score(dataset, embeddings, outputs)
            if not isinstance(rates, dict) or not all(
                isinstance(rate, Estimate) for rate in rates.values()
            ):
                raise BioveilError(f"{type(scorer).__name__} must give each rate as an Estimate.")
            estimates |= rates
        return estimates

    def _record(
        self,
        trainer: Trainer,
        model: Any,
        dataset: EvaluationSet,
        embeddings: Tensor,
        facts: dict[str, Any],
        outputs: Outputs,
    ) -> dict[str, float]:
        """Score the set and write its entry. `facts` name the checkpoint."""
        estimates = self._score(scorers_of(trainer, dataset.name), dataset, embeddings, outputs)
        entry = {"flags": dataset.flags, "notes": dataset.notes, **dataset.facts()}
        entry["settings"] = settings_of(trainer, dataset.name)
        record_set(trainer, dataset.name, entry | facts, estimates, outputs)
        return {name: estimate.value for name, estimate in estimates.items()} | outputs.measures

    def _log(self, module: LightningModule, rates: dict[str, float]) -> None:
        module.log_dict(rates, sync_dist=True)


def callbacks_of(source: Trainer | Sequence[Callback], kind: type[Kind]) -> list[Kind]:
    """Those of that kind, among a Trainer's callbacks or among those listed."""
    callbacks: Any = getattr(source, "callbacks", source)
    return [callback for callback in callbacks if isinstance(callback, kind)]


def scorers_of(source: Trainer | Sequence[Callback], name: str) -> list[Scorer]:
    """Those that score the set of that name."""
    scorers = callbacks_of(source, Scorer)  # type: ignore[type-abstract]
    return [scorer for scorer in scorers if name != "val" or not scorer.benchmarks_only]


def settings_of(source: Trainer | Sequence[Callback], name: str) -> dict[str, Any]:
    """As metrics.json has them for that set, with lists for tuples."""
    settings: dict[str, Any] = {}
    for evaluation in callbacks_of(source, Evaluation):
        settings |= evaluation.recorded_settings(scorers_of(source, name))
    return dict(json.loads(json.dumps(settings)))


def score_set(
    trainer: Trainer,
    dataset: EvaluationSet,
    embeddings: Tensor,
    facts: dict[str, Any],
    outputs: Outputs,
) -> dict[str, float]:
    evaluation = callbacks_of(trainer, Evaluation)[0]
    return evaluation._record(trainer, None, dataset, embeddings, facts, outputs)
