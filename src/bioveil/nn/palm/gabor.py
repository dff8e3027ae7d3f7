"""Palm networks in which Gabor filters of several orientations compete.

Each maps standardised images (B, 3, H, W) to `features` values. As in a ResNet, `layer4` is the top
of the body. None has BatchNorm.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A kernel's side, and the ratio that scales its σ up and its frequency down.
_BRANCHES = (35, 1.0), (17, 0.5), (7, 0.25)


def grey(images: Tensor, side: int) -> Tensor:
    """(B, channels, H, W) -> their mean, (B, 1, side, side)."""
    images = images.mean(1, keepdim=True)
    if images.shape[2:] == (side, side):
        return images
    return F.interpolate(images, side, mode="bilinear", antialias=images.shape[2] > side)


def filtered(images: Tensor, kernels: Tensor, stride: int) -> Tensor:
    """`F.conv2d` of (B, 1, H, W) with kernels (K, 1, side, side), without padding.

    A kernel's columns become input channels. On one channel, a CPU's gradients are far slower.
    """
    rows = images[:, 0].unfold(2, kernels.shape[3], stride).permute(0, 3, 1, 2)
    return F.conv2d(rows, kernels.transpose(1, 3), stride=(stride, 1)).contiguous()


class GaborBank(nn.Module):
    """Gives the kernels −exp(−(γ²a² + b²) / 16σ²)·cos(2πfa), each less its mean.

    (a, b) are the rotated coordinates. There are `orientations` kernels for each (σ, f) of
    `shapes`. σ, f and γ are learned as logarithms, so that one learning rate suits all three.
    """

    start: Tensor
    across: Tensor
    along: Tensor

    def __init__(self, side: int, orientations: int, shapes: Sequence[tuple[float, float]]) -> None:
        super().__init__()
        start = torch.tensor([(sigma, frequency, 2.0) for sigma, frequency in shapes]).T
        self.change = nn.Parameter(torch.zeros(start.shape))
        x = torch.arange(side) - side // 2
        angles = torch.arange(orientations).view(-1, 1, 1) * math.pi / orientations
        across = x[:, None] * angles.cos() + x * angles.sin()
        along = x * angles.cos() - x[:, None] * angles.sin()
        for name, value in ("start", start), ("across", across), ("along", along):
            self.register_buffer(name, value, persistent=False)

    def forward(self) -> Tensor:
        """(shapes × orientations, 1, side, side)."""
        sigma, frequency, gamma = (self.start * self.change.exp())[..., None, None, None]
        envelope = (-((gamma * self.across) ** 2 + self.along**2) / (16 * sigma**2)).exp()
        kernels: Tensor = -envelope * (2 * math.pi * frequency * self.across).cos()
        return (kernels - kernels.mean((2, 3), keepdim=True)).flatten(0, 1)[:, None]


def _bank(side: int, orientations: int, ratio: float) -> GaborBank:
    return GaborBank(side, orientations, [(9.2 * ratio, 0.057 / ratio)])


class _Competition(nn.Module):
    def __init__(self, side: int, ratio: float) -> None:
        super().__init__()
        self.bank, self.gain = _bank(side, 9, ratio), nn.Parameter(torch.ones(1))
        self.summary = nn.Sequential(nn.Conv2d(9, 32, 5), nn.MaxPool2d(2), nn.Conv2d(32, 12, 1))

    def forward(self, images: Tensor) -> Tensor:
        winners = filtered(images, self.gain * self.bank(), 3).softmax(1)
        return self.summary(winners).flatten(1)  # type: ignore[no-any-return]


class _Order(nn.Module):
    """Gives a Gabor layer's responses, and the summary of their competition."""

    def __init__(self, side: int, orientations: int, ratio: float) -> None:
        super().__init__()
        self.bank = _bank(side, orientations, ratio)
        first, second = (nn.Linear(orientations, orientations, bias=False) for _ in range(2))
        self.excitation = nn.Sequential(first, nn.ReLU(), second, nn.Sigmoid())
        self.summary = nn.Sequential(nn.Conv2d(orientations, 16, 5, 2), nn.MaxPool2d(2))

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        kernels = self.bank()
        # Every input channel has the same kernel, so their sum is filtered once.
        maps = filtered(F.pad(maps.sum(1, keepdim=True), [kernels.shape[2] // 2] * 4), kernels, 2)
        winners = 0.8 * maps.softmax(1) + 0.1 * (maps.softmax(2) + maps.softmax(3))
        weights = self.excitation(winners.mean((2, 3)))[..., None, None]
        return maps, self.summary(weights * winners).flatten(1)


class _TwoOrders(nn.Module):
    def __init__(self, side: int, orientations: int, ratio: float) -> None:
        super().__init__()
        self.first, self.second = (_Order(side, orientations, ratio) for _ in range(2))

    def forward(self, images: Tensor) -> Tensor:
        responses, summary = self.first(images)
        return torch.cat([summary, self.second(responses)[1]], 1)


class _ThreeBranches(nn.Module):
    def __init__(self, branches: Sequence[nn.Module], top: nn.Module) -> None:
        super().__init__()
        self.branches, self.layer4 = nn.ModuleList(branches), top

    def forward(self, images: Tensor) -> Tensor:
        images = grey(images, 128)
        joined = torch.cat([branch(images) for branch in self.branches], 1)
        return self.layer4(joined)  # type: ignore[no-any-return]


class CompNet(_ThreeBranches):
    """Liang et al., 2021."""

    features, dropout = 512, 0.25

    def __init__(self) -> None:
        branches = [_Competition(side, ratio) for side, ratio in _BRANCHES]
        super().__init__(branches, nn.Linear(9708, self.features))


class CCNet(_ThreeBranches):
    """Yang et al., 2023."""

    features, dropout = 2048, 0.5

    def __init__(self) -> None:
        counts = zip(_BRANCHES, (9, 36, 9), strict=True)
        branches = [_TwoOrders(side, count, ratio) for (side, ratio), count in counts]
        top = nn.Sequential(nn.Linear(13152, 4096), nn.Linear(4096, self.features))
        super().__init__(branches, top)


class PooledCompNet(nn.Module):
    """bioveil's own small CompNet, at 64×64. Gaussian pooling stands in for its convolutions.

    A hundred palms cannot teach a linear layer to forgive a shift, so the pooling builds that in.
    """

    features, dropout = 512, 0.25
    pooling: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.bank = GaborBank(13, 9, [(1.4, 0.18), (2.3, 0.228), (1.4, 0.3)])
        self.gain = nn.Parameter(torch.ones(3))
        offsets = torch.arange(1.5, 32, 4)[:, None] - torch.arange(32)
        self.register_buffer("pooling", (-(offsets**2) / 8).softmax(1), persistent=False)
        self.layer4 = nn.Linear(27 * 8 * 8, self.features)

    def forward(self, images: Tensor) -> Tensor:
        kernels = self.gain.view(3, 1, 1, 1, 1) * self.bank().unflatten(0, (3, 9))
        padded = F.pad(grey(images, 64), [6] * 4, "reflect")
        winners = filtered(padded, kernels.flatten(0, 1), 2).unflatten(1, (3, 9)).softmax(2)
        pooled = self.pooling @ (winners @ self.pooling.T)
        return self.layer4(3 * (pooled.flatten(1) - 1 / 9))  # type: ignore[no-any-return]
