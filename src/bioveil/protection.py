"""Template protection: keyed maps of an embedding, and search by whoever holds their keys.

The schemes are PolyProtect (Hahn and Marcel, 2022) as in HFCF §3.5, and signs of a projection.
B batch, Q queries, N gallery rows, D embedding length, L template length, m terms, K exponents.
"""

import hashlib
import math
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bioveil.errors import BioveilError
from bioveil.metrics.search import Searches, cosine_search, search, unit_length

# Past this, powers of a unit vector's elements fall below the range of float64.
MAX_EXPONENT = 64
MAX_COEFFICIENT = 1 << 24  # float32 holds every integer up to here
MAX_BITS, _KEY_WORDS = 1 << 14, 4
_ROWS = 1024  # handled at once, so that their powers stay in cache
_GRAM_ELEMENTS = 1 << 25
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


def polyprotect(
    embeddings: Tensor, c: Tensor | Sequence[int], e: Tensor | Sequence[int], overlap: int
) -> Tensor:
    """p[w] = Σⱼ c[j]·v[w·(m - overlap) + j] ^ e[j], the last window padded with zeros.

    (B, D) -> (B, L). `c` and `e` are (m,), or (B, m) for a key a row. This is the bare formula:
    pass unit-length embeddings, or the highest power drowns the others.
    """
    c, e = (torch.as_tensor(part, device=embeddings.device) for part in (c, e))
    if embeddings.ndim != 2:
        raise BioveilError(f"Expected embeddings of shape (B, D), got {tuple(embeddings.shape)}.")
    m = c.shape[-1] if c.ndim else 0
    if any(part.shape not in ((m,), (1, m), (len(embeddings), m)) for part in (c, e)):
        raise BioveilError(
            f"c and e must have shape (m,) or ({len(embeddings)}, m) for one m, "
            f"got {tuple(c.shape)} and {tuple(e.shape)}."
        )
    _check_overlap(m, overlap)
    if ((e < 1) | (e % 1 != 0)).any():
        raise BioveilError("The exponents e must be whole numbers from 1 up.")

    embeddings = embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))
    exponents, slots = e.unique(return_inverse=True)
    c, slots = c.to(embeddings.dtype).expand(len(embeddings), m), slots.expand(len(embeddings), m)
    templates = []
    for v, c_rows, slot_rows in zip(*(x.split(_ROWS) for x in (embeddings, c, slots)), strict=True):
        terms = _terms(v, exponents, m, overlap)
        rows = torch.arange(len(v), device=v.device)
        template = c_rows[:, :1] * terms[rows, 0, slot_rows[:, 0]]
        for j in range(1, m):
            template.addcmul_(c_rows[:, j, None], terms[rows, j, slot_rows[:, j]])
        templates.append(template)
    return torch.cat(templates)


class PolyProtect(TemplateProtection):
    """PolyProtect on normalised embeddings. A key is int64 (2, m): C, then E.

    Args:
        m: Terms of the polynomial.
        overlap: Elements that neighbouring windows share, from 0 to m - 1.
        c_range: C is m distinct non-zero integers from this range, ends included.
        e_range: E is m distinct integers from this range, ends included. Default: 1 to m.
    """

    def __init__(
        self,
        m: int = 5,
        overlap: int = 4,
        c_range: tuple[int, int] = (-100, 100),
        e_range: tuple[int, int] | None = None,
    ) -> None:
        _check_overlap(m, overlap)
        self.m, self.overlap = m, overlap
        self.c_range, self.e_range = c_range, e_range or (1, m)
        if self.e_range[0] < 1 or self.e_range[1] > MAX_EXPONENT:
            raise BioveilError(f"e_range must lie within 1 to {MAX_EXPONENT}, got {self.e_range}.")
        if max(map(abs, c_range)) > MAX_COEFFICIENT:
            raise BioveilError(f"c_range must lie within ±{MAX_COEFFICIENT}, got {c_range}.")
        low, high = c_range
        self._has_zero = low <= 0 <= high
        self._coefficients = range(low, high + 1 - self._has_zero)
        self._exponents = range(self.e_range[0], self.e_range[1] + 1)
        for name, values in ("c_range", self._coefficients), ("e_range", self._exponents):
            if len(values) < m:
                raise BioveilError(f"{name} holds {len(values)} non-zero integers, and needs {m}.")
        # Every key has an exponent this low. Above 8 its squared terms can underflow float32.
        self._dtype = torch.float32 if self._exponents[-m] <= 8 else torch.float64

    def draw_keys(self, count: int, generator: random.Random) -> Tensor:
        pools = self._coefficients, self._exponents
        space = math.prod(math.perm(len(pool), self.m) for pool in pools)
        if count > space:
            raise BioveilError(
                f"{count} identities need distinct keys, but m = {self.m}, c_range "
                f"{self.c_range} and e_range {self.e_range} allow only {space}. Widen a range."
            )
        drawn: dict[tuple[int, ...], None] = {}
        while len(drawn) < count:
            drawn[(*generator.sample(pools[0], self.m), *generator.sample(pools[1], self.m))] = None
        keys = torch.tensor(list(drawn), dtype=torch.int64).view(count, 2, self.m)
        if self._has_zero:
            keys[:, 0] += keys[:, 0] >= 0
        return keys

    def protect(self, embeddings: Tensor, keys: Tensor) -> Tensor:
        unit = unit_length(embeddings.to(self._dtype))
        return polyprotect(unit, keys[:, 0], keys[:, 1], self.overlap)

    def stolen_key_scores(self, queries: Tensor, templates: Tensor, keys: Tensor) -> Tensor:
        """Without protecting Q·N vectors: a template is linear in the query's powers."""
        queries, templates = unit_length(queries.to(self._dtype)), templates.to(self._dtype)
        c = keys[:, 0].to(self._dtype)
        exponents, slots = keys[:, 1].unique(return_inverse=True)
        weights = c / templates.norm(dim=1, keepdim=True)
        size = max(1, _GRAM_ELEMENTS // (self.m * len(exponents)) ** 2)
        blocks = []
        with torch.autocast(queries.device.type, enabled=False):
            for block in queries.split(size):
                terms = _terms(block, exponents, self.m, self.overlap).contiguous()
                dots = _dot_products(terms, templates, weights, slots)
                blocks.append(dots.mul_(_squared_norms(terms, c, slots).rsqrt_()).T)
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks)


