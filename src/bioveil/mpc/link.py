"""Links between the parties. A frame is a count and that many little-endian integers.

The receiver knows the size of each frame beforehand, and reads none of another size. A negative
count is a farewell: that many bytes follow, which say why the session has ended.

CrypTen's own transport, gloo, does not serve here: it takes torch's default process group from
DDP, opens ports of its own choice, and its `reduce` shows parts of the sum to the other party.
"""

import math
import select
import socket
import ssl
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from bioveil.errors import BioveilError

ROLES = "server", "client", "dealer"
MAX_FRAME = 1 << 26  # bytes
_MAX_TEXT = 1 << 16
_HEADER = struct.Struct("<q")
_WOULD_BLOCK = BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError


class LinkError(BioveilError):
    """A party has left, fallen silent or been refused. The others are told this message."""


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

    def send(self, *frames: Tensor | Sequence[int]) -> None:
        self._turn("out")
        self._transfer([torch.as_tensor(frame) for frame in frames], [])

    def receive(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        self.expect(min(shape) >= 0 and math.prod(shape) * dtype.itemsize <= MAX_FRAME)
        self._turn("in")
        words = empty(shape, dtype)
        self._transfer([], [words])
        return words

    def receive_like(self, tensor: Tensor) -> Tensor:
        return self.receive(*tensor.shape, dtype=tensor.dtype)

    def exchange(self, *tensors: Tensor) -> list[Tensor]:
        """Swap tensors of equal shapes. Were both sides to send first, full buffers would jam."""
        self.rounds, self._direction = self.rounds + 1, ""
        received = [empty(tensor.shape, tensor.dtype) for tensor in tensors]
        self._transfer(tensors, received)
        return received

    def send_text(self, text: str) -> None:
        encoded = list(text.encode(errors="replace"))
        self.send([len(encoded)], torch.tensor(encoded, dtype=torch.uint8))

    def receive_text(self) -> str:
        size = int(self.receive(1))
        self.expect(size <= _MAX_TEXT)
        return printable(self.receive(size, dtype=torch.uint8))

    def expect(self, plausible: bool) -> None:
        if not plausible:
            raise LinkError(f"The {self.peer} does not follow bioveil's protocol.")

    def close(self, farewell: str = "") -> None:
        text = farewell.encode(errors="replace")
        with suppress(OSError):
            if text:
                self.connection.send(_HEADER.pack(-len(text)) + text)
            self.connection.shutdown(socket.SHUT_RDWR)
        self.connection.close()

    def _turn(self, direction: str) -> None:
        self.rounds += direction != self._direction
        self._direction = direction

    def _transfer(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """Both ways in one thread, since a TLS connection cannot be used from two."""
        frames = [(_HEADER.pack(words.numel()), _bytes(words.contiguous())) for words in outgoing]
        unsent, buffers = memoryview(b"".join(chain(*frames))), self._buffers(incoming)
        unfilled = next(buffers, None)
        self.sent += len(unsent)
        self.bytes += len(unsent) + sum(_HEADER.size + words.nbytes for words in incoming)
        while unsent or unfilled:
            sent, filled = self._send_some(unsent) if unsent else 0, 0
            unsent = unsent[sent:]
            if unfilled:
                filled = self._receive_some(unfilled)
                unfilled = unfilled[filled:] or next(buffers, None)
            if not (sent or filled):
                self._wait(select.POLLOUT * bool(unsent) | select.POLLIN * bool(unfilled))

    def _receive_some(self, unfilled: memoryview) -> int:
        try:
            count = self.connection.recv_into(unfilled)
            if not count:
                raise ConnectionResetError("it hung up")
            return count
        except _WOULD_BLOCK:
            return 0
        except OSError as error:
            raise LinkError(f"The {self.peer} left too early. See its output.") from error

    def _send_some(self, unsent: memoryview) -> int:
        """A failure is left to the next read, which may find the peer's farewell."""
        try:
            return self.connection.send(unsent)
        except OSError as error:
            return 0 if isinstance(error, _WOULD_BLOCK) else len(unsent)

    def _buffers(self, incoming: Sequence[Tensor]) -> Iterator[memoryview]:
        for words in incoming:
            header = bytearray(_HEADER.size)
            yield memoryview(header)
            (count,) = _HEADER.unpack(header)
            if -_MAX_TEXT < count < 0:
                farewell = empty([-count], torch.uint8)
                yield _bytes(farewell)
                raise LinkError(f"The {self.peer} ended the session. {printable(farewell)}")
            self.expect(count == words.numel())
            if count:
                yield _bytes(words)

    def _wait(self, events: int) -> None:
        poll = select.poll()
        poll.register(self.connection, events)
        if not poll.poll(1000 * self.timeout):
            silent = f"The {self.peer} was silent for {self.timeout:g} s."
            raise LinkError(f"{silent} Check the other parties, or raise the timeout.")


def printable(text: Tensor) -> str:
    """Another party's UTF-8, without anything that could steer a terminal."""
    return "".join(filter(str.isprintable, text.numpy().tobytes().decode(errors="replace")))


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An unfilled tensor from numpy, which asks for huge pages and so is filled faster."""
    return torch.from_numpy(np.empty(shape, str(dtype).removeprefix("torch.")))


def _bytes(words: Tensor) -> memoryview:
    return words.numpy().reshape(-1).view(np.uint8).data


@contextmanager
def closed_on_error(*links: Link) -> Iterator[None]:
    """A step that fails halfway leaves the parties out of step, so it ends the session."""
    try:
        yield
    except BaseException as error:
        for link in links:
            link.close(str(error) if isinstance(error, LinkError) else "")
        raise
