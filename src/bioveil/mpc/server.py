"""The server: it holds the gallery, and chooses what each client may learn."""

import hashlib
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import platformdirs
import torch
from torch import Tensor

from bioveil import files
from bioveil.errors import BioveilError
from bioveil.mpc import protocols, ring
from bioveil.mpc.dealing import TICKET_WORDS, Kind, Request, Supply
from bioveil.mpc.link import Link, Refusal, closed_on_error
from bioveil.mpc.templates import Blocks, Source
from bioveil.names import folded

# Fewer than the audit's bisection needs to copy a template of 512 numbers.
QUERIES_A_DAY = 1000
_HOUR, _DAY = 3600, 86_400
_LEDGER_FORMAT = 1


class Ledger:
    """What outlasts a restart of the server of this `gallery`: its secret, and who asked when.

    `hourly` is each client's most queries in any hour, in place of QUERIES_A_DAY.
    """

    def __init__(self, gallery: Path, hourly: int | None = None) -> None:
        self._limit, self._seconds = (hourly, _HOUR) if hourly else (QUERIES_A_DAY, _DAY)
        self.allowance = f"{self._limit:,} queries {'an hour' if hourly else 'a day'}"
        name = hashlib.sha256(bytes(gallery.resolve())).hexdigest()[:32]
        self.path = platformdirs.user_data_path("bioveil") / "servers" / f"{name}.db"
        files.make_folder(self.path.parent)
        self.path.touch(0o600)
        with self._opened() as db:
            db.execute("CREATE TABLE IF NOT EXISTS server (format INTEGER, secret BLOB)")
            db.execute("CREATE TABLE IF NOT EXISTS asked (client TEXT, time REAL, queries INTEGER)")
            stored = db.execute("SELECT format, secret FROM server").fetchone()
            if stored is None:
                stored = _LEDGER_FORMAT, secrets.token_bytes(32)
                db.execute("INSERT INTO server VALUES (?, ?)", stored)
        files.check_format(self.path, stored[0], _LEDGER_FORMAT)
        self.secret: bytes = stored[1]

    def charge(self, client: str, queries: int) -> None:
        """Count these queries, or refuse them all."""
        now = time.time()
        with self._opened() as db:
            db.execute("DELETE FROM asked WHERE time <= ?", [now - _DAY])
            recent = "SELECT TOTAL(queries) FROM asked WHERE client = ? AND time > ?"
            (spent,) = db.execute(recent, [client, now - self._seconds]).fetchone()
            left = max(0, self._limit - int(spent))
            if queries > left:
                raise Refusal(
                    "client",
                    f"The server allows {client} {self.allowance}, and {left:,} are left. Ask "
                    "again later, or have its --max-queries raised.",
                )
            db.execute("INSERT INTO asked VALUES (?, ?, ?)", [client, now, queries])

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=60)) as db, db:
                db.execute("BEGIN IMMEDIATE")
                yield db
        except sqlite3.Error as error:
            raise BioveilError(
                f"Cannot count queries in {self.path}: {error}. Make room on its disk, or if it "
                "is damaged, delete it."
            ) from error


class Edition(NamedTuple):
    """The gallery as it is served at one moment. Every session shares it, and none changes it."""

    blocks: Blocks
    norms: Tensor
    terms: str
    threshold: float
    claim_threshold: float
    people: dict[str, tuple[int, str]]  # each one's row and name, by the folded name


