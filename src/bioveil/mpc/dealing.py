"""The dealer, and the correlated randomness that it supplies.

For each session the dealer gives the client and the server a key each. They expand their masks
from it, and the client also its share of the masks' products. The dealer, which can do both, sends
the server the other share. It receives nothing but shapes, and the keys of the gallery's masks.

Q queries, N gallery rows, L template length, W bytes of a name, G groups of K.
"""

import math
import secrets
import struct
import threading
import time
from collections import Counter
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, int16, int32, int64, uint8

from bioveil.keystream import Keystream
from bioveil.mpc import ring
from bioveil.mpc.link import MAX_FRAME, Link, Refusal, closed_on_error, empty

TICKET_WORDS, KEY_WORDS = 2, 4
_MOST_TICKETS, _MOST_INPUTS = 1024, 8
Layout = list[tuple[torch.dtype, tuple[int, ...]]]  # bytes are shared by XOR, and others by sum


class Kind(IntEnum):
    WAIT = -1  # the session goes on, but needs nothing yet
    END = 0
    GALLERY = 1  # `queries` is the bytes of a name. The keys of the server's masks B follow
    QUERY = 2  # the client's mask a, and shares of a·Bᵀ
    PICK = 3  # as QUERY, for the bits that pick a name of `length` bytes
    MATMUL = 4  # a Beaver triple of matrices
    # For knockout.py:
    HEAT = 5  # `rows` groups of `length` contestants
    CARRY = 6  # as a heat of pairs, in which no score is selected
    AND = 7  # a gate on `length` planes of `rows` bytes
    BORROW = 8  # the gate that joins four digits' comparisons


class Request(NamedTuple):
    """`narrow` asks for the 32-bit ring."""

    kind: int
    rows: int = 1
    length: int = 1
    queries: int = 1
    narrow: int = False

    @property
    def word(self) -> torch.dtype:
        return int32 if self.narrow else int64

    def masks(self, role: str) -> Layout:
        kind, rows, length, queries, _ = self
        match kind:
            case Kind.QUERY if role == "client":
                return [(self.word, (queries, length))]
            case Kind.PICK if role == "client":
                return [(uint8, (queries, ring.packed_size(rows)))]
            case Kind.MATMUL:
                return [(self.word, (queries, length)), (self.word, (rows, length))]
            case Kind.HEAT | Kind.CARRY:
                coin_bytes = ring.packed_size((length - 1) * rows)
                return [(int16, (queries, length - 1, rows)), (uint8, (queries, coin_bytes))]
            case Kind.AND | Kind.BORROW:
                return [(uint8, (queries, length, rows))]
        return []

    def products(self) -> Layout:
        kind, rows, length, queries, _ = self
        match kind:
            case Kind.QUERY | Kind.MATMUL:
                return [(self.word, (queries, rows))]
            case Kind.PICK:
                return [(uint8, (queries, length))]
            case Kind.HEAT | Kind.CARRY:
                count = math.comb(length, 2) * rows
                tables: Layout = [(uint8, (queries, 3, 2 * count)), (uint8, (queries, count))]
                coins = int16, (queries, length - 1, rows)
                return [*tables, coins, coins] if kind == Kind.HEAT else [*tables, coins]
            case Kind.AND | Kind.BORROW:
                return [(uint8, (queries, len(self.monomials()), rows))]
        return []

    def terms(self) -> list[tuple[int, ...]]:
        """The planes in each AND of a gate."""
        if self.kind == Kind.AND:
            return [tuple(range(self.length))]
        # Planes 0 to 2 say that digits 0 to 2 are below, and 3 to 5 that digits 1 to 3 are equal.
        return [(2, 5), (1, 4, 5), (0, 3, 4, 5)]

    def monomials(self) -> list[tuple[int, ...]]:
        """The sets of two masks or more whose AND a gate needs."""
        return sorted({part for term in self.terms() for part in subsets(term) if len(part) > 1})


@cache
def subsets(term: tuple[int, ...]) -> list[tuple[int, ...]]:
    """All of them. The first half lack the last element, and the second are those with it added."""
    if not term:
        return [()]
    without = subsets(term[:-1])
    return without + [(*subset, term[-1]) for subset in without]


def pair_differences(values: NDArray[np.int16]) -> NDArray[np.int16]:
    """xᵢ − xⱼ for all i < j, with a last x of zero added. (Q, K − 1, G) -> (Q, pairs·G)."""
    values = np.concatenate([values, np.zeros_like(values[:, :1])], 1)
    first, second = np.triu_indices(values.shape[1], 1)
    differences: NDArray[np.int16] = values[:, first] - values[:, second]
    return np.ascontiguousarray(differences.reshape(len(values), -1))


