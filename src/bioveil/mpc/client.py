"""The client: it holds the queries, and alone learns the answers.

Q queries, N gallery rows, L template length, K blocks.
"""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import platformdirs
import torch
from torch import Tensor

from bioveil import files
from bioveil.errors import BioveilError
from bioveil.mpc import protocols, ring
from bioveil.mpc.dealing import TICKET_WORDS, Supply
from bioveil.mpc.link import MAX_FRAME, Link, PartyLost, closed_on_error, empty, printable
from bioveil.mpc.network import Endpoint
from bioveil.mpc.templates import ID_WORDS

_KEPT_FORMAT = 1


@dataclass
class Cost:
    """Totals so far. `seconds` is the client's wait, which includes any for the dealer.

    `rounds` and `bytes` are those between client and server, both ways.
    """

    seconds: float = 0
    rounds: int = 0
    bytes: int = 0
    dealer_seconds: float = 0
    dealer_bytes: int = 0


class _Blocks(NamedTuple):
    """The masked gallery: each block's id (K, 2) and size (K,), and all their rows and names."""

    ids: Tensor
    sizes: Tensor
    rows: Tensor
    names: Tensor

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if the file is missing or damaged, and the server must send all of it again."""
        try:
            arrays = files.read_arrays(path, _KEPT_FORMAT)
            return cls(*(torch.from_numpy(arrays[field]) for field in cls._fields))
        except (OSError, KeyError, BioveilError):
            return None

    def write(self, path: Path) -> None:
        arrays = {field: tensor.numpy() for field, tensor in self._asdict().items()}
        with suppress(OSError, BioveilError):  # that costs the next session only time
            files.write_arrays(path, {"format": _KEPT_FORMAT, **arrays})

    def split(self) -> list[tuple[tuple[int, ...], tuple[Tensor, Tensor]]]:
        """Each block's id, with views of its rows and its names."""
        sizes = self.sizes.tolist()
        parts = zip(self.rows.split(sizes), self.names.split(sizes), strict=True)
        return list(zip(map(tuple, self.ids.tolist()), parts, strict=True))


