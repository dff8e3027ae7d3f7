"""Links between the parties. A frame is a count and that many little-endian integers.

The receiver knows the size of each frame beforehand, and reads none of another size.

CrypTen's own transport, gloo, does not serve here: it takes torch's default process group from
DDP, opens ports of its own choice, and its `reduce` shows parts of the sum to the other party.
"""

import math
import select
import socket
import ssl
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import Tensor

from bioveil.errors import BioveilError

ROLES = "server", "client", "dealer"
MAX_FRAME = 1 << 26  # bytes
_MAX_TEXT = 1 << 16
_HEADER = struct.Struct("<q")
_WOULD_BLOCK = BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError
_REFUSED = ~len(ROLES)  # in place of a count, as ~role is for a party that was lost


class PartyLost(BioveilError):
    """`role` has left, fallen silent or never come."""

    def __init__(self, role: str, message: str) -> None:
        super().__init__(message)
        self.role = role


class Refusal(PartyLost):
    """`role` is sent away, and is told this message."""


class Link:
    """A connection to `peer` that counts its rounds, its `bytes` both ways, and those `sent`.

    A round is one flight of messages: a change of direction, or one exchange. `name` is the one
    in the peer's certificate. Callers on plain links cannot be told apart, and share one name.
    """

    def __init__(self, connection: socket.socket, peer: str, timeout: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        self.connection, self.peer, self.timeout = connection, peer, timeout
        self.name = "this machine"
        self.rounds = self.bytes = self.sent = 0
        self._direction = ""

    def send(self, words: Tensor | Sequence[int]) -> None:
        self._turn("out")
        self._transfer([torch.as_tensor(words)], [])

    def receive(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        self.expect(min(shape) >= 0 and math.prod(shape) * dtype.itemsize <= MAX_FRAME)
        self._turn("in")
        words = empty(shape, dtype)
        self._transfer([], [words])
        return words

    def exchange(self, *tensors: Tensor) -> list[Tensor]:
        """Swap tensors of equal shapes. Were both sides to send first, full buffers would jam."""
        self.rounds, self._direction = self.rounds + 1, ""
        received = [empty(tensor.shape, tensor.dtype) for tensor in tensors]
        self._transfer(tensors, received)
        return received

    def send_text(self, text: str) -> None:
        encoded = np.frombuffer(bytearray(text.encode(errors="replace")), np.uint8)
        self.send([len(encoded)])
        self.send(torch.from_numpy(encoded))

    def receive_text(self) -> str:
        size = int(self.receive(1))
        self.expect(size <= _MAX_TEXT)
        return printable(self.receive(size, dtype=torch.uint8))

    def expect(self, plausible: bool) -> None:
        if not plausible:
            raise PartyLost(self.peer, f"The {self.peer} does not follow bioveil's protocol.")

    def explain(self, error: PartyLost) -> None:
        """Tell the peer, if it still listens, why it is refused or which party was lost."""
        self.timeout = 0
        with suppress(OSError, PartyLost):
            if error.role != self.peer:
                self.connection.send(_HEADER.pack(~ROLES.index(error.role)))
            elif isinstance(error, Refusal):
                self.connection.send(_HEADER.pack(_REFUSED))
                self.send_text(str(error))

    def close(self) -> None:
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        self.connection.close()

    def _turn(self, direction: str) -> None:
        self.rounds += direction != self._direction
        self._direction = direction

    def _transfer(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """Both ways in one thread, since a TLS connection cannot be used from two."""
        unsent, buffers = deque(_frames(outgoing)), self._buffers(incoming)
        unfilled = next(buffers, None)
        self.bytes += sum(_HEADER.size + frame.nbytes for frame in (*outgoing, *incoming))
        self.sent += sum(_HEADER.size + frame.nbytes for frame in outgoing)
        try:
            while unsent or unfilled:
                moved = 0
                with suppress(*_WOULD_BLOCK):
                    if unsent:
                        moved = self.connection.send(unsent[0])
                        unsent[0] = unsent[0][moved:]
                        if not unsent[0]:
                            unsent.popleft()
                with suppress(*_WOULD_BLOCK):
                    if unfilled:
                        moved = self.connection.recv_into(unfilled)
                        if not moved:
                            raise ConnectionResetError
                        unfilled = unfilled[moved:] or next(buffers, None)
                if not moved:
                    self._wait(select.POLLOUT * bool(unsent) | select.POLLIN * bool(unfilled))
        except OSError as error:
            if unsent and self.timeout:
                with suppress(OSError, struct.error):  # it may have said why it left
                    self._check_for_farewell(*_HEADER.unpack(self.connection.recv(_HEADER.size)))
            message = f"The {self.peer} left before the session ended. See its output."
            raise PartyLost(self.peer, message) from error

    def _buffers(self, incoming: Sequence[Tensor]) -> Iterator[memoryview]:
        for words in incoming:
            header = bytearray(_HEADER.size)
            yield memoryview(header)
            (count,) = _HEADER.unpack(header)
            self._check_for_farewell(count)
            self.expect(count == words.numel())
            if count:
                yield _bytes(words)

    def _check_for_farewell(self, count: int) -> None:
        if count == _REFUSED and self.peer != "client":
            raise Refusal("client", self.receive_text())
        if _REFUSED < count < 0:
            lost = ROLES[~count]
            raise PartyLost(lost, f"The {self.peer} lost the {lost}. See the {lost}'s output.")

    def _wait(self, events: int) -> None:
        poll = select.poll()
        poll.register(self.connection, events)
        if not poll.poll(1000 * self.timeout):
            silent = f"The {self.peer} was silent for {self.timeout:g} s."
            raise PartyLost(self.peer, f"{silent} Check the other parties, or raise the timeout.")


def printable(text: Tensor) -> str:
    """Another party's UTF-8, without anything that could steer a terminal."""
    return "".join(filter(str.isprintable, text.numpy().tobytes().decode(errors="replace")))


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An unfilled tensor from numpy, which asks for huge pages and so is filled faster."""
    return torch.from_numpy(np.empty(shape, str(dtype).removeprefix("torch.")))


def _frames(tensors: Sequence[Tensor]) -> Iterator[memoryview]:
    for words in tensors:
        header, body = _HEADER.pack(words.numel()), _bytes(words.contiguous())
        # One packet for a small frame, and no copy of a large one.
        small = len(body) < 1 << 16
        yield from [memoryview(header + body)] if small else [memoryview(header), body]


def _bytes(words: Tensor) -> memoryview:
    return words.numpy().reshape(-1).view(np.uint8).data


@contextmanager
def closed_on_error(*links: Link) -> Iterator[None]:
    """A step that fails halfway leaves the parties out of step, so it ends the session."""
    try:
        yield
    except BaseException as error:
        for link in links:
            if isinstance(error, PartyLost):
                link.explain(error)
            link.close()
        raise