class Server:
    """Serves sessions, which may run side by side in threads.

    Args:
        threshold: Of the mode `decision`. Default: the gallery's own, set anew at each change.
        ledger: Without one, queries are not limited, and the gallery's masks end with the server.
        say: Hears of changes to the gallery.
    """

    def __init__(
        self,
        source: Source,
        mode: str,
        threshold: float | None = None,
        ledger: Ledger | None = None,
        say: Callable[[str], object] = str,
    ) -> None:
        protocols.check_mode(mode, threshold)
        self.mode, self.ledger = mode, ledger
        self._source, self._threshold, self._say = source, threshold, say
        self._secret = ledger.secret if ledger else secrets.token_bytes(32)
        self._reading, self._stamp = threading.Lock(), source.stamp()
        self._edition: Edition | None = self._read()

    def serve(self, client: Link, dealer: Link) -> int:
        """One session, under masks of its own. Returns how many queries it answered."""
        with closed_on_error(client, dealer):
            answered = _Session(self, client, dealer).run()
        client.close()
        dealer.close()
        return answered

    def edition(self, claim: str = "") -> Edition:
        """The gallery as it is now, or only the claimed person's row."""
        with self._reading:
            stamp = self._source.stamp()
            if stamp != self._stamp or self._edition is None:
                # What was read before may hold someone who has since been revoked.
                self._stamp, self._edition = stamp, None
                try:
                    self._edition = self._read()
                except BioveilError as error:
                    self._say(str(error))
                    message = "The server has no one to match against. See its output."
                    raise Refusal("client", message) from error
            edition = self._edition
        if not claim:
            return edition
        if folded(claim) not in edition.people:
            raise Refusal("client", f"No {claim} is enrolled at the server.")
        row, name = edition.people[folded(claim)]
        blocks = Blocks(edition.blocks.rows[row : row + 1], [name], self._secret + b"claim")
        return edition._replace(blocks=blocks, threshold=edition.claim_threshold)

    def _read(self) -> Edition:
        enrolled = self._source.read()
        templates, names = enrolled.templates, enrolled.names
        threshold = claim_threshold = self._threshold or 0.0
        if self.mode == "decision" and self._threshold is None:
            threshold = enrolled.calibrated(claimed=False)
            claim_threshold = enrolled.calibrated(claimed=True) if names else threshold
            self._say(f"The threshold for these {len(templates):,} is {threshold:.4f}.")
        norms = ring.norms(templates)
        # `paper` takes out only a power of two, so that any range of C fits the fixed point.
        divisors = norms / norms.frexp().mantissa if self.mode == "paper" else norms
        rows = ring.encode(templates, divisors, narrow=self.mode == "decision")
        people = {folded(name): (row, name) for row, name in enumerate(names)}
        blocks = Blocks(rows, names, self._secret)
        return Edition(blocks, norms, enrolled.terms, threshold, claim_threshold, people)


class _Session:
    """Between two batches it holds no gallery, so an idle client keeps no old one in memory."""

    def __init__(self, server: Server, client: Link, dealer: Link) -> None:
        self._server, self._client, self._dealer = server, client, dealer
        ticket, self._claim = client.receive(TICKET_WORDS), client.receive_text()
        client.expect(bool(ticket.any()))
        dealer.send(ticket)
        self._supply, self._digest = Supply(dealer, "server"), b""
        self._matcher = protocols.Matcher("server", client, self._supply, server.mode)
        edition = server.edition(self._claim)
        self._length, self._terms = edition.blocks.rows.shape[1], edition.terms
        client.send([protocols.MODES.index(server.mode), self._length])
        client.send_text(self._terms)

    def run(self) -> int:
        client, answered = self._client, 0
        while (count := int(client.receive(1))) != protocols.END:
            ahead = count == protocols.PREPARE and self._server.mode == "decision"
            if ahead:
                count = int(client.receive(1))
            client.expect(ahead <= count <= ring.MAX_ROWS)
            self._serve_batch(count, ahead)
            answered += 0 if ahead else count
        self._dealer.send(Request(Kind.END))
        return answered

    def _serve_batch(self, count: int, ahead: bool) -> None:
        ledger = self._server.ledger
        if ledger and count and not ahead:  # first, so that a client gains nothing by hanging up
            ledger.charge(self._client.name, count)
        gallery = self._send_changes()
        if not count:
            self._dealer.send(Request(Kind.WAIT))  # or the dealer would time out meanwhile
        sizes = self._matcher.batch_sizes(gallery, count)
        if ahead:
            self._matcher.prepare(gallery, sizes[0])
        else:
            for size in sizes:
                self._matcher.answer(gallery, gallery.rows.new_zeros(size, self._length))
        self._client.send([self._supply.nanoseconds, self._dealer.bytes])

    def _send_changes(self) -> protocols.Gallery:
        """Bring the client and the dealer up to date. Returns the gallery that they then have."""
        client, edition = self._client, self._server.edition(self._claim)
        blocks = edition.blocks
        if (edition.terms, blocks.rows.shape[1]) != (self._terms, self._length):
            raise Refusal("client", "The server's gallery has a new key or model. Ask again.")
        if blocks.digest == self._digest:
            client.send([0])
        else:
            self._digest, self._matcher.prepared = blocks.digest, None
            client.send([len(blocks.rows)])
            if self._server.mode == "paper":
                client.send(edition.norms.view(torch.int64))
            else:
                self._send_blocks(blocks)
        return protocols.Gallery(blocks.rows, blocks.names, edition.threshold)

    def _send_blocks(self, blocks: Blocks) -> None:
        """List them all, and send those that the client lacks."""
        client, count = self._client, len(blocks.ids)
        client.send([count, blocks.names.shape[1]])
        client.send(blocks.ids)
        client.send(blocks.sizes.to(torch.uint8))
        self._supply.register(blocks.request, blocks.keys, blocks.sizes)
        for block in client.receive(count, dtype=torch.uint8).nonzero()[:, 0].tolist():
            for masked in blocks.masked(block):
                client.send(masked)
