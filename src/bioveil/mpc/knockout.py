"""Find the best of shared scores, exactly, while opening nothing but masked values.

This protocol is bioveil's own, and no cryptographer has reviewed it.

The scores first lose their low bits. The contestants then meet in heats. In each, every pair of a
group is compared at once, and the group's winner goes on. Early heats are narrow, which saves
bytes, and later ones are wide, which saves rounds. Bits are packed, so a byte serves eight gates.

Q queries, N contestants, G groups of K, C comparisons, P planes of B bytes.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bioveil.mpc import ring
from bioveil.mpc.dealing import Kind, Request, pair_differences, subsets

Array = NDArray[Any]
LOW_BITS = 15  # of a score, which do not count: 6e-5 of a cosine
_LOWEST = -((ring.NARROW_SCALE + 32) ** 2 >> LOW_BITS) - 2
_MOST_INPUTS = 7  # of an AND gate, whose cost doubles with each
_WIDEST_EARLY = 8
_HEATS_JOINED = 3  # in one round, when the winner's path is traced back


@lru_cache(16)
def requests(contestants: int, queries: int) -> tuple[Request, ...]:
    """All that the dealer must supply, in order. No input changes that, so zeros can find it."""
    needed = []

    def zeros(request: Request) -> list[Array]:
        needed.append(request._replace(queries=queries))
        layout = request.masks("client") + request.products()
        return [torch.zeros(shape, dtype=dtype).numpy() for dtype, shape in layout]

    Knockout(False, lambda share: share, zeros).winner(np.zeros((1, contestants), np.int32))
    return tuple(needed)


def _groups(left: int, budget: float) -> int:
    """How many groups these contestants form: as few as the budget of comparisons allows."""
    widest = 1 + int(2 * budget / left)
    if widest < left <= widest**2:
        widest = math.isqrt(left - 1) + 1  # two equal heats finish it
    elif widest < left:
        widest = min(widest, _WIDEST_EARLY)
    return math.ceil(left / widest)


class Knockout:
    """One party's side of one tournament. int16 and int32 are shared by sum, and bytes by XOR.

    Args:
        leads: Whether this is the party that adds public constants to its shares.
        reveal: Exchanges a share with the other party, and returns the value.
        deal: Gives this party's masks for a request, and then its shares of their products.
    """

    def __init__(
        self, leads: bool, reveal: Callable[[Array], Array], deal: Callable[[Request], list[Array]]
    ) -> None:
        self._one = np.uint8(leads)  # this party's share of the constant 1
        self._reveal, self._deal = reveal, deal

    def winner(self, scores: Array) -> Array:
        """Shares of int32 scores (Q, N) -> XOR shares of a 1 at the first of the highest (Q, N)."""
        count, wins = scores.shape[1], []
        scores = self._shortened(scores)
        while scores.shape[1] > 1:
            scores, won = self._heat(scores, _groups(scores.shape[1], max(0.76 * count, 1000)))
            wins.append(won)
        # A contestant has won if it won its group, and that group's winner won every later heat.
        while len(wins) > 1:
            planes: list[Array] = []
            for won in reversed(wins[-_HEATS_JOINED:]):
                queries, groups, width = won.shape
                planes = [later[:, :groups].repeat(width, 1) for later in planes]
                planes.append(won.reshape(queries, -1))
            joined = self._gate(Kind.AND, np.packbits(np.stack(planes, 1), -1))
            wins[-_HEATS_JOINED:] = [np.unpackbits(joined, -1, groups * width).reshape(won.shape)]
        return wins[0].reshape(len(scores), -1)[:, :count]

    def _shortened(self, scores: Array) -> Array:
        """⌊score / 2^LOW_BITS⌋ as int16: the shares' high parts, and the carry of the low ones."""
        queries, count = scores.shape
        offsets, coin_bits, *tables, coins = self._deal(Request(Kind.CARRY, count, 2, queries))
        low = scores.astype(np.int16) & ((1 << LOW_BITS) - 1)
        carries = self._is_negative(self._reveal(low + offsets[:, 0]), *tables)
        flips = np.unpackbits(self._reveal(carries ^ coin_bits), -1, count).astype(np.int16)
        high = (scores >> LOW_BITS).astype(np.int16)
        shortened: Array = high + flips * self._one + (1 - 2 * flips) * coins[:, 0]
        return shortened

    def _heat(self, scores: Array, groups: int) -> tuple[Array, Array]:
        """Shares of each group's best score (Q, G), and of whether each contestant won (Q, G, K).

        The dealer's `offsets` mask each score's margin over its group's last, and its random
        bits, `coins`, mask who won.
        """
        queries, rivals = len(scores), math.ceil(scores.shape[1] / groups) - 1
        request = Request(Kind.HEAT, groups, rivals + 1, queries)
        offsets, coin_bits, *tables, coins, coin_offsets = self._deal(request)
        field = np.full((queries, groups * (rivals + 1)), _LOWEST * int(self._one), np.int16)
        field[:, : scores.shape[1]] = scores
        field = np.ascontiguousarray(field.reshape(queries, groups, -1).swapaxes(1, 2))
        margins = field[:, :-1] - field[:, -1:]
        opened = self._reveal(margins + offsets)
        differences = pair_differences(opened)
        behind = np.unpackbits(self._is_negative(differences, *tables), -1, differences.shape[1])
        behind = behind.reshape(queries, -1, groups)

        # beats[:, r, i] is whether i beats its r-th rival. Of two equals, the earlier wins.
        beats = np.empty((queries, rivals, rivals + 1, groups), np.uint8)
        first, second = np.triu_indices(rivals + 1, 1)
        beats[:, second - 1, first] = behind ^ self._one
        beats[:, first, second] = behind
        wins = self._all(np.packbits(beats[:, :, :-1].reshape(queries, rivals, -1), -1))
        won = np.unpackbits(wins, -1, rivals * groups).reshape(margins.shape)
        last = np.bitwise_xor.reduce(won, 1, keepdims=True) ^ self._one
        won = np.concatenate([won, last], 1).swapaxes(1, 2)
        if groups == 1:
            return field[:, -1], won  # no heat is left that needs the winner's score

        flips = np.unpackbits(self._reveal(wins ^ coin_bits), -1, rivals * groups)
        flips = flips.reshape(margins.shape).astype(np.int16)
        # won = flip + (1 − 2·flip)·coin, and margin = opened − offset
        gains = flips * margins + (1 - 2 * flips) * (coins * opened - coin_offsets)
        return field[:, -1] + gains.sum(1, dtype=np.int16), won

    def _is_negative(self, opened: Array, low_tables: Array, top_tables: Array) -> Array:
        """Shares (Q, C / 8) of the sign of int16 `opened` (Q, C) less the dealer's mask.

        That is the two sign bits and the borrow of the other 15. A shared table compares one public
        digit with the mask's without a message, and the top digit's has the mask's sign folded in.
        """
        top = top_tables.astype(np.uint16)
        top |= ((top & 1) ^ self._one) << 8  # its first bit is 1 but for that sign
        tables, value = [*low_tables.view(np.uint16).swapaxes(0, 1), top], opened.view(np.uint16)
        below, equal = [], []
        for place, table in enumerate(tables):
            looked_up = (table >> ((value & 0x7FFF) >> 4 * place & 15)).astype(np.uint8)
            below.append(np.packbits(looked_up & 2, -1))
            equal.append(np.packbits(looked_up & 1, -1) ^ below[-1])
        borrow = below[3] ^ self._gate(Kind.BORROW, np.stack(below[:3] + equal[1:], 1))
        negative: Array = borrow ^ np.packbits(opened < 0, -1) * self._one
        return negative

    def _all(self, planes: Array) -> Array:
        """The AND of shared planes, (Q, P, B) -> (Q, B)."""
        queries, _, size = planes.shape
        while planes.shape[1] > 1:
            gates = math.ceil(planes.shape[1] / _MOST_INPUTS)
            inputs = math.ceil(planes.shape[1] / gates)
            padded = np.full((queries, inputs * gates, size), 255 * self._one, np.uint8)
            padded[:, : planes.shape[1]] = planes
            joined = self._gate(Kind.AND, padded.reshape(queries, inputs, -1))
            planes = joined.reshape(queries, gates, size)
        return planes[:, 0]

    def _gate(self, kind: Kind, planes: Array) -> Array:
        """The XOR of this kind's terms, each an AND of some planes. (Q, P, B) -> (Q, B).

        It is Beaver's product for several factors, in one round: the planes are opened under
        masks, and the dealer has shared the product of every subset of a term's masks.
        """
        request = Request(kind, planes.shape[2], planes.shape[1], len(planes))
        masks, products = self._deal(request)
        opened = self._reveal(planes ^ masks)
        result = np.zeros_like(planes[:, 0])
        known: dict[tuple[int, ...], Array] = {(): np.full_like(result, 255 * self._one)}
        known |= {(plane,): masks[:, plane] for plane in range(request.length)}
        known |= dict(zip(request.monomials(), products.swapaxes(0, 1), strict=True))
        for term in request.terms():
            partial = np.stack([known[subset] for subset in subsets(term)])
            for plane in reversed(term):
                without, within = np.split(partial, 2)
                partial = without & opened[:, plane] ^ within
            result ^= partial[0]
        return result
