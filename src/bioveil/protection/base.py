"""A template protection scheme, and 1:N search under each assumption about who holds its keys.

Q queries, N gallery rows, D embedding length, L template length.
"""

import random
import re
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from bioveil.errors import BioveilError
from bioveil.metrics.search import Searches, cosine_search, search, unit_length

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


class ProtectedGallery:
    """Embeddings (N, D) enrolled under a distinct key each. `mates` gives each query's row."""

    def __init__(self, protection: TemplateProtection, gallery: Tensor, seed: int) -> None:
        self.protection = protection
        self.keys = protection.draw_keys(len(gallery), random.Random(seed)).to(gallery.device)
        self.templates = protection.protect(gallery, self.keys)

    def under_own_key(self, queries: Tensor, mates: Tensor) -> Tensor:
        return self.protection.protect(queries, self.keys[mates])

    def own_key(self, queries: Tensor, mates: Tensor) -> Searches:
        """The paper's setting: a query is protected once, with its owner's key."""
        return cosine_search(self.under_own_key(queries, mates), self.templates, mates)

    def stolen_key(self, queries: Tensor, mates: Tensor) -> Searches:
        """A query meets each row under that row's key, so only the face tells the rows apart."""
        return search(
            lambda block: self.protection.stolen_key_scores(block, self.templates, self.keys),
            queries,
            mates,
            len(self.templates),
        )

    def wrong_face(self, queries: Tensor, mates: Tensor) -> Searches:
        """The control: the owner's key with another person's face. A hit is the key's doing."""
        return self.own_key(queries[strangers(mates)], mates)


def strangers(identities: Tensor) -> Tensor:
    """For each query, the index of a fixed random query of another identity."""
    if len(identities.unique()) < 2:
        raise BioveilError("The wrong-face control needs queries of two identities or more.")
    generator = torch.Generator().manual_seed(0)
    owners, chosen = identities.cpu(), torch.arange(len(identities))
    while (same := owners[chosen] == owners).any():
        chosen[same] = torch.randint(len(owners), (int(same.sum()),), generator=generator)
    return chosen.to(identities.device)