def _check_overlap(m: int, overlap: int) -> None:
    if not 0 <= overlap < m:
        raise BioveilError(f"overlap must be from 0 to m - 1, got overlap {overlap} with m = {m}.")


def _terms(embeddings: Tensor, exponents: Tensor, m: int, overlap: int) -> Tensor:
    """(B, D) -> (B, m, K, L): element j of every window, raised to each exponent."""
    size, stride = embeddings.shape[1], m - overlap
    length = max(0, math.ceil((size - m) / stride)) + 1
    padded = F.pad(embeddings, (0, (length - 1) * stride + m - size))
    powers = torch.stack([padded**k for k in exponents.tolist()], 1)
    return powers.unfold(2, m, stride).permute(0, 3, 1, 2)


def _dot_products(terms: Tensor, templates: Tensor, weights: Tensor, slots: Tensor) -> Tensor:
    """-> (N, Q). The rows that share term j's exponent share one matrix product."""
    dots = templates.new_zeros(len(templates), len(terms))
    for j in range(terms.shape[1]):
        for k in range(terms.shape[2]):
            for rows in (slots[:, j] == k).nonzero()[:, 0].split(_ROWS):
                weighted = templates.index_select(0, rows).mul_(weights[rows, j, None])
                dots.index_add_(0, rows, weighted @ terms[:, j, k].T)
    return dots


def _squared_norms(terms: Tensor, c: Tensor, slots: Tensor) -> Tensor:
    """-> (N, Q): cᵀ·G·c, where G is the part of a query's Gram matrix that the key selects."""
    _, m, exponents, _ = terms.shape
    flat = terms.flatten(1, 2)
    gram = (flat @ flat.mT).flatten(1).T.contiguous()
    chosen = slots + exponents * torch.arange(m, device=slots.device)
    norms = gram.new_empty(len(c), len(terms))
    for out, weight, index in zip(*(x.split(_ROWS) for x in (norms, c, chosen)), strict=True):
        entries = (index[:, :, None] * (m * exponents) + index[:, None, :]).flatten(1)
        products = (weight[:, :, None] * weight[:, None, :]).flatten(1)
        out.copy_(F.embedding_bag(entries, gram, mode="sum", per_sample_weights=products))
    return norms


class SignProjection(TemplateProtection):
    """As in BioHashing and SimHash. Two templates' cosine is 1 − 2 × the share of differing bits.

    Args:
        bits: The template's length. More are more accurate, and tell more to a key's holder.
    """

    def __init__(self, bits: int = 1024) -> None:
        if not 1 <= bits <= MAX_BITS:
            raise BioveilError(f"bits must be from 1 to {MAX_BITS}, got {bits}.")
        self.bits = bits

    def draw_keys(self, count: int, generator: random.Random) -> Tensor:
        words = [generator.getrandbits(63) for _ in range(count * _KEY_WORDS)]
        return torch.tensor(words, dtype=torch.int64).view(count, _KEY_WORDS)

    def projection(self, key: Tensor, size: int) -> Tensor:
        """±1 (bits, size) from SHAKE-256, which no version of torch or numpy will change."""
        seed = key.cpu().numpy().astype("<i8").tobytes()
        stream = np.frombuffer(hashlib.shake_256(seed).digest(-(-self.bits * size // 8)), np.uint8)
        bits = torch.from_numpy(np.unpackbits(stream, count=self.bits * size))
        return bits.to(key.device).view(self.bits, size).float().mul_(2).sub_(1)

    def protect(self, embeddings: Tensor, keys: Tensor) -> Tensor:
        templates = embeddings.new_empty((len(embeddings), self.bits), dtype=torch.float32)
        distinct, owners, counts = keys.unique(dim=0, return_inverse=True, return_counts=True)
        for key, rows in zip(distinct, owners.argsort().split(counts.tolist()), strict=True):
            projected = embeddings[rows].float() @ self.projection(key, embeddings.shape[1]).T
            templates[rows] = torch.where(projected >= 0, 1.0, -1.0)
        return templates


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
        score, rows = self.protection.stolen_key_scores, self.templates
        return search(lambda block: score(block, rows, self.keys), queries, mates, len(rows))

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
