"""Scoring from saved embeddings, until the evaluation callbacks do it themselves."""

from types import SimpleNamespace
from typing import Any


def as_cli(built: Any) -> Any:
    from bioveil.runs.folder import RunFolder

    spec = built.spec
    return SimpleNamespace(
        command=spec.command,
        model=built.model,
        datamodule=built.datamodule,
        trainer=built.trainer,
        task=spec.task,
        config_init=built.scorers,
        saved_config=spec.config,
        folder=RunFolder(spec.folder),
    )


def evaluate(built: Any, stage: str, checkpoint: Any, reuse: bool) -> None:
    from bioveil.experiments.tasks import KINDS

    KINDS[built.spec.kind].evaluate(as_cli(built), stage, checkpoint, reuse)
