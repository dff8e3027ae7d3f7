"""AdaptPFL's network (§3.1 to §3.3, §3.5): an edge detector splits a palm in two parts.

B batch, C palms, H and W height and width.
"""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bioveil.errors import BioveilError
from bioveil.nn.palm.predictor import Prediction, standardise, supervised
from bioveil.nn.pretrained import imagenet_weights, load_matching
from bioveil.tensors import check_range

_WIDTHS = {"vgg16": (64, 128, 256, 512, 512), "vgg-narrow": (8, 16, 32, 32, 32)}
_DEPTHS = 2, 2, 3, 3, 3


class HED(nn.Module):
    """Holistically-nested edge detection (Xie and Tu, 2015), AdaptPFL's identity extractor.

    RGB (B, 3, H, W) in 0..1 -> logits (B, 6, H, W): five side outputs, then their fusion.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: str = "vgg16") -> None:
        super().__init__()
        if backbone not in _WIDTHS:
            raise BioveilError(f"Unknown edge backbone {backbone!r}. Choose vgg16 or vgg-narrow.")
        # Numbered as in VGG16, so that its ImageNet weights load by name.
        self.features = nn.Sequential()
        self._tapped: list[int] = []
        channels = 3
        for width, depth in zip(_WIDTHS[backbone], _DEPTHS, strict=True):
            if self._tapped:
                self.features.append(nn.MaxPool2d(2, ceil_mode=True))
            for _ in range(depth):
                convolution = nn.Conv2d(channels, width, 3, padding=1)
                nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
                self.features.extend([convolution, nn.ReLU(inplace=True)])
                channels = width
            self._tapped.append(len(self.features) - 1)
        self.sides = nn.ModuleList(nn.Conv2d(width, 1, 1) for width in _WIDTHS[backbone])
        self.fusion = nn.Conv2d(len(self.sides), 1, 1)
        nn.init.constant_(self.fusion.weight, 0.2)
        for name, imagenet in ("mean", [0.485, 0.456, 0.406]), ("std", [0.229, 0.224, 0.225]):
            self.register_buffer(name, torch.tensor(imagenet).view(3, 1, 1), persistent=False)

    def load_imagenet(self, source: str) -> None:
        weights = imagenet_weights(source)
        features = {name.removeprefix("features."): value for name, value in weights.items()}
        load_matching(self.features, features, source)

    def forward(self, images: Tensor) -> Tensor:
        maps, sides = (images - self.mean) / self.std, list[Tensor]()
        for index, layer in enumerate(self.features):
            maps = layer(maps)
            if index in self._tapped:
                side = self.sides[len(sides)](maps)
                sides.append(F.interpolate(side, images.shape[2:], mode="bilinear"))
        logits = torch.cat(sides, 1)
        return torch.cat([logits, self.fusion(logits)], 1).float()


def balanced_edge_loss(logits: Tensor, edges: Tensor) -> Tensor:
    """Each output's class-balanced cross-entropy, summed, as a mean over images and pixels.

    `edges` is boolean (B, H, W). Edge pixels weigh the image's share of other pixels.
    """
    targets = edges[:, None].float()
    others = 1 - targets.mean((2, 3), keepdim=True)
    weights = torch.where(edges[:, None], others, 1 - others)
    mean = F.binary_cross_entropy_with_logits(logits, targets.expand_as(logits), weights)
    return mean * logits.shape[1]


def mmd(first: Tensor, second: Tensor) -> Tensor:
    """The biased squared maximum mean discrepancy of two batches (B, C), under five Gaussians."""
    pooled, count = torch.cat([first, second]), len(first)
    squares = (pooled[:, None] - pooled).square().sum(2)
    mean = squares.detach().sum() / (len(pooled) * (len(pooled) - 1))
    bandwidth = mean.clamp(min=1e-12)  # 0 where all rows are equal
    kernel = torch.stack([(-squares / (bandwidth * 2.0**j)).exp() for j in range(-2, 3)]).sum(0)
    return (kernel[:count, :count] + kernel[count:, count:] - 2 * kernel[:count, count:]).mean()


def mix_probabilities(first: Tensor, second: Tensor, balance: Tensor) -> Tensor:
    """log(λ·softmax(first) + (1 − λ)·softmax(second)), with a finite gradient at λ = 0 and 1."""
    mixed = torch.lerp(second.double().softmax(1), first.double().softmax(1), balance.double())
    return (mixed + 1e-30).log().float()


def join_features(first: Tensor, second: Tensor, balance: Tensor) -> Tensor:
    """Unit vectors whose dot product is λ·cos(first) + (1 − λ)·cos(second)."""
    parts = balance.sqrt() * F.normalize(first), (1 - balance).sqrt() * F.normalize(second)
    return torch.cat(parts, 1)


class DecoupledNetwork(nn.Module):
    """RGB X (B, 3, H, W) in 0..1 -> the λ ensemble of predictors on Xi = HED(X) and X − Xi.

    It takes HED and the two predictors, now or in `assemble`. An ablation passes None for one
    predictor. λ is the buffer `balance`.
    """

    balance: Tensor

    def __init__(self, *parts: Any) -> None:
        super().__init__()
        self.register_buffer("balance", torch.tensor(0.5))
        if parts:
            self.assemble(*parts)

    def assemble(
        self, edges: nn.Module, identity: nn.Module | None, context: nn.Module | None
    ) -> Self:
        self.edges, self.identity, self.context = edges, identity, context
        self.branch_count = (identity is not None) + (context is not None)
        return self

    def decouple(self, images: Tensor) -> tuple[Tensor, Tensor]:
        check_range(images, 1, "A palm network")
        # Palm lines are faint, and HED learned on photographs of ImageNet's mean and contrast.
        identity = (
            self.edges(0.45 + 0.225 * standardise(images))[:, -1:].sigmoid().expand_as(images)
        )
        return identity, images - identity

    def branches(self, images: Tensor) -> list[Prediction]:
        return [predictor(part) for predictor, part in self._paired(self.decouple(images))]

    def forward(self, images: Tensor) -> Prediction:
        branches = self.branches(images)
        if len(branches) == 1:
            return branches[0]
        (pi, fi), (pc, fc) = branches
        return Prediction(
            mix_probabilities(pi, pc, self.balance), join_features(fi, fc, self.balance)
        )

    def loss(self, images: Tensor, labels: Tensor, beta: float, rho: float) -> Tensor:
        """CE(Pi) + CE(Pc) + β·MMD(Pi, Pc) + L_adapt + max(0, mean(Xi²) − ρ) for each image.

        L_adapt is −log P[y] of the ensemble. Here λ is fixed, and it trains the networks (§3.5).
        """
        parts = self.decouple(images)
        loss, logits = F.relu(parts[0].square().mean((1, 2, 3)) - rho).mean(), []
        for predictor, part in self._paired(parts):
            entropy, prediction = supervised(predictor, part, labels)
            loss = loss + entropy
            logits.append(prediction.logits)
        if len(logits) == 2:
            loss = loss + beta * mmd(logits[0].softmax(1), logits[1].softmax(1))
            loss = loss + F.nll_loss(mix_probabilities(logits[0], logits[1], self.balance), labels)
        return loss

    def _paired(self, parts: tuple[Tensor, Tensor]) -> list[tuple[nn.Module, Tensor]]:
        pairs = zip((self.identity, self.context), parts, strict=True)
        return [(predictor, part) for predictor, part in pairs if predictor is not None]
