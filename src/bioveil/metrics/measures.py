"""Numbers that are no error rates: of secure matching, of features, and of encoded images.

Q queries, N rows or images, L template length, G conditions, P palms or points, D features,
B batch, C maps, H and W height and width.
"""

from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

from bioveil.metrics.search import unit_length

_DISTANCES_AT_ONCE = 1 << 23
WINDOW = 11  # SSIM's
_ROUNDING_ERROR = 1 / 12  # of 8-bit pixels. No image is known better, and PSNR stays finite.


class Agreement:
    """Holds secure answers about `gallery` (N, L) against plain cosines in float64."""

    def __init__(self, gallery: Tensor) -> None:
        self._gallery = gallery.cpu().double()
        self._norms: Tensor = self._gallery.norm(dim=1)
        self._agreeing = self._queries = 0
        self.largest_error: float | None = None  # decisions have no score

    @property
    def percent(self) -> float:
        """The share of queries with the same best row, or the same decision."""
        return 100 * self._agreeing / self._queries

    def add_scores(self, queries: Tensor, scores: Tensor) -> None:
        plain = self._cosines(queries)
        self.largest_error = max(self.largest_error or 0, float((scores - plain).abs().max()))
        self._count(scores.argmax(1) == plain.argmax(1))

    def add_decisions(self, queries: Tensor, rows: Tensor, threshold: float) -> None:
        """`rows` (Q,) has -1 where no row was accepted."""
        cosine, best = self._cosines(queries).max(1)
        self._count(rows == torch.where(cosine >= threshold, best, -1))

    def _cosines(self, queries: Tensor) -> Tensor:
        return unit_length(queries.cpu().double()) @ self._gallery.T / self._norms

    def _count(self, agrees: Tensor) -> None:
        self._agreeing += int(agrees.sum())
        self._queries += len(agrees)


def separation(points: Tensor, identities: Tensor) -> dict[str, float]:
    """The mean silhouette by cosine distance, from -1 to 1, and the two distances behind it.

    `own distance` is a point's mean to the rest of its identity, and `other distance` its mean to
    the nearest other identity. An identity of one point has no silhouette, but can be the nearest.
    """
    points = unit_length(points.double())
    _, labels, sizes = identities.unique(return_inverse=True, return_counts=True)
    # The mean cosine with a group is the dot product with its mean, so no (P, P) is needed.
    centres = points.new_zeros(len(sizes), points.shape[1]).index_add_(0, labels, points)
    centres /= sizes[:, None]
    inner, outer = [], []
    for part in (sizes[labels] > 1).nonzero()[:, 0].split(_DISTANCES_AT_ONCE // len(sizes)):
        distances, label = (1 - points[part] @ centres.T).clamp_(min=0), labels[part, None]
        inner.append(distances.gather(1, label) * sizes[label] / (sizes[label] - 1))
        outer.append(distances.scatter_(1, label, torch.inf).amin(1, keepdim=True))
    within, between = torch.cat(inner), torch.cat(outer)
    # The floor keeps rounding errors of a collapsed model from passing for separation.
    silhouettes = (between - within) / torch.maximum(within, between).clamp(min=1e-9)
    return {
        "silhouette": float(silhouettes.mean()),
        "own distance": float(within.mean()),
        "other distance": float(between.mean()),
    }


def palm_means(embeddings: Tensor, palms: Tensor, groups: Tensor) -> Tensor:
    """Each palm's mean embedding in each group 0..G-1, for the palms that all have. (G, P, D)."""
    _, palms = palms.unique(return_inverse=True)
    shape = int(groups.max()) + 1, int(palms.max()) + 1
    sums = torch.zeros(*shape, embeddings.shape[1], dtype=torch.float64)
    sums.index_put_((groups, palms), embeddings.double(), accumulate=True)
    counts = torch.zeros(shape).index_put_((groups, palms), torch.tensor(1.0), accumulate=True)
    return (sums / counts[..., None])[:, (counts > 0).all(0)]


def by_branch(features: Tensor, branches: int) -> list[tuple[float, Tensor]]:
    """Split an ensemble's (N, branches·D) into each branch's weight λ and its unit features.

    Measured as one vector, a branch of little weight would add values near 0 that never drift.
    """
    parts = F.normalize(features.double()).chunk(branches, 1)
    weighted = [(float(part.square().sum(1).mean()), F.normalize(part)) for part in parts]
    return [(weight, part) for weight, part in weighted if weight > 0]


def standardised_values(means: Tensor) -> Tensor:
    """(G, P·D), in standard deviations of all values, so that networks can be compared."""
    return ((means - means.mean()) / means.std(correction=0).clamp(min=1e-12)).flatten(1)


def wasserstein(means: Tensor) -> float:
    """The earth mover's distance between two groups' histograms, as a mean over pairs of groups."""
    ordered = standardised_values(means).sort(1).values
    return float(torch.stack([(a - b).abs().mean() for a, b in combinations(ordered, 2)]).mean())


def palm_shift(means: Tensor) -> float:
    """A palm's cosine distance to itself in another group, over its distance to the other palms.

    Histograms ignore which value belongs to which palm and feature; this does not. It is 0 without
    drift, and 1 where a change of group makes a palm a stranger.
    """
    same = torch.eye(means.shape[1], dtype=torch.bool)
    ratios = []
    for first, second in combinations(F.normalize(means, dim=2), 2):
        distances = (1 - first @ second.T).clamp(min=1e-12)
        ratios.append(distances[same].mean() / distances[~same].mean())
    return float(torch.stack(ratios).mean())


def stretched(maps: Tensor) -> Tensor:
    """Each map (..., H, W) scaled to fill 0..255, as it is shown. A constant one becomes 0."""
    maps = maps.double()
    maps = maps - maps.amin((-2, -1), keepdim=True)
    span = maps.amax((-2, -1), keepdim=True)
    return 255 * maps / span.masked_fill(span == 0, 1)


def resemblance(maps: Tensor, luma: Tensor) -> tuple[Tensor, Tensor]:
    """PSNR in dB and SSIM of stretched maps (B, C, H, W) against `luma` (B, H, W). -> (B, C)."""
    return psnr_and_ssim(stretched(maps), luma.double()[:, None].expand_as(maps))


def psnr_and_ssim(maps: Tensor, luma: Tensor, window: int = WINDOW) -> tuple[Tensor, Tensor]:
    """Map by map: the libraries' PSNR pools the batch, which gives another number than the mean."""
    from kornia.metrics import ssim  # slow to import

    error = (maps - luma).square().mean((2, 3)).clamp(min=_ROUNDING_ERROR)
    similarity = ssim(maps, luma, window, max_val=255.0, padding="valid").mean((2, 3))
    return 10 * torch.log10(255**2 / error), similarity
