"""The F-score of edge maps against several annotators' boundaries, after the BSDS benchmark.

Edges are thinned by non-maximum suppression, and matched one to one with each annotator's pixels
within 0.75% of the diagonal. The matching is a largest one, where the benchmark's is the nearest.

A annotators, H and W height and width, K thresholds.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from kornia.filters import gaussian_blur2d, spatial_gradient
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree
from torch import Tensor

from bioveil.metrics.bootstrap import Estimate, bootstrap

THRESHOLDS = torch.arange(1, 25) / 25
_TOLERANCE = 0.0075


def thin(strength: Tensor) -> Tensor:
    """Zero each pixel of (H, W) that is weaker than a neighbour across its ridge."""
    image = strength[None, None].float()
    x, y = spatial_gradient(image)[0, 0]
    # The structure tensor points across a ridge on its crest too, where the gradient vanishes.
    products = torch.stack([x * x, x * y, y * y])[None]
    xx, xy, yy = gaussian_blur2d(products, 9, (1.5, 1.5), "replicate")[0]
    across = torch.atan2(2 * xy, xx - yy) / 2
    step = torch.stack([across.cos(), across.sin()], -1)
    sides = torch.tensor(strength.shape[::-1], device=strength.device)
    grid = F.affine_grid(torch.eye(2, 3).to(image)[None], list(image.shape), False)
    ahead, behind = (
        F.grid_sample(image, grid + sign * 2 * step / sides, "bilinear", "border", False)[0, 0]
        for sign in (1, -1)
    )
    return strength * (strength >= ahead.maximum(behind))


def match_counts(strength: Tensor, boundaries: Tensor) -> Tensor:
    """(K, 4): predicted pixels that match anyone, predicted, annotated that match, annotated.

    `strength` (H, W) is thin already. `boundaries` is boolean (A, H, W).
    """
    radius = max(1.5, _TOLERANCE * math.hypot(*strength.shape))
    strength, boundaries = strength.cpu(), boundaries.cpu()
    candidates = strength >= THRESHOLDS[0]
    values, order = strength[candidates].sort(descending=True, stable=True)
    tree = KDTree(candidates.nonzero()[order].numpy())
    matched = np.stack([_matched(tree, drawn, radius) for drawn in boundaries])
    counts = [
        [matched[:, :kept].any(0).sum(), kept, matched[:, :kept].sum(), int(boundaries.sum())]
        for kept in (values >= THRESHOLDS[:, None]).sum(1).tolist()
    ]
    return torch.tensor(counts, dtype=torch.float64)


def _matched(predicted: KDTree, drawn: Tensor, radius: float) -> np.ndarray:
    """Which predicted pixels, the strongest first, get a pixel of one annotator's (H, W).

    A match costs the predicted pixel's rank, and an unmatched drawn pixel more than any. The
    cheapest matching is then a largest one at every threshold.
    """
    pixels = KDTree(drawn.nonzero().numpy())
    near = pixels.sparse_distance_matrix(predicted, radius, output_type="ndarray")
    reachable, ranks = np.unique(near["j"], return_inverse=True)
    costs = sparse.coo_array((ranks + 1.0, (near["i"], ranks)), (pixels.n, len(reachable)))
    unmatched = (len(reachable) + 1) * sparse.eye_array(pixels.n)
    _, chosen = csgraph.min_weight_full_bipartite_matching(sparse.hstack([costs, unmatched]))
    return np.isin(np.arange(predicted.n), reachable[chosen[chosen < len(reachable)]])


def _f_score(counts: Tensor) -> Tensor:
    precision = counts[..., 0] / counts[..., 1].clamp(min=1)
    recall = counts[..., 2] / counts[..., 3].clamp(min=1)
    return 2 * precision * recall / (precision + recall).clamp(min=1e-12)


def f_scores(counts: Tensor) -> dict[str, Estimate]:
    """From (images, K, 4): `ods` at the best common threshold, and `ois` at each image's best."""
    images = torch.arange(len(counts))
    at_best = counts[images, _f_score(counts).argmax(1)]

    def statistics(weights: Tensor) -> Tensor:
        common = _f_score(torch.einsum("ri,ikc->rkc", weights, counts)).amax(1)
        return torch.stack([common, _f_score(weights @ at_best)], 1)

    estimates = bootstrap(statistics, images.expand(2, -1).T, "images")
    return dict(zip(("ods", "ois"), estimates, strict=True))
