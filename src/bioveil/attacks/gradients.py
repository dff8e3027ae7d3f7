"""Gradient inversion (Geiping et al., 2020), with BatchNorm's statistics (Yin et al., 2021).

B batch, H and W height and width.
"""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bioveil.nn.predictor import standardise

# Chosen on the public palms, which are never victims.
_LR, _SMOOTHNESS, _STATISTICS, _COARSE_SIDE, _FINE_STEP = 0.05, 0.2, 0.5, 0.375, 0.2


class Update(NamedTuple):
    """What one step on a batch shows the server."""

    gradient: Tensor
    statistics: list[Tensor]  # each BatchNorm's batch mean and standard deviation


class Step:
    """A client's training step, as a differentiable function of its images.

    Args:
        network: As the server knows it.
        loss: From RGB (B, 3, H, W) in 0..1 to the client's loss. The labels are taken as known.
        sent: The names of the tensors that the client uploads.
    """

    def __init__(
        self, network: nn.Module, loss: Callable[[Tensor], Tensor], sent: Collection[str]
    ) -> None:
        self._network, self._loss = network, loss
        self._parameters = [each for name, each in network.named_parameters() if name in sent]
        self._norms = [
            each for name, each in network.named_modules() if f"{name}.running_mean" in sent
        ]

    def __call__(self, images: Tensor) -> Update:
        statistics = []

        def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            variance, mean = torch.var_mean(inputs[0].transpose(0, 1).flatten(1), 1)
            statistics.append(torch.stack([mean, (variance + 1e-8).sqrt()]))

        hooks = [norm.register_forward_pre_hook(note) for norm in self._norms]
        self._network.train()
        loss = self._loss(images)
        for hook in hooks:
            hook.remove()
        gradients = torch.autograd.grad(
            loss, self._parameters, create_graph=images.requires_grad, allow_unused=True
        )
        flat = torch.cat([each.flatten() for each in gradients if each is not None])
        return Update(
            flat, statistics if images.requires_grad else [s.detach() for s in statistics]
        )


def invert_update(step: Step, update: Update, start: Tensor, iterations: int) -> Tensor:
    """Move `start`, (B, 3, H, W) in 0..1, until its update looks like `update`.

    Palm networks standardise each channel, so brightness, contrast and colour stay `start`'s.
    """
    deviation, mean = torch.std_mean(start, (2, 3), keepdim=True)
    size = start.shape[2:]
    # Most of a step goes to a coarse grid. Pixel by pixel, the search ends in noise.
    grid = [math.ceil(_COARSE_SIDE * side) for side in size]
    coarse = F.adaptive_avg_pool2d(standardise(start.mean(1, keepdim=True)), (grid[0], grid[1]))
    parts = [coarse.requires_grad_(), torch.zeros_like(start[:, :1], requires_grad=True)]

    def grey() -> Tensor:
        return standardise(F.interpolate(coarse, size, mode="bicubic") + _FINE_STEP * parts[1])

    optimizer = torch.optim.Adam(parts, _LR)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    for done in range(iterations):
        shape = grey()
        found = step(mean + deviation * shape)
        loss = 1 - F.cosine_similarity(found.gradient, update.gradient, 0)
        roughness = sum(shape.diff(dim=dim).abs().mean() for dim in (2, 3))
        loss = loss + _SMOOTHNESS * (1 - done / iterations) * roughness
        for own, sent in zip(found.statistics, update.statistics, strict=True):
            loss = loss + _STATISTICS * (own - sent).norm() / sent.norm()
        optimizer.zero_grad()
        loss.backward(inputs=parts)
        optimizer.step()
        schedule.step()
    return (mean + deviation * grey().detach()).clamp(0, 1)