class Stream:
    """A party's masks and shares, from its key.

    Each draw has a key of its own, derived from its number and its purpose. So no two draws
    overlap, even if the server asks the dealer for something else than the client expects.
    """

    def __init__(self, key: Tensor) -> None:
        self._key, self._draws = key.numpy().tobytes(), Counter[bool]()

    def masks(self, request: Request, role: str) -> list[Tensor]:
        return [self.draw(request, False, *part) for part in request.masks(role)]

    def products(self, request: Request) -> list[Tensor]:
        return [self.draw(request, True, *part) for part in request.products()]

    def draw(
        self, request: Request, product: bool, dtype: torch.dtype, shape: tuple[int, ...]
    ) -> Tensor:
        self._draws[product] += 1
        purpose = struct.pack("<7q", product, self._draws[product], *request)
        return _drawn(Keystream(self._key + purpose), dtype, shape)


def block_masks(gallery: Request, key: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The masks of a block's templates (rows, L) and of its names (rows, W)."""
    stream = Keystream(key.numpy().tobytes())
    templates = _drawn(stream, gallery.word, (rows, gallery.length))
    return templates, _drawn(stream, uint8, (rows, gallery.queries))


def _drawn(stream: Keystream, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    drawn = stream.bytes(math.prod(shape) * dtype.itemsize)
    return torch.from_numpy(drawn).view(dtype).view(shape)


class Supply:
    """The client's or the server's end of the dealer. `nanoseconds` is the dealer's work so far."""

    def __init__(self, dealer: Link, role: str) -> None:
        self._dealer, self._role, self.nanoseconds = dealer, role, 0
        self._stream = Stream(dealer.receive(KEY_WORDS))

    def masks(self, request: Request) -> list[Tensor]:
        """This party's masks. The dealer starts on their products meanwhile."""
        if self._role == "server":
            self._dealer.send(request)
        return self._stream.masks(request, self._role)

    def products(self, request: Request) -> list[Tensor]:
        """This party's shares of them. Every request is collected so, in the order of asking."""
        if self._role == "client":
            return self._stream.products(request)
        shares = [self._dealer.receive(*shape, dtype=dtype) for dtype, shape in request.products()]
        self.nanoseconds += int(self._dealer.receive(1))
        return shares

    def register(self, gallery: Request, keys: Tensor, sizes: Tensor) -> None:
        """Tell the dealer the key and the rows of each block of the server's gallery."""
        for words in gallery, [len(keys)], keys, sizes:
            self._dealer.send(words)
        self.products(gallery)


class _Gallery(NamedTuple):
    """What the masks of a gallery are made from."""

    request: Request
    keys: bytes
    sizes: tuple[int, ...]

    def expand(self) -> tuple[Tensor, Tensor]:
        _, rows, length, name_bytes, _ = self.request
        templates = empty((rows, length), self.request.word)
        names = empty((rows, name_bytes), uint8)
        keys = torch.frombuffer(bytearray(self.keys), dtype=int64).view(-1, KEY_WORDS)
        blocks = zip(keys, templates.split(self.sizes), names.split(self.sizes), strict=True)
        for key, block, block_names in blocks:
            block[:], block_names[:] = block_masks(self.request, key, len(block))
        return templates, names


class Dealer:
    """A client collects its key with a ticket, and the server that shows the ticket is served.

    A ticket works once, so no key serves two sessions, and the server never handles the client's.
    Sessions may run side by side. They share the masks of the gallery that was last asked for.
    """

    def __init__(self) -> None:
        self._keys: dict[tuple[int, ...], Tensor] = {}
        self._masks: dict[_Gallery, tuple[Tensor, Tensor]] = {}
        self._ticketing, self._expanding = threading.Lock(), threading.Lock()

    def meet(self, link: Link) -> bool:
        """Serve this caller to its end. Returns whether that was a whole session."""
        with closed_on_error(link):
            served = self._serve(link) if link.peer == "server" else self._issue_ticket(link)
        link.close()
        return served

    def _issue_ticket(self, client: Link) -> bool:
        ticket, key = _secret(TICKET_WORDS), _secret(KEY_WORDS)
        with self._ticketing:
            self._keys[tuple(ticket.tolist())] = key
            if len(self._keys) > _MOST_TICKETS:
                del self._keys[next(iter(self._keys))]
        client.send(ticket)
        client.send(key)
        return False

    def _serve(self, server: Link) -> bool:
        ticket = tuple(server.receive(TICKET_WORDS).tolist())
        if not any(ticket):
            return False  # it only checks that we are here
        with self._ticketing:
            client_key = self._keys.pop(ticket, None)
        if client_key is None:
            message = "The client and the server have different dealers. Give both the same."
            raise Refusal("server", message)
        server_key, gallery = _secret(KEY_WORDS), None
        server.send(server_key)
        client_stream, server_stream = Stream(client_key), Stream(server_key)
        while (request := Request(*server.receive(5).tolist())).kind != Kind.END:
            if request.kind == Kind.WAIT:
                continue
            server.expect(_allowed(request, gallery))
            if request.kind == Kind.GALLERY:
                gallery = _receive_gallery(server, request)
            start = time.perf_counter_ns()
            masks = [mask.numpy() for mask in client_stream.masks(request, "client")]
            for place, mask in enumerate(server_stream.masks(request, "server")):
                join = np.bitwise_xor if mask.dtype == uint8 else np.add
                join(masks[place], mask.numpy(), out=masks[place])
            shares = client_stream.products(request)  # which become the server's, in place
            for share, whole in zip(shares, self._products(request, masks, gallery), strict=True):
                split = np.bitwise_xor if share.dtype == uint8 else np.subtract
                split(whole, share.numpy(), out=share.numpy())
            worked = time.perf_counter_ns() - start
            for share in shares:
                server.send(share)
            server.send([worked])
        return True

    def _products(self, request: Request, masks: list[Any], gallery: _Gallery | None) -> list[Any]:
        if request.kind in (Kind.HEAT, Kind.CARRY):
            return _heat_products(*masks)[: len(request.products())]
        if request.kind in (Kind.AND, Kind.BORROW):
            products: dict[tuple[int, ...], Any] = {}
            for plane in range(request.length):
                products[plane,] = masks[0][:, plane]
            for part in sorted(request.monomials(), key=len):
                products[part] = products[part[:-1]] & products[part[-1:]]
            return [np.stack([products[part] for part in request.monomials()], 1)]
        factors = [torch.from_numpy(mask) for mask in masks]
        if request.kind == Kind.MATMUL:
            return [ring.products(*factors).numpy()]
        assert gallery is not None
        templates, names = self._gallery_masks(gallery)
        if request.kind == Kind.QUERY:
            return [ring.products(factors[0], templates).numpy()]
        return [ring.pick(factors[0], names).numpy()] if request.kind == Kind.PICK else []

    def _gallery_masks(self, gallery: _Gallery) -> tuple[Tensor, Tensor]:
        if len(gallery.sizes) == 1:
            return gallery.expand()  # a claimed person must not displace the whole gallery
        with self._expanding:
            if gallery not in self._masks:
                self._masks.clear()
                self._masks[gallery] = gallery.expand()
            return self._masks[gallery]


def _allowed(request: Request, gallery: _Gallery | None) -> bool:
    """Whether it is within the limits, and fits the gallery."""
    kind, rows, length, queries, narrow = request
    if not (Kind.END < kind <= Kind.BORROW and min(rows, length, queries) > 0):
        return False
    if kind == Kind.GALLERY:
        fits = rows * length <= ring.MAX_ELEMENTS and rows * queries <= MAX_FRAME
        return fits and rows <= ring.MAX_ROWS and queries % 8 == 0
    if (kind == Kind.AND and length > _MOST_INPUTS) or (kind == Kind.BORROW and length != 6):
        return False
    if kind in (Kind.QUERY, Kind.PICK):
        held = gallery.request if gallery else Request(Kind.END, 0)
        held_length = held.length if kind == Kind.QUERY else held.queries
        if (rows, length, narrow) != (held.rows, held_length, held.narrow):
            return False
    layout = request.masks("client") + request.products()
    return all(0 < dtype.itemsize * math.prod(shape) <= MAX_FRAME for dtype, shape in layout)


def _receive_gallery(server: Link, request: Request) -> _Gallery:
    count = int(server.receive(1))
    server.expect(0 < count <= request.rows)
    keys, sizes = server.receive(count, KEY_WORDS), server.receive(count).tolist()
    server.expect(min(sizes) > 0 and sum(sizes) == request.rows)
    return _Gallery(request, keys.numpy().tobytes(), tuple(sizes))


def _heat_products(offsets: NDArray[np.int16], coin_bits: NDArray[np.uint8]) -> list[Any]:
    """Tables for the digits of each comparison's mask, the coins as integers, and coin · offset."""
    masks = pair_differences(offsets).view(np.uint16)
    # Bit v of a table says whether v ≤ the digit.
    tables = [(np.uint16(2) << (masks >> shift & 15)) - 1 for shift in (0, 4, 8)]
    top = ((np.uint16(2) << (masks >> 12 & 7)) - 1) ^ (masks >> 15) * 255
    coins = np.unpackbits(coin_bits, -1, offsets[0].size).reshape(offsets.shape).astype(np.int16)
    return [np.stack(tables, 1).view(np.uint8), top.astype(np.uint8), coins, coins * offsets]


def _secret(words: int) -> Tensor:
    return torch.frombuffer(bytearray(secrets.token_bytes(8 * words)), dtype=int64)
