"""Gradient inversion (Geiping et al., 2020), with BatchNorm's statistics (Yin et al., 2021).

B batch, H and W height and width.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bioveil.nn.palm.predictor import standardise

_STATISTICS = 0.5  # the weight of BatchNorm's


class Search(NamedTuple):
    """Adam's rate, the weight of smoothness, the coarse grid's side and the fine grid's step."""

    lr: float = 0.05
    smoothness: float = 0.2
    coarse_side: float = 0.375
    fine_step: float = 0.2


# A ResNet shows a palm's shading, and a Gabor network its fine lines.
SEARCHES = (
    Search(),
    Search(0.1, 0.02, 0.375, 0.5),
    Search(0.1, 0.002, 0.25, 1.0),
    Search(0.2, 0.05, 0.75, 0.2),
)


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

    Attributes:
        clients: How many clients' batches, one after the other, its images are.
    """

    clients = 1

    def __init__(
        self, network: nn.Module, loss: Callable[[Tensor], Tensor], sent: Collection[str]
    ) -> None:
        self._network, self._loss = network, loss
        self._parameters = [weight for name, weight in network.named_parameters() if name in sent]
        self._norms = [
            layer for name, layer in network.named_modules() if f"{name}.running_mean" in sent
        ]

    def __call__(self, images: Tensor) -> Update:
        statistics = []

        def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            variance, mean = torch.var_mean(inputs[0].transpose(0, 1).flatten(1), 1)
            statistics.append(torch.stack([mean, (variance + 1e-8).sqrt()]))

        hooks = [norm.register_forward_pre_hook(note) for norm in self._norms]
        self._network.train()
        for layer in self._network.modules():
            if isinstance(layer, nn.Dropout):  # the server knows the seed, and so the masks
                layer.eval()
        loss = self._loss(images)
        for hook in hooks:
            hook.remove()
        gradients = torch.autograd.grad(
            loss, self._parameters, create_graph=images.requires_grad, allow_unused=True
        )
        flat = torch.cat([part.flatten() for part in gradients if part is not None])
        if images.requires_grad:
            return Update(flat, statistics)
        return Update(flat, [moments.detach() for moments in statistics])


class MeanOfSteps(Step):
    """Each of `steps` takes an equal part of the images, and its gradient is clipped to `bound`."""

    def __init__(self, steps: Sequence[Step], bound: float | None = None, clients: int = 1) -> None:
        self._steps, self._bound, self.clients = steps, bound, clients

    def __call__(self, images: Tensor) -> Update:
        parts = zip(self._steps, images.tensor_split(len(self._steps)), strict=True)
        gradients, statistics = zip(*(step(part) for step, part in parts), strict=True)
        if self._bound:
            factors = [(self._bound / (g.norm() + 1e-12)).clamp(max=1) for g in gradients]
            gradients = tuple(map(torch.mul, gradients, factors))
        means = [torch.stack(layer).mean(0) for layer in zip(*statistics, strict=True)]
        return Update(sum(gradients[1:], gradients[0]) / len(gradients), means)


def invert_update(
    step: Step, update: Update, start: Tensor, iterations: int, search: Search = SEARCHES[0]
) -> Tensor:
    """Move `start`, (B, 3, H, W) in 0..1, until its update looks like `update`.

    Palm networks standardise each channel, so brightness, contrast and colour stay `start`'s.
    """
    deviation, mean = torch.std_mean(start, (2, 3), keepdim=True)
    size = start.shape[2:]
    # Most of a step goes to a coarse grid. Pixel by pixel, the search ends in noise.
    grid = [math.ceil(search.coarse_side * side) for side in size]
    coarse = F.adaptive_avg_pool2d(standardise(start.mean(1, keepdim=True)), (grid[0], grid[1]))
    parts = [coarse.requires_grad_(), torch.zeros_like(start[:, :1], requires_grad=True)]

    def grey() -> Tensor:
        return standardise(
            F.interpolate(coarse, size, mode="bicubic") + search.fine_step * parts[1]
        )

    optimizer = torch.optim.Adam(parts, search.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    for done in range(iterations):
        shape = grey()
        guessed = step(mean + deviation * shape)
        loss = 1 - F.cosine_similarity(guessed.gradient, update.gradient, 0)
        roughness = sum(shape.diff(dim=dim).abs().mean() for dim in (2, 3))
        loss = loss + search.smoothness * (1 - done / iterations) * roughness
        for computed, sent in zip(guessed.statistics, update.statistics, strict=True):
            loss = loss + _STATISTICS * (computed - sent).norm() / sent.norm()
        optimizer.zero_grad()
        loss.backward(inputs=parts)
        optimizer.step()
        schedule.step()
    return (mean + deviation * grey().detach()).clamp(0, 1)
