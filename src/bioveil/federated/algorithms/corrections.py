"""FedProx and SCAFFOLD, which keep a client's steps from drifting away from the others'."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bioveil.errors import BioveilError
from bioveil.federated.algorithm import Upload
from bioveil.federated.algorithms.fedavg import FedAvg
from bioveil.federated.client import Batch, Client, Message


@dataclass
class FedProx(FedAvg):
    """Li et al., 2020: FedAvg with (μ/2)·‖θk − θ‖² added to the loss.

    Args:
        mu: The weight of the proximal term.
    """

    mu: float = 0.01

    def __post_init__(self) -> None:
        self._require(0, "mu")

    def train(self, client: Client, server: Message) -> Message:
        anchor = client.on_device(server["model"])

        def loss(batch: Batch) -> Tensor:
            parameters = client.network.named_parameters()
            squares = [
                (p - anchor[name]).square().sum() for name, p in parameters if name in anchor
            ]
            return self.loss(client, batch) + self.mu / 2 * torch.stack(squares).sum()

        client.descend(loss)
        return {"model": self.shared(client)}


class Scaffold(FedAvg):
    """Steps with g − ck + c, where ck and c estimate the client's and the mean gradient.

    The variates follow the second rule of Karimireddy et al. (2020), which holds for plain SGD
    only. So it takes no momentum, and steps by lr / (1 − momentum), as far as the other algorithms
    do on a steady gradient.
    """

    mean_by = "clients"

    def start(self, client: Client) -> Message:
        if not client.settings.lr:
            raise BioveilError("SCAFFOLD divides by the learning rate: --model.lr cannot be 0.")
        if client.settings.optimizer != "sgd":
            raise BioveilError("SCAFFOLD's rule holds for SGD only: set --model.optimizer sgd.")
        parameters, shared = client.network.named_parameters(), self.shared(client)
        zeros = {name: torch.zeros_like(value) for name, value in parameters if name in shared}
        return super().start(client) | {"variate": zeros}

    def train(self, client: Client, server: Message) -> Message:
        start, mean = client.on_device(server["model"]), client.on_device(server["variate"])
        local = client.memory.get("variate") or {n: torch.zeros_like(c) for n, c in mean.items()}
        lr = client.lr / (1 - client.settings.momentum)
        optimizer = torch.optim.SGD(
            client.network.parameters(), lr, weight_decay=client.settings.weight_decay
        )
        correction = {name: mean[name] - local[name] for name in mean}
        steps = client.descend(partial(self.loss, client), optimizer, correction)
        model = self.shared(client)
        change = {name: (start[name] - model[name]) / (steps * lr) - mean[name] for name in mean}
        client.memory["variate"] = {name: local[name] + change[name] for name in mean}
        return {"model": model, "variate": change}

    def aggregate(self, server: Message, uploads: Sequence[Upload], clients: int) -> Message:
        variate = {
            name: value + sum(upload.message["variate"][name] for upload in uploads) / clients
            for name, value in server["variate"].items()
        }
        # The variates correct towards the plain mean of the clients, so the models follow it.
        equal = [upload._replace(size=1) for upload in uploads]
        return super().aggregate(server, equal, clients) | {"variate": variate}
