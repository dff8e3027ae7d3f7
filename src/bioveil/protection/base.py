"""What the evaluation needs from a template protection scheme.

Q queries, N gallery rows, D embedding length, L template length.
"""

import random
import re
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from bioveil.errors import BioveilError
from bioveil.metrics.search import unit_length

_MOST_OFFSET, _DRAWS = 0.02, 200


class TemplateProtection(ABC):
    """A keyed map from embeddings to templates, which are compared by cosine."""

    @abstractmethod
    def draw_keys(self, count: int, generator: random.Random) -> Tensor:
        """`count` distinct keys, one a row. For real enrolment pass `random.SystemRandom()`."""

    @abstractmethod
    def protect(self, embeddings: Tensor, keys: Tensor) -> Tensor:
        """Protect each embedding with the key in the same row. (N, D) -> (N, L)."""

    def stolen_key_scores(self, queries: Tensor, templates: Tensor, keys: Tensor) -> Tensor:
        """The cosine of each template with each query protected by that template's key. -> (Q, N).

        This form loops over the gallery. Override it where the scheme allows better.
        """
        columns = [
            unit_length(self.protect(queries, key.expand(len(queries), *key.shape))) @ template
            for template, key in zip(unit_length(templates), keys, strict=True)
        ]
        return torch.stack(columns, 1)

    def __repr__(self) -> str:
        """The scheme and its public attributes, which a run records beside its figures."""
        options = (f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        # Without addresses, so that two processes describe one scheme alike.
        return re.sub(r" at 0x\w+", "", f"{type(self).__name__}({', '.join(options)})")


def protect(protection: TemplateProtection, embeddings: Tensor, key: Tensor) -> Tensor:
    """Unit-length templates, all under one key."""
    keys = key.expand(len(embeddings), *key.shape)
    return unit_length(protection.protect(embeddings, keys)).float()


def draw_key(protection: TemplateProtection, size: int) -> Tensor:
    """From the operating system's generator, but none under which all templates look alike.

    A PolyProtect key with a large coefficient on an even power adds one offset to every template.
    """
    unrelated = torch.randn(64, size, generator=torch.Generator().manual_seed(0))
    unrelated = unit_length(torch.cat([unrelated, -unrelated]))
    for _ in range(_DRAWS):
        key = protection.draw_keys(1, random.SystemRandom())[0]
        if protect(protection, unrelated, key).mean(0).square().sum() <= _MOST_OFFSET:
            return key
    raise BioveilError(f"Under {protection}, unrelated templates look alike with any key.")
