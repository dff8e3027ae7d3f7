"""The three modes, on CrypTen with our links as its communicator and our dealer as its provider.

As usual in CrypTen, the client and the server run the same steps. Each passes its own input, and
zeros of the same shape for the other's. `crypten.init` is never called, so its Mersenne Twisters do
not exist, and an operation that would draw from them fails. Only this module imports CrypTen.

Q queries, N gallery rows, L template length, W bytes of a name.
"""

import math
import sys
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.onnx
from torch import Tensor
from torch.distributed import ReduceOp

from bioveil.errors import BioveilError
from bioveil.mpc import knockout, ring
from bioveil.mpc.dealing import Kind, Request, Supply
from bioveil.mpc.knockout import Array
from bioveil.mpc.link import ROLES, Link

# CrypTen's ONNX converter, which we do not use, imports a module that torch has dropped.
_dropped = ModuleType("torch.onnx._internal.registration")
vars(_dropped)["registry"] = None
sys.modules.setdefault(_dropped.__name__, _dropped)

import crypten as crypten  # noqa: E402
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor  # noqa: E402

MODES = "fixed-gallery", "paper", "decision"
SERVER, CLIENT = ROLES.index("server"), ROLES.index("client")  # CrypTen's ranks
END, PREPARE = -1, -2  # in place of a batch's size
ROW_BYTES = 8  # a label is the row's number from 1, and then its name. No match is all zeros
_MAX_QUERIES_AT_ONCE = 1024
_CONTESTANTS_AT_ONCE = 1 << 19
Shared = Any  # an ArithmeticSharedTensor or a BinarySharedTensor: CrypTen has no annotations


def check_mode(mode: str, threshold: float | None) -> None:
    if mode not in MODES:
        raise BioveilError(f"Unknown mode {mode!r}. Choose from {', '.join(MODES)}.")
    if threshold is None:
        return
    if mode != "decision":
        raise BioveilError(f"The mode {mode} reveals scores. A threshold needs the mode decision.")
    if not -1 <= threshold <= 1:
        raise BioveilError(f"The threshold is a cosine from -1 to 1; got {threshold}.")


def shared(share: Tensor) -> Shared:
    """Bytes shared by XOR, or integers by sum. An input's owner passes it, and the other zeros."""
    kind = BinarySharedTensor if share.dtype == torch.uint8 else ArithmeticSharedTensor
    return kind.from_shares(share, precision=0)


class Gallery(NamedTuple):
    """A party's rows (N, L) and names (N, W). The client's are masked, or in `paper` zeros."""

    rows: Tensor
    names: Tensor
    threshold: float = 0  # the server's alone


class _Prepared(NamedTuple):
    """All of a batch of decisions that depends on no query."""

    queries: int
    query_masks: list[Tensor]
    early_terms: Tensor
    knockout: list[list[Array]]
    pick_masks: list[Tensor]
    pick_product: Tensor


