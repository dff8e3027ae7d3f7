"""What a face client sends in place of its image."""

from bioveil.uploads.base import UploadProtection
from bioveil.uploads.methods import (
    BlockShuffle,
    Blur,
    MinusFace,
    NoisyEncoding,
    PartialFace,
    Pixelate,
)

__all__ = [
    "BlockShuffle",
    "Blur",
    "MinusFace",
    "NoisyEncoding",
    "PartialFace",
    "Pixelate",
    "UploadProtection",
]
