"""HFCF's and DCTDP's protection: a fixed encoder, then learnable noise."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from bioveil.components import Component, instantiate, is_custom, is_own
from bioveil.errors import BioveilError
from bioveil.nn.noise import LaplaceNoise
from bioveil.transforms.encoder import ChannelOrder, Encoder
from bioveil.uploads.base import UploadProtection


def build_encoder(encoder: Component, order: ChannelOrder = "image") -> nn.Module:
    """A row's `Encoder`, or a user's module with its parameters frozen."""
    if not is_custom(encoder):
        return Encoder(str(encoder), order)
    module: nn.Module = instantiate("encoder", encoder, nn.Module)
    if isinstance(module, UploadProtection):
        raise BioveilError(f"Name {type(module).__name__} with --model.protection, not encoder.")
    if not isinstance(getattr(module, "channels", None), int):
        raise BioveilError("An encoder needs an attribute `channels`: how many it returns.")
    if any(parameter.requires_grad for parameter in module.parameters()):
        message = f"The parameters of the encoder {type(module).__name__} are not trained."
        warnings.warn(f"{message} Those of an UploadProtection are.", stacklevel=2)
    return module.requires_grad_(False)


class NoisyEncoding(UploadProtection):
    """Every row of HFCF's Table 1. Without `noise` the encoding is sent as it is."""

    def __init__(self, encoder: nn.Module, noise: LaplaceNoise | None) -> None:
        super().__init__()
        self.encoder: Any = encoder
        self.noise, self.channels = noise, getattr(encoder, "channels", 0)
        self.row = type(encoder).__name__ if is_own(encoder) else getattr(encoder, "row", "")

    def forward(self, images: Tensor, seeds: Tensor | None = None) -> Tensor:
        return self.send(self.encode(images), seeds)

    def fit(self, sample: Callable[[], Iterable[Tensor]]) -> None:
        if getattr(self.encoder, "needs_fit", False):
            self.encoder.fit(sample())
        if self.noise is not None and self.noise.needs_fit:
            self.noise.fit(map(self.encoder, sample()))

    def encode(self, images: Tensor) -> Tensor:
        return self.encoder(images)  # type: ignore[no-any-return]

    def send(self, encoded: Tensor, seeds: Tensor | None) -> Tensor:
        return encoded if self.noise is None else self.noise(encoded, seeds)
