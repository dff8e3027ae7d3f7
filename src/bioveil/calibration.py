"""Thresholds that keep strangers out, set on the scores of pairs of different people.

N gallery rows, D template length.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bioveil.errors import BioveilError

CALIBRATION_IMAGES = 1000
STRANGERS_NAMED = 0.01  # by a whole search
COMPARISON_FMR = 0.001  # for a claimed name, and the most that any one comparison gets
LEAST_PEOPLE = 10  # for a gallery to calibrate itself
_MOST_SCORES, _SCORES_AT_ONCE = 1 << 26, 1 << 22
_TAIL_PAIRS, _NEAR_ONE = 120, 1 - 1e-6

Compare = Callable[[Tensor, Tensor], Tensor]


def cosine(probes: Tensor, references: Tensor) -> Tensor:
    """Of unit-length rows. (P, D), (N, D) -> (P, N)."""
    return probes @ references.T


class Tail(NamedTuple):
    """The highest scores of different people, as an exponential decay. It is plain data.

    The `share` of all `pairs` score above `start`, and that share falls by e for every `scale`
    beyond it. If the scores are `bounded` by ±1, `start` and `scale` are of their atanh.
    """

    pairs: int
    share: float
    start: float
    scale: float
    bounded: bool

    def exceeded_by(self, fmr: float) -> float:
        """A score that at most the share `fmr` of strangers' comparisons should exceed."""
        # Far out, relatives and look-alikes make real scores decay more slowly than the fit. So it
        # aims below the rate: by a factor of 2 from 20 people's pairs, and of 7 from 4,000's.
        score = self.start + self.scale * math.log(self.pairs**0.125 * self.share / fmr)
        return math.tanh(score) if self.bounded else score


def search_threshold(
    templates: Tensor, others: Tail | None = None, claimed: bool = False, compare: Compare = cosine
) -> float:
    """The score above which a search of `templates` (N, D) names at most about 1% of strangers.

    The rows are searched for among each other. The `others` are not enrolled, and count where
    they rest on more pairs than the gallery has. A `claimed` name is one comparison and no search.
    """
    gallery_tail = tail_of(templates, torch.arange(len(templates)), compare)
    tails = [gallery_tail] if gallery_tail else []
    if others and (gallery_tail is None or others.pairs > gallery_tail.pairs):
        tails.append(others)
    if not tails:
        raise BioveilError(
            f"A gallery sets its own threshold from {LEAST_PEOPLE} people up, and this one holds "
            f"{len(templates)}. Enrol more, or give --calibrate a folder of other people."
        )
    return max(tail.exceeded_by(comparison_fmr(1 if claimed else len(templates))) for tail in tails)


def comparison_fmr(people: int) -> float:
    """The false-match rate that each comparison may have in a search of so many people."""
    return min(COMPARISON_FMR, STRANGERS_NAMED / people)


def tail_of(templates: Tensor, identities: Tensor, compare: Compare = cosine) -> Tail | None:
    """From the pairs of rows whose identities differ, or None if they are too few."""
    count = len(templates)
    if count < LEAST_PEOPLE:
        return None
    probes = min(count, max(1, _MOST_SCORES // count))
    most = max(_TAIL_PAIRS, probes // 4)
    pairs, highest = 0, templates.new_empty(0)
    for rows in (torch.arange(probes) * count // probes).split(max(1, _SCORES_AT_ONCE // count)):
        counted = identities[rows, None] != identities
        if probes == count:
            counted &= rows[:, None] < torch.arange(count)
        scores = compare(templates[rows], templates)[counted]
        pairs += len(scores)
        highest = torch.cat([highest, scores])
        highest = highest.topk(min(most + 1, len(highest))).values
    if len(identities.unique()) < LEAST_PEOPLE and pairs < 1 / COMPARISON_FMR:
        return None
    highest = highest[: pairs // 3 + 1].double()
    bounded = bool(highest.abs().max() < 1.001)
    if bounded:
        highest = highest.clamp(-_NEAR_ONE, _NEAR_ONE).atanh()
    excess = highest[:-1] - highest[-1]
    # The median, so that a few people who are enrolled under two names do not count.
    scale = float(excess.quantile(0.5)) / math.log(2)
    return Tail(pairs, len(excess) / pairs, float(highest[-1]), scale, bounded)


def threshold(rows: Tensor, identities: Tensor, fmr: float, compare: Compare = cosine) -> float:
    """The score that at most the share `fmr` of the non-mated pairs exceed."""
    non_mated = (identities[:, None] != identities).triu()
    return exceeded_by(compare(rows, rows)[non_mated], fmr)


def exceeded_by(scores: Tensor, fmr: float) -> float:
    """The score that at most the share `fmr` of these non-mated scores exceed."""
    if not 0 < fmr < 1:
        raise BioveilError(f"--fmr is a fraction between 0 and 1, such as 0.001; got {fmr}.")
    allowed = math.floor(fmr * len(scores))
    if not allowed:
        raise BioveilError(
            f"The validation data has {len(scores):,} non-mated pairs, too few to show a "
            f"false-match rate of {fmr:g}. Raise --fmr, or calibrate on more people."
        )
    return float(scores.topk(allowed + 1).values[-1])
