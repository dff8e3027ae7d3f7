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
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor

from bioveil import _jit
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
    matched = np.zeros((len(boundaries), tree.n), bool)
    for drawn, taken in zip(boundaries, matched, strict=True):
        pixels = KDTree(drawn.nonzero().numpy())
        near = tree.sparse_distance_matrix(pixels, radius, output_type="ndarray")
        near = near[np.lexsort((near["v"], near["i"]))]
        starts = np.searchsorted(near["i"], np.arange(tree.n + 1))
        _match_in_order(starts, np.ascontiguousarray(near["j"]), pixels.n, taken)
    counts = [
        [matched[:, :kept].any(0).sum(), kept, matched[:, :kept].sum(), int(boundaries.sum())]
        for kept in (values >= THRESHOLDS[:, None]).sum(1).tolist()
    ]
    return torch.tensor(counts, dtype=torch.float64)


@_jit.inline
def _match_in_order(
    starts: NDArray[np.int64], near: NDArray[np.int64], targets: int, matched: NDArray[np.bool_]
) -> None:
    """Mark the pixels that an augmenting path can add, the strongest first.

    A matched pixel stays matched, so one pass is a largest matching for every threshold. scipy's
    routine would need a call for each, and takes minutes on these graphs.
    """
    owner, partner = np.full(targets, -1), np.full(len(matched), -1)
    # Who reached each target. Those of a search that failed can never be freed, and stay marked.
    reached_from, queue = np.full(targets, -1), np.empty(targets, np.int64)
    for start in range(len(matched)):
        pixel, free, head, tail = start, -1, 0, 0
        while True:
            for target in near[starts[pixel] : starts[pixel + 1]]:
                if reached_from[target] < 0:
                    reached_from[target], queue[tail] = pixel, target
                    tail += 1
                    if owner[target] < 0:
                        free = target
                        break
            if free >= 0 or head == tail:
                break
            pixel = owner[queue[head]]
            head += 1
        if free >= 0:
            matched[start] = True
            while free >= 0:
                pixel = reached_from[free]
                owner[free] = pixel
                partner[pixel], free = free, partner[pixel]
            reached_from[queue[:tail]] = -1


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
