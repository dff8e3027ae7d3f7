"""Networks from an upload back to an image: a U-Net, and a stem that integrates slopes.

B batch, C uploaded channels, S the side of an image.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WIDTH = 16  # of the stem


def conv_layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1, inplace=True))


class UNetBody(nn.Module):
    """A U-Net (Ronneberger et al., 2015) whose skip connections are added.

    (B, channels, H, W) -> (B, widths[0], H, W). Each further width is at half the size.
    """

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.stem = conv_layer(channels, widths[0], size=1)
        self.down = nn.ModuleList(conv_layer(*pair, stride=2) for pair in pairwise(widths))
        self.narrow = nn.ModuleList(nn.Conv2d(wide, narrow, 1) for narrow, wide in pairwise(widths))
        self.up = nn.ModuleList(conv_layer(width, width) for width in widths[:-1])

    def forward(self, inputs: Tensor) -> Tensor:
        skips = [self.stem(inputs).contiguous(memory_format=torch.channels_last)]
        for layer in self.down:
            skips.append(layer(skips[-1]))
        x: Tensor = skips.pop()
        for narrow, layer in zip(self.narrow[::-1], self.up[::-1], strict=True):
            skip = skips.pop()
            x = skip + layer(skip + F.interpolate(narrow(x), skip.shape[2:], mode="bilinear"))
        return x


class Stem(nn.Module):
    """(B, C, S, S) -> RGB (B, 3, S, S) in about 0..255.

    A DCT upload has no DC term, so it shows how the image changes and not how bright it is. A few
    convolutions therefore estimate the image's slopes, and a fixed layer integrates them.
    """

    gain: Tensor
    basis: Tensor
    inverse: Tensor

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.register_buffer("gain", torch.zeros(channels))
        self.mix = nn.Conv2d(channels, _WIDTH, 1, bias=False)
        # Channels that are sorted for each image hold other frequencies in each. How a mixture
        # varies across and down tells which, and sets the weights of a second mixing.
        self.choose = nn.Sequential(
            nn.Linear(2 * _WIDTH, 64), nn.ReLU(), nn.Linear(64, _WIDTH * _WIDTH)
        )
        self.hidden = nn.Sequential(nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1), nn.ReLU())
        self.out = nn.Conv2d(2 * _WIDTH, 9, 3, padding=1)
        self.mean = nn.Parameter(torch.zeros(3, side, side))
        for parameter in *self.choose[2].parameters(), *self.out.parameters():
            nn.init.zeros_(parameter)
        # The DCT-II diagonalises the Laplacian of an image with free edges.
        angles = torch.arange(side) * math.pi / side
        basis = F.normalize((angles[:, None] * (torch.arange(side) + 0.5)).cos())
        eigenvalues = 4 - 2 * angles.cos() - 2 * angles.cos()[:, None]
        self.register_buffer("basis", basis, persistent=False)
        self.register_buffer("inverse", eigenvalues.reciprocal().nan_to_num(posinf=0), False)

    @torch.no_grad()
    def fit(self, uploads: Tensor) -> None:
        """Set each channel's gain, since channels differ a thousandfold in size."""
        power = torch.stack([upload.square().mean((1, 2)) for upload in uploads]).mean(0)
        self.gain.copy_((power + 1e-2).rsqrt())

    def forward(self, uploads: Tensor) -> Tensor:
        # Half precision holds neither the largest uploads nor a sum over the whole image.
        with torch.autocast(uploads.device.type, enabled=False):
            # Expanded, since the gradient of a product that broadcasts would copy the uploads.
            # `len` would fix the batch size of an export.
            mix = (self.mix.weight.flatten(1) * self.gain).expand(uploads.shape[0], -1, -1)
            mixed = mix.bmm(uploads.float().flatten(2))
            coarse = mixed.detach().unflatten(2, uploads.shape[2:])
            across, down = coarse[:, :, ::4].diff(dim=3), coarse[..., ::4].diff(dim=2)
            across, down = ((x.abs().mean((2, 3)) + 1e-4).log() for x in (across, down))
            weights = self.choose(torch.cat([4 * (across - down), across], 1))
            identity = torch.eye(_WIDTH, device=mixed.device)
            weights = weights.unflatten(1, (_WIDTH, _WIDTH)) + identity
            maps = (mixed.mT @ weights).unflatten(1, uploads.shape[2:]).permute(0, 3, 1, 2)
            parts = self.out(torch.cat([maps, self.hidden(maps)], 1)).contiguous()
            direct, slopes = parts[:, :3], parts[:, 3:] / 8
            images: Tensor = self.mean + direct + self._integral(*slopes.chunk(2, 1))
            return 127.5 + 64 * images

    def _integral(self, across: Tensor, down: Tensor) -> Tensor:
        """The image of mean 0 whose differences between neighbours come nearest to these."""
        across, down = across[..., :-1], down[..., :-1, :]
        sources = F.pad(across, (1, 0)) - F.pad(across, (0, 1))
        sources = sources + F.pad(down, (0, 0, 1, 0)) - F.pad(down, (0, 0, 0, 1))
        return self.basis.T @ ((self.basis @ sources @ self.basis.T) * self.inverse) @ self.basis