class Client:
    """One session with a server. Get it from `connect`, and use it in a `with` block.

    Attributes:
        mode: The server's choice: `fixed-gallery`, `paper` or `decision`.
        length: The length of a template.
        rows: The gallery's size at the last batch.
        setup: The cost of receiving the gallery and its later changes.
        ahead: The cost of `prepare`.
        online: The cost of the queries, with whatever was not prepared.
        terms: What the server of an enrolled gallery says of its model and key, as JSON.
    """

    def __init__(
        self, server: Link, dealer: Link, claim: str = "", kept: Path | None = None
    ) -> None:
        """`kept` is the file in which the masked gallery stays from one session to the next."""
        self._server, self._open, self._kept = server, False, kept
        self._blocks = _Blocks.read(kept) if kept else None
        self._tally = 0, 0
        self.rows, self.setup, self.ahead, self.online = 0, Cost(), Cost(), Cost()
        with closed_on_error(server, dealer):
            ticket, supply = dealer.receive(TICKET_WORDS), Supply(dealer, "client")
            dealer.close()  # its key is all that the client needs
            server.send(ticket)
            server.send_text(claim)
            mode, self.length = server.receive(2).tolist()
            self._expect(mode in range(len(protocols.MODES)) and 0 < self.length <= ring.MAX_LENGTH)
            self.mode: str = protocols.MODES[mode]
            self.terms = server.receive_text()
            if self.mode != "decision":
                ring.load_kernel()
            self._matcher = protocols.Matcher("client", server, supply, self.mode)
            self._announce(self.setup, 0)
        self._open = True

    def scores(self, queries: Tensor) -> Tensor:
        """The cosine of each query with each row. (Q, L) -> float32 (Q, N)."""
        if self.mode == "decision":
            raise BioveilError("This server reveals no scores. Ask for `decisions`.")
        return self._ask(queries)

    def decisions(self, queries: Tensor) -> Tensor:
        """Each query's best row, or -1 if that is below the server's threshold. (Q, L) -> (Q,)."""
        return _rows(self._labels(queries))

    def names(self, queries: Tensor) -> list[str | None]:
        """As `decisions`, but the name under which that row is enrolled, or None."""
        return [
            printable(label[protocols.ROW_BYTES :]) if label.any() else None
            for label in self._labels(queries)
        ]

    def prepare(self, queries: int = 1) -> None:
        """Let the dealer work ahead, for the next batch of decisions if it has this size."""
        self._check_decides()
        if not 0 < queries <= ring.MAX_ROWS:
            raise BioveilError(f"A batch has 1 to {ring.MAX_ROWS:,} queries, got {queries}.")
        with self._step():
            self._announce(self.ahead, protocols.PREPARE, queries)
            with self._charging(self.ahead):
                size = self._matcher.batch_sizes(self._gallery, queries)[0]
                self._matcher.prepare(self._gallery, size)
                self._receive_tally(self.ahead)

    def close(self) -> None:
        """End the session. Server and dealer end too, unless they keep running."""
        if self._open:
            self._open = False
            with suppress(PartyLost):  # every answer is in
                self._server.send([protocols.END])
            self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if not self._open:
            raise BioveilError("This session has ended. Start another.")

    def _check_decides(self) -> None:
        if self.mode != "decision":
            raise BioveilError(f"A server in the mode {self.mode} has no threshold. Use `scores`.")

    @contextmanager
    def _step(self) -> Iterator[None]:
        self._check_open()
        self._open = False
        with closed_on_error(self._server):
            yield
        self._open = True

    def _labels(self, queries: Tensor) -> Tensor:
        self._check_decides()
        return self._ask(queries)

    def _ask(self, queries: Tensor) -> Tensor:
        queries = ring.checked("The batch of queries", queries, self.length)
        with self._step():
            self._announce(self.online, len(queries))
            with self._charging(self.online):
                parts = torch.split(queries, self._matcher.batch_sizes(self._gallery, len(queries)))
                answers = torch.cat([self._answer(part) for part in parts])
                self._receive_tally(self.online)
        return answers

    def _answer(self, queries: Tensor) -> Tensor:
        decides = self.mode == "decision"
        if decides:
            encoded = ring.encode_narrow(queries)
        else:
            encoded = ring.encode(queries, ring.norms(queries))
        answer = self._matcher.answer(self._gallery, encoded)
        assert answer is not None
        if decides:
            rows, named = _rows(answer), answer[:, protocols.ROW_BYTES :].any(1)
            self._expect(bool(((rows >= named.long() - 1) & (rows < self.rows)).all()))
            return answer
        cosines = ring.decode(answer)
        if self.mode == "paper":
            cosines /= self._mantissas
        # Masks that fail to cancel leave numbers in the millions.
        self._expect(bool(cosines.abs().max() < 1.001))
        return cosines.clamp_(-1, 1).float()

    def _announce(self, cost: Cost, *words: int) -> None:
        """Say what comes next, and take in the gallery's changes since the last time."""
        with self._charging(cost):
            for word in words:
                self._server.send([word])
            rows = int(self._server.receive(1))  # or 0, if nothing has changed
        self._expect(bool(rows or self.rows))
        if not rows:
            return
        ring.check_shape("The server's gallery", (max(rows, 0), self.length))
        self.rows, self._matcher.prepared = rows, None
        with self._charging(self.setup):
            if self.mode == "paper":
                self._mantissas = self._server.receive(rows).view(torch.float64).frexp().mantissa
                zeros = torch.zeros((), dtype=torch.int64).expand(rows, self.length)
                self._gallery = protocols.Gallery(zeros, zeros[:, :0])
            else:
                self._receive_blocks()
            self._receive_tally(self.setup)

    def _receive_blocks(self) -> None:
        """Fetch those blocks of the masked gallery that we lack, and drop those that have gone."""
        server, old = self._server, self._blocks
        count, name_bytes = server.receive(2).tolist()
        self._expect(0 < count <= self.rows and 0 < self.rows * name_bytes <= MAX_FRAME)
        ids, sizes = server.receive(count, ID_WORDS), server.receive(count, dtype=torch.uint8)
        self._expect(int(sizes.sum()) == self.rows and name_bytes % 8 == 0)
        if old and old.ids.equal(ids):
            server.send(torch.zeros_like(sizes))
            self._gallery = protocols.Gallery(old.rows, old.names)
            return
        word = torch.int32 if self.mode == "decision" else torch.int64
        rows = empty((self.rows, self.length), word)
        new = _Blocks(ids, sizes, rows, empty((self.rows, name_bytes), torch.uint8))
        held, blocks = dict(old.split() if old else []), new.split()
        server.send(torch.tensor([name not in held for name, _ in blocks], dtype=torch.uint8))
        for name, parts in blocks:
            for place, part in enumerate(parts):
                if name in held:
                    self._expect(held[name][place].shape == part.shape)
                    part[:] = held[name][place]
                else:
                    part[:] = server.receive(*part.shape, dtype=part.dtype)
        self._blocks, self._gallery = new, protocols.Gallery(new.rows, new.names)
        if self._kept:
            new.write(self._kept)

    def _receive_tally(self, cost: Cost) -> None:
        nanoseconds, size = self._server.receive(2).tolist()
        cost.dealer_seconds += (nanoseconds - self._tally[0]) / 1e9
        cost.dealer_bytes += size - self._tally[1]
        self._tally = nanoseconds, size

    @contextmanager
    def _charging(self, cost: Cost) -> Iterator[None]:
        start, rounds, size = time.perf_counter(), self._server.rounds, self._server.bytes
        yield
        cost.seconds += time.perf_counter() - start
        cost.rounds += self._server.rounds - rounds
        cost.bytes += self._server.bytes - size

    def _expect(self, plausible: bool) -> None:
        if not plausible:
            raise PartyLost("server", "The server or the dealer sent impossible numbers.")


def _rows(labels: Tensor) -> Tensor:
    return labels.view(torch.int64)[:, 0] - 1


def connect(
    server: str,
    dealer: str,
    timeout: float = 60.0,
    certificate: str | Path | None = None,
    claim: str = "",
) -> Client:
    """Join the `bioveil party server` and `dealer` at these HOST:PORT.

    `timeout` bounds, in seconds, the wait for each to start and any later silence. `certificate`
    is a client's file from `bioveil party certificates`. `claim` narrows an enrolled gallery to
    the person of that name, which the server then learns. The masked gallery stays in the user's
    cache folder, so that the next session fetches only what has changed.
    """
    endpoint = Endpoint("client", [server, dealer], timeout, certificate)
    name = hashlib.sha256(server.encode()).hexdigest()[:32]
    kept = None if claim else platformdirs.user_cache_path("bioveil") / "sealed" / f"{name}.npz"
    to_dealer = endpoint.dial(dealer, "dealer")
    with closed_on_error(to_dealer):
        return Client(endpoint.dial(server, "server"), to_dealer, claim, kept)
