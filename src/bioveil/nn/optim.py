"""The paper's two optimisers behind one `Optimizer`, and their schedule."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class SGDWithAdam(torch.optim.Optimizer):
    """SGD for the network, and Adam for the noise and for a protection's `others` groups.

    With two optimisers Lightning needs manual optimisation, which counts every step twice, drops
    gradient clipping and accumulation, and updates fp16's loss scale between the two.
    """

    def __init__(
        self,
        network: Iterable[nn.Parameter],
        noise: Sequence[nn.Parameter],
        lr: float,
        momentum: float,
        weight_decay: float,
        noise_lr: float,
        others: Sequence[dict[str, Any]] = (),
        others_lr: float = 0.0,
    ) -> None:
        self._parts: list[torch.optim.Optimizer] = [
            torch.optim.SGD(network, lr, momentum, weight_decay=weight_decay)
        ]
        self._parts += [torch.optim.Adam(noise, noise_lr)] if noise else []
        self._parts += [torch.optim.Adam([group], others_lr) for group in others]
        super().__init__([part.param_groups[0] for part in self._parts], defaults={})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Release 0.1.0 had no group for a subclass's parameters, which starts afresh.
        saved, groups = state_dict["param_groups"], self.state_dict()["param_groups"]
        super().load_state_dict(state_dict | {"param_groups": saved + groups[len(saved) :]})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for part, group in zip(self._parts, self.param_groups, strict=True):
            # Bound anew each step, because loading a checkpoint replaces both.
            part.param_groups, part.state = [group], self.state
            part.step()
        return loss


def step_schedule(
    epoch: int, share_done: float, milestones: Sequence[int], warmup_epochs: float
) -> float:
    """The learning rate's factor: a linear warm-up, then a tenth from each milestone epoch on.

    `share_done` is the share of the epoch that this step completes.
    """
    warmup = min(1.0, (epoch + share_done) / warmup_epochs) if warmup_epochs else 1.0
    return warmup * 0.1 ** sum(epoch >= milestone for milestone in milestones)


def with_gradients(loss: Tensor, module: nn.Module) -> Tensor:
    """DDP waits for the gradient of every parameter, also of those that a stage leaves out."""
    trained = (parameter for parameter in module.parameters() if parameter.requires_grad)
    return loss + 0 * sum(parameter.ravel()[:1].sum() for parameter in trained)
