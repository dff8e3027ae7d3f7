"""The Trainer's side of an evaluation: what comes from its ranks, and what goes to its logs."""

from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from bioveil import files
from bioveil.metrics import Estimate
from bioveil.results.records import Outputs, read_metrics, write_set


class GatheredEmbeddings(Metric):
    """Embeddings in sample order, once each: a distributed sampler pads its shards with repeats."""

    full_state_update = False
    embeddings: list[Tensor]
    indices: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("embeddings", [], dist_reduce_fx="cat")
        self.add_state("indices", [], dist_reduce_fx="cat")

    def update(self, embeddings: Tensor, indices: Tensor) -> None:
        self.embeddings.append(embeddings)
        self.indices.append(indices)

    def compute(self) -> Tensor:
        indices, order = dim_zero_cat(self.indices).sort(stable=True)
        first = torch.ones_like(indices, dtype=torch.bool)
        first[1:] = indices[1:] != indices[:-1]
        return dim_zero_cat(self.embeddings)[order[first]]


def restore(model: LightningModule, data: Any, checkpoint: Path | None) -> int:
    """Load the checkpoint into the model and the data, as a Trainer would. Returns its step."""
    if checkpoint is None:
        return 0
    saved = files.read_checkpoint(checkpoint, "--ckpt_path")
    model.on_load_checkpoint(saved)
    model.load_state_dict(saved["state_dict"])
    model.eval()
    state = saved.get(type(data).__qualname__)
    if state:
        data.load_state_dict(state)
    return int(saved["global_step"])


def record_epoch(trainer: Trainer, step: int, estimates: dict[str, Estimate]) -> None:
    """A validation during training."""
    folder = Path(trainer.default_root_dir)
    metrics = read_metrics(folder)
    # A resumed run repeats the steps after its checkpoint.
    earlier = [entry for entry in metrics["history"] if entry["step"] < step]
    rates = {name: estimate.value for name, estimate in estimates.items()}
    metrics["history"] = [*earlier, {"epoch": trainer.current_epoch, "step": step, **rates}]
    files.write_json(folder / "metrics.json", metrics)


def origin(checkpoint: str | Path | None, step: int) -> dict[str, Any]:
    """How a set's entry names the weights that were scored."""
    file = Path(checkpoint).name if checkpoint else None
    return {"checkpoint": {"file": file, "step": step}}


def record_set(
    trainer: Trainer,
    name: str,
    facts: dict[str, Any],
    estimates: dict[str, Estimate],
    outputs: Outputs,
) -> None:
    """A set's evaluation. `facts` has its flags, images, fingerprint, settings and `origin`."""
    write_set(name, facts, estimates, outputs)
    logger = trainer.logger
    if isinstance(logger, WandbLogger):
        if facts["flags"]:
            logger.experiment.summary[f"{name}/flags"] = ", ".join(facts["flags"])
        for key, path in outputs.uploads.items():
            logger.log_image(key, [str(path)], step=facts["checkpoint"]["step"])
