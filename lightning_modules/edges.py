"""HED's pretraining on drawn boundaries."""

from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from bioveil.errors import BioveilError, require_at_least
from bioveil.files import checkpoint_of, read_checkpoint
from bioveil.lightning_modules import checkpoints
from bioveil.nn.optim import step_schedule
from bioveil.nn.palm.decoupled import HED, balanced_edge_loss
from bioveil.tensors import exact


class EdgeDetector(LightningModule):
    """HED under the class-balanced loss of all six outputs, by Adam.

    Args:
        backbone: vgg16, or vgg-narrow.
        weights: The backbone's ImageNet weights: a timm name, a file, or null for none.
        lr: Adam's learning rate.
        lr_milestones: Epochs after which it falls to a tenth.
    """

    def __init__(
        self,
        backbone: str = "vgg16",
        weights: str | None = "vgg16.tv_in1k",
        lr: float = 1e-4,
        lr_milestones: tuple[int, ...] = (),
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        require_at_least("--model.", 0, lr=lr)
        self.hed = HED(backbone).to(memory_format=torch.channels_last)
        self._restored = False

    def forward(self, images: Tensor) -> Tensor:
        """RGB (B, 3, H, W) in 0..1 -> the probability of an edge, (B, H, W)."""
        probabilities: Tensor = self.hed(images)[:, -1].sigmoid()
        return probabilities

    def training_step(self, batch: dict[str, Tensor], _: int) -> Tensor:
        loss = balanced_edge_loss(self.hed(batch["inputs"]), batch["edges"])
        self.log("train/loss", loss, prog_bar=loss.is_cpu, batch_size=len(batch["edges"]))
        return loss

    def validation_step(self, batch: dict[str, Tensor], _: int) -> Tensor:
        with exact(self.device):
            return self.forward(batch["inputs"])

    def on_fit_start(self) -> None:
        if self.hparams["weights"] and not self._restored:
            self.hed.load_imagenet(self.hparams["weights"])

    def on_train_epoch_start(self) -> None:
        factor = step_schedule(self.current_epoch, 0, self.hparams["lr_milestones"], 0)
        self.trainer.optimizers[0].param_groups[0]["lr"] = factor * self.hparams["lr"]

    def on_train_epoch_end(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            raise BioveilError(f"HED diverged in epoch {self.current_epoch}. Lower --model.lr.")

    def configure_optimizers(self) -> torch.optim.Adam:
        return torch.optim.Adam(self.parameters(), self.hparams["lr"])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.stamp(checkpoint, "edges", self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.check_kind(checkpoint, "edges")
        checkpoints.check_options(checkpoint, self, ["backbone"])
        self._restored = True


def pretrained_hed(source: str | Path, backbone: str) -> HED:
    """The HED of an `EdgeDetector`'s checkpoint, or of its run's best."""
    try:
        file = checkpoint_of(source)
    except BioveilError as error:
        raise BioveilError(
            f"--model.edges {source} is no run or checkpoint. Pretrain HED with `bioveil fit -c "
            "edges/desk --out RUN` or edges/paper, and name that run."
        ) from error
    checkpoint = read_checkpoint(file, "--model.edges")
    checkpoints.check_kind(checkpoint, "edges", file)
    trained = checkpoint["hyper_parameters"]["backbone"]
    if trained != backbone:
        raise BioveilError(f"{file} holds a {trained}. Set --model.edge_backbone {trained}.")
    hed = HED(backbone)
    hed.load_state_dict({k.removeprefix("hed."): v for k, v in checkpoint["state_dict"].items()})
    return hed
