"""Random numbers that nobody can predict without the key, and that repeat with it."""

import hashlib
import os

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from torch import Tensor

_ZEROS = memoryview(bytes(1 << 16))  # small enough to stay in the cache
_BLOCK = 16


class Keystream:
    """AES-256 in counter mode. torch's and numpy's generators can be told from their output.

    Without a `key` it takes a new one from the operating system, whose own stream is slower.
    """

    def __init__(self, key: bytes | None = None) -> None:
        key = os.urandom(32) if key is None else hashlib.sha256(key).digest()
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(_BLOCK))).encryptor()

    def bytes(self, count: int) -> NDArray[np.uint8]:
        """The next `count` bytes, in a new array that may be viewed as any type."""
        drawn = np.empty(count + _BLOCK, np.uint8)  # `update_into` wants a block to spare
        for start in range(0, count, len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: count - start], drawn.data[start:])
        return drawn[:count]

    def integers(self, count: int, bits: int) -> NDArray[np.int64]:
        """Uniform below 2^bits."""
        words = self.bytes(8 * count).view("<u8")
        return np.asarray(words >> (64 - bits), np.int64)

    def uniform(self, count: int) -> Tensor:
        """float64, strictly between 0 and 1."""
        return torch.from_numpy((self.integers(count, 52) + 0.5) / 2**52)

    def normal_like(self, tensor: Tensor) -> Tensor:
        noise: Tensor = torch.special.ndtri(self.uniform(tensor.numel()))
        return noise.view(tensor.shape).to(tensor.dtype).to(tensor.device)
