"""insightface's IResNet, for any number of input channels and any image size."""

from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bioveil.errors import BioveilError


class Architecture(NamedTuple):
    depths: tuple[int, ...]
    widths: tuple[int, ...] = (64, 128, 256, 512)
    pointwise_stem: bool = False


NARROW = "iresnet-narrow"
ARCHITECTURES = {
    "iresnet18": Architecture((2, 2, 2, 2)),
    "iresnet34": Architecture((3, 4, 6, 3)),
    "iresnet50": Architecture((3, 4, 14, 3)),
    "iresnet100": Architecture((3, 13, 30, 3)),
    NARROW: Architecture((1, 1, 1, 1), (16, 32, 64, 128), pointwise_stem=True),
}


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            nn.BatchNorm2d(inputs),
            nn.Conv2d(inputs, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.PReLU(width),
            nn.Conv2d(width, width, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            self.shortcut = nn.Sequential(
                nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)
            )

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.residual(x) + self.shortcut(x)
        return out


class IResNet(nn.Module):
    """(B, channels, image_size, image_size) -> float32 (B, embedding_size), not normalised."""

    def __init__(
        self,
        channels: int,
        image_size: int,
        embedding_size: int = 512,
        architecture: str = "iresnet34",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if architecture not in ARCHITECTURES:
            raise BioveilError(
                f"Unknown backbone {architecture!r}. Choose from {', '.join(ARCHITECTURES)}."
            )
        if embedding_size < 1 or not 0 <= dropout < 1:
            raise BioveilError("embedding_size must be positive, and dropout from 0 to below 1.")
        depths, widths, pointwise_stem = ARCHITECTURES[architecture]
        width, side = widths[0], image_size
        if pointwise_stem:
            # A 3×3 stem on 126 channels would cost more than the rest of the network. And a short
            # run cannot learn around DLBP maps a hundred times larger than the frequencies beside
            # them, so channels are standardised; eps = 1 spares those that hold only noise.
            standardise = nn.BatchNorm2d(channels, eps=1.0, affine=False)
            self.stem = nn.Sequential(standardise, nn.Conv2d(channels, width, 1, bias=False))
        else:
            self.stem = nn.Sequential(nn.Conv2d(channels, width, 3, padding=1, bias=False))
        self.body = nn.Sequential(nn.BatchNorm2d(width), nn.PReLU(width))
        for depth, stage_width in zip(depths, widths, strict=True):
            self.body.append(Block(width, stage_width, stride=2))
            width, side = stage_width, (side + 1) // 2
            self.body.extend(Block(width, width, stride=1) for _ in range(depth - 1))
        self.body.extend([nn.BatchNorm2d(width), nn.Flatten(), nn.Dropout(dropout)])
        self.linear = nn.Linear(width * side**2, embedding_size)
        self.norm = nn.BatchNorm1d(embedding_size)
        self.norm.weight.requires_grad_(False)  # as in insightface: only the direction counts
        if not pointwise_stem:
            for module in self.modules():
                if isinstance(module, nn.Conv2d):
                    nn.init.normal_(module.weight, std=0.1)

    def forward(self, x: Tensor) -> Tensor:
        float32 = partial(torch.autocast, x.device.type, enabled=False)
        # `hfcf-dlbp-multi` passes float16's 65,504 on real faces. bfloat16 has the range.
        half = torch.get_autocast_dtype(x.device.type) == torch.float16
        with float32() if half else nullcontext():
            x = self.stem(x)
        features = self.body(x.contiguous(memory_format=torch.channels_last))
        with float32():
            embeddings: Tensor = self.norm(self.linear(features.float()))
        return embeddings