class Matcher:
    """One party's side of a session. Set `prepared` to None when the gallery changes."""

    def __init__(self, role: str, other: Link, supply: Supply, mode: str) -> None:
        self._supply, self._mode, self._leads = supply, mode, role == "server"
        self.communicator = _Communicator(ROLES.index(role), other)
        self.provider = _Provider(supply)
        self.prepared: _Prepared | None = None
        if mode != "decision":
            ring.load_kernel()

    def batch_sizes(self, gallery: Gallery, queries: int) -> list[int]:
        """How both parties split a batch, to bound their memory."""
        scores = _CONTESTANTS_AT_ONCE if self._mode == "decision" else ring.BLOCK_ELEMENTS
        size = max(1, min(_MAX_QUERIES_AT_ONCE, scores // len(gallery.rows)))
        return [min(size, queries - start) for start in range(0, queries, size)]

    def prepare(self, gallery: Gallery, queries: int) -> _Prepared:
        """Fetch and compute, for the next batch of decisions, all that needs no query."""
        if self.prepared and self.prepared.queries == queries:
            return self.prepared
        supply, (rows, length) = self._supply, gallery.rows.shape
        first = Request(Kind.QUERY, rows, length, queries, narrow=True)
        last = Request(Kind.PICK, rows, gallery.names.shape[1], queries, narrow=True)
        contest = knockout.requests(rows + 1, queries)
        query_masks, *contest_masks, pick_masks = map(supply.masks, [first, *contest, last])
        early = self._early_terms(gallery, first, query_masks)
        dealt = [
            [part.numpy() for part in masks + supply.products(request)]
            for request, masks in zip(contest, contest_masks, strict=True)
        ]
        (pick_product,) = supply.products(last)
        self.prepared = _Prepared(queries, query_masks, early, dealt, pick_masks, pick_product)
        return self.prepared

    def answer(self, gallery: Gallery, queries: Tensor) -> Tensor | None:
        """The client gets the dot products (Q, N), or labels (Q, 8 + W). The server gets None."""
        steps = {"fixed-gallery": self._dots, "paper": self._masking_anew, "decision": self._decide}
        token = _acting.set(self)  # so that in this thread CrypTen acts as this party
        try:
            revealed: Tensor | None = steps[self._mode](gallery, queries).reveal(dst=CLIENT)
        finally:
            _acting.reset(token)
        return revealed

    def _masking_anew(self, gallery: Gallery, queries: Tensor) -> Shared:
        """HFCF §3.6: CrypTen's Beaver product, which sends the whole gallery under a new mask."""
        blocks = gallery.rows.split(ring.BLOCK_ELEMENTS // queries.shape[1])
        dots = [shared(rows).matmul(shared(queries.T)).share for rows in blocks]
        return shared(torch.cat(dots).T)

    def _dots(self, gallery: Gallery, queries: Tensor) -> Shared:
        """G·q = G·(q − a) + (G − B)·a + B·a: the server's term, the client's, and the dealer's."""
        request = Request(Kind.QUERY, len(gallery.rows), queries.shape[1], len(queries))
        masks = self._supply.masks(request)
        servers_term = self._servers_term(gallery, queries, masks)
        return servers_term + shared(self._early_terms(gallery, request, masks))

    def _servers_term(self, gallery: Gallery, queries: Tensor, masks: list[Tensor]) -> Shared:
        masked = shared(queries - masks[0] if masks else queries).reveal(dst=SERVER)
        if masked is None:
            return shared(queries.new_zeros(len(queries), len(gallery.rows)))
        return shared(ring.products(masked, gallery.rows))

    def _early_terms(self, gallery: Gallery, request: Request, masks: list[Tensor]) -> Tensor:
        (dealt,) = self._supply.products(request)
        return ring.products(masks[0], gallery.rows) + dealt if masks else dealt

    def _decide(self, gallery: Gallery, queries: Tensor) -> Shared:
        """The server's threshold is the last contestant, so it loses ties, and it has no label."""
        prepared, self.prepared = self.prepare(gallery, len(queries)), None  # masks serve once
        servers_term = self._servers_term(gallery, queries, prepared.query_masks)
        dots = servers_term + shared(prepared.early_terms)
        bar = math.ceil(gallery.threshold * ring.NARROW_SCALE**2)
        field = np.pad(dots.share.numpy(), ((0, 0), (0, 1)), constant_values=bar)
        field -= bar % (1 << knockout.LOW_BITS)  # so that the threshold has no low bits to lose
        contest = knockout.Knockout(self._leads, _reveal, lambda _: prepared.knockout.pop(0))
        won = contest.winner(field)
        chosen = torch.from_numpy(np.packbits(won[:, :-1], -1))
        numbers = torch.from_numpy(np.arange(1, field.shape[1], dtype="<i8")[:, None].view("u1"))
        # The same three terms as for the dot products, with XOR for the sum.
        masks = prepared.pick_masks
        masked = shared(chosen ^ masks[0] if masks else chosen).reveal(dst=SERVER)
        name = ring.pick(masks[0] if masks else masked, gallery.names) ^ prepared.pick_product
        return shared(torch.cat([ring.pick(chosen, numbers), name], 1))


def _reveal(share: Array) -> Array:
    opened: Array = shared(torch.from_numpy(share)).reveal().numpy()
    return opened


class _Communicator(crypten.communicator.Communicator):  # type: ignore[misc]
    def __init__(self, rank: int, link: Link) -> None:
        self._rank, self._link = rank, link

    def get_rank(self) -> int:
        return self._rank

    def get_world_size(self) -> int:
        return 2

    def all_reduce(self, shares: Any, op: Any = ReduceOp.SUM, batched: bool = False) -> Any:
        ours = shares if batched else [shares]
        theirs = self._link.exchange(*ours)
        opened = [_combine(*pair, op) for pair in zip(theirs, ours, strict=True)]
        return opened if batched else opened[0]

    def reduce(self, share: Tensor, dst: int, op: Any = ReduceOp.SUM) -> Tensor | None:
        if self._rank == dst:
            return _combine(self._link.receive(*share.shape, dtype=share.dtype), share, op)
        self._link.send(share)
        return None


def _combine(theirs: Tensor, ours: Tensor, op: Any) -> Tensor:
    """In numpy, since torch's idle threads would then spin on the other parties' cores."""
    join = np.bitwise_xor if op == ReduceOp.BXOR else np.add
    join(theirs.numpy(), ours.numpy(), out=theirs.numpy())
    return theirs


class _Provider(crypten.mpc.provider.provider.TupleProvider):  # type: ignore[misc]
    def __init__(self, supply: Supply) -> None:
        super().__init__()
        self._supply = supply

    def generate_additive_triple(
        self, size0: torch.Size, size1: torch.Size, op: str, device: object = None
    ) -> list[Shared]:
        (rows, length), (_, queries) = size0, size1
        request = Request(Kind.MATMUL, rows, length, queries)
        query_mask, gallery_mask = self._supply.masks(request)
        (product,) = self._supply.products(request)
        return [shared(part) for part in (gallery_mask, query_mask.T, product.T)]


# CrypTen has no registry for either. Outside a Matcher's steps it finds its own, as before.
_acting: ContextVar[Matcher | None] = ContextVar("acting", default=None)
_stock_communicator, _stock_provider = crypten.communicator.get, crypten.mpc.get_default_provider
crypten.communicator.get = lambda: m.communicator if (m := _acting.get()) else _stock_communicator()
crypten.mpc.get_default_provider = lambda: m.provider if (m := _acting.get()) else _stock_provider()
