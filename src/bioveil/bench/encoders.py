"""The encoders and the noise."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bioveil import _jit
from bioveil.bench.timers import Lines, added_megabytes, held_to, medians
from bioveil.nn import LaplaceNoise
from bioveil.transforms import ROWS, Encoder

_ENCODED = [row for row in ROWS if row != "arcface"]
_TIME_LIMITS = {"dctdp-ff": 1.5, "hfcf-dlbp-concat": 3.0}
_MEMORY_LIMITS = {"hfcf-dlbp-concat": 1.5}


def literal_dct(images: Tensor) -> Tensor:
    """The baseline: upsample eight times, convert to YCbCr, and transform each 8×8 block."""
    batch, _, height, width = images.shape
    large = F.interpolate(images.float(), scale_factor=8, mode="bilinear", align_corners=True)
    to_ycbcr = torch.tensor(
        [
            [0.299, 0.587, 0.114],
            [-0.168735892, -0.331264108, 0.5],
            [0.5, -0.418687589, -0.081312411],
        ],
        device=images.device,
    )
    planes = to_ycbcr @ large.flatten(2)
    planes[:, 0] -= 128
    sample = torch.arange(8.0, device=images.device)
    basis = torch.cos((2 * sample + 1) * sample[:, None] * math.pi / 16) / 2
    basis[0] /= math.sqrt(2)
    blocks = planes.view(batch, 3, height, 8, width, 8).permute(0, 1, 3, 5, 2, 4)
    coefficients = torch.kron(basis, basis)[1:] @ blocks.reshape(batch, 3, 64, height * width)
    return coefficients.view(batch, 189, height, width)


def encoder(device: torch.device, batch: int = 32, size: int = 112) -> Lines:
    """The floor allocates and fills the output as the encoder does, on huge pages if it can."""
    images = _images(device, batch, size)

    def floor(channels: int) -> None:
        _jit.empty(images, batch, channels, size, size).fill_(1)

    literal = 1000 * medians(device, 3, partial(literal_dct, images))[0] / batch
    lines = []
    for row in _ENCODED:
        module = Encoder(row)
        shape = batch, module.channels, size, size
        works = partial(module, images), partial(floor, module.channels)
        timings = medians(device, 15, *works, partial(torch.ones, shape, device=device))
        encoding, least, plain = (1000 * taken / batch for taken in timings)
        lines.append(
            {"row": row, "channels": module.channels, "ms/image": encoding, "floor ms": least}
            | {
                "torch.ones ms": plain,
                "literal DCT ms": literal,
                "times faster": literal / encoding,
            }
            | held_to(_TIME_LIMITS.get(row), encoding / least)
        )
    return lines


def memory(device: torch.device, batch: int = 32, size: int = 112) -> Lines:
    images, lines = _images(device, batch, size), []
    for row in _ENCODED:
        work = partial(Encoder(row), images)
        output, peak = work().nbytes / 1e6, added_megabytes(device, work)
        ratio = peak and peak / output
        lines.append(
            {"row": row, "peak MB": peak, "output MB": output}
            | held_to(_MEMORY_LIMITS.get(row), ratio)
        )
    return lines


@torch.no_grad()
def noise(device: torch.device, batch: int = 32, size: int = 112) -> Lines:
    """The baseline only draws. Ours also works out the scales, and adds the draw to its input."""
    x = Encoder("hfcf-dlbp-concat")(_images(device, batch, size))
    shape = x.shape[1], size, size
    training, evaluating = (LaplaceNoise(shape).to(device).train(mode) for mode in (True, False))
    laplace = torch.distributions.Laplace(training.loc, training.scale())
    works = {
        "training": partial(training, x),
        "evaluation, seeded": partial(evaluating, x, torch.arange(batch, device=device)),
        "client, from the OS": partial(evaluating, x),
    }
    stock, *timings = medians(device, 3, partial(laplace.sample, (batch,)), *works.values())
    return [
        {"draws": name, "ms/image": 1000 * taken / batch, "Laplace ms": 1000 * stock / batch}
        | {"times faster": stock / taken}
        | held_to(1 / 3, taken / stock)
        for name, taken in zip(works, timings, strict=True)
    ]


def _images(device: torch.device, batch: int, size: int) -> Tensor:
    return torch.randint(256, (batch, 3, size, size), dtype=torch.uint8).to(device)
