"""How a round's messages travel between the clients and the server."""

import io
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from bioveil.errors import BioveilError
from bioveil.federated import extras
from bioveil.federated.algorithm import Algorithm, Upload
from bioveil.federated.client import Message, Settings

T = TypeVar("T")


class Transport:
    """A simulation's: clients are spread over the ranks, and each rank plays the server too.

    With no process group there is one rank. `bioveil.sites` has the transport of a real site.

    Attributes:
        secret: The key of the clients' noise. Without one, the run's seed stands in.
    """

    secret: bytes | None = None

    def place(self, client: int) -> int:
        """Of a client that is held here, among all of the federation's."""
        return client

    def start(self, untrained: Message) -> Message:
        """The server's first message, given the one that the first client here would make."""
        return untrained

    def choose(self, done: int, drawn: list[int]) -> list[int]:
        """The clients here that train in the round after `done` others."""
        return drawn

    def exchange(
        self,
        algorithm: Algorithm,
        settings: Settings,
        done: int,
        server: Message,
        uploads: Sequence[Upload],
        clients: int,
    ) -> Message:
        """Send the uploads, and return the sections of the server's message that change."""
        if settings.secure_aggregation:
            extras.require_flower("--model.secure_aggregation")
            from bioveil.federated import secure_sum

            uploads = secure_sum.in_one_process(algorithm, server, uploads, done)
        return algorithm.aggregate(server, uploads, clients)

    def defences(self, of_the_run: list[str]) -> list[str]:
        """What has kept the updates private. A real site knows of its other runs too."""
        return of_the_run

    def is_late(self) -> bool:
        """Whether the client here has joined a federation that had finished."""
        return False

    def owns(self, client: int) -> bool:
        return _size() == 1 or client % _size() == dist.get_rank()

    def collect(
        self, clients: Sequence[int], work: Callable[[int], T], device: torch.device
    ) -> list[T]:
        """Each rank works for its own clients, and every rank gets all results, in that order.

        A result is tensors on the host and plain data. A `BioveilError` is raised on every rank,
        so that none is left waiting.
        """
        outcomes: dict[int, dict[str, Any]] = {}
        for client in filter(self.owns, clients):
            try:
                outcomes[client] = {"result": work(client)}
            except BioveilError as error:
                outcomes[client] = {"error": str(error)}
                break
        results = []
        for client in clients:
            outcome = _broadcast(outcomes.pop(client, {}), client, device)
            if "error" in outcome:
                raise BioveilError(outcome["error"])
            results.append(outcome["result"])
        return results


def _size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _broadcast(content: dict[str, Any], client: int, device: torch.device) -> dict[str, Any]:
    """torch's own `broadcast_object_list` would unpickle anything."""
    if _size() == 1:
        return content
    source, buffer = client % _size(), io.BytesIO()
    torch.save(content, buffer)
    length = torch.tensor(buffer.tell(), device=device)
    dist.broadcast(length, source)
    if source == dist.get_rank():
        dist.broadcast(torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).to(device), source)
        return content
    payload = torch.empty(int(length), dtype=torch.uint8, device=device)
    dist.broadcast(payload, source)
    received: dict[str, Any] = torch.load(io.BytesIO(payload.cpu().numpy().data), weights_only=True)
    return received
