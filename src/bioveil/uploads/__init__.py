"""What a face client sends in place of its image."""

from bioveil.uploads.base import UploadProtection
from bioveil.uploads.hfcf import NoisyEncoding
from bioveil.uploads.rivals import BlockShuffle, Blur, MinusFace, PartialFace, Pixelate

__all__ = [
    "BlockShuffle",
    "Blur",
    "MinusFace",
    "NoisyEncoding",
    "PartialFace",
    "Pixelate",
    "UploadProtection",
]
