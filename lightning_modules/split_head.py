"""Split a `PartialFC` head over the ranks while it trains. Checkpoints hold it whole."""

from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback, Trainer
from torch import Tensor

from bioveil.errors import BioveilError


class SplitHead(Callback):
    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage != "fit" or trainer.world_size == 1:
            return
        if trainer.gradient_clip_val and trainer.gradient_clip_algorithm != "value":
            raise BioveilError(
                "With partialfc each rank would clip by another norm. Set "
                "--trainer.gradient_clip_algorithm value, or leave --trainer.gradient_clip_val out."
            )
        pl_module._ddp_params_and_buffers_to_ignore = ["head.weight"]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        head, ranks, rank = pl_module.head, trainer.world_size, trainer.global_rank
        if ranks == 1:
            return
        self._classes = classes = len(head.weight)
        if classes < ranks:
            raise BioveilError(f"partialfc cannot split {classes} classes over {ranks} ranks.")
        owned = range(classes * rank // ranks, classes * (rank + 1) // ranks)
        for rows in _rows(trainer, head.weight):
            rows.data = rows.data[owned.start : owned.stop].clone()
        head.owned = owned

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        head = pl_module.head
        if head.owned is None:
            return
        checkpoint["state_dict"]["head.weight"] = self._whole(head.weight, head.owned).cpu()
        split = _rows(trainer, head.weight)
        for saved in checkpoint.get("optimizer_states", []):
            # In new dictionaries, since these are the optimiser's own.
            saved["state"] = {
                number: {
                    name: self._whole(v, head.owned).cpu() if any(v is s for s in split) else v
                    for name, v in state.items()
                }
                for number, state in saved["state"].items()
            }

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        head = pl_module.head
        if head.owned is not None:
            for rows in _rows(trainer, head.weight):
                rows.data = self._whole(rows, head.owned)
            head.owned = head.weight.grad = None

    def _whole(self, rows: Tensor, owned: range) -> Tensor:
        whole = rows.new_zeros(self._classes, rows.shape[1])
        whole[owned.start : owned.stop] = rows.detach()
        dist.all_reduce(whole)
        return whole


def _rows(trainer: Trainer, weight: Tensor) -> list[Tensor]:
    """The weight, and what the optimisers keep for each of its elements."""
    kept = (v for optimizer in trainer.optimizers for v in optimizer.state.get(weight, {}).values())
    return [weight, *(v for v in kept if torch.is_tensor(v) and v.shape == weight.shape)]
