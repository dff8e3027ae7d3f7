"""FedAPEN (Qin et al., 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bioveil.federated.algorithm import Networks, Upload
from bioveil.federated.algorithms.adaptpfl import adapt_balance
from bioveil.federated.algorithms.fedavg import FedAvg
from bioveil.federated.client import Batch, Client, Message, State
from bioveil.nn.palm.decoupled import join_features
from bioveil.nn.palm.predictor import Prediction, supervised


def _mix_logits(private: Tensor, shared: Tensor, balance: Tensor) -> Tensor:
    return balance * private + (1 - balance) * shared


class _Ensemble(nn.Module):
    balance: Tensor
    branch_count = 2

    def __init__(self, private: nn.Module, shared: nn.Module) -> None:
        super().__init__()
        self.private, self.shared = private, shared
        self.register_buffer("balance", torch.tensor(0.5))

    def branches(self, images: Tensor) -> list[Prediction]:
        return [self.private(images), self.shared(images)]

    def forward(self, images: Tensor) -> Prediction:
        private, shared = self.branches(images)
        return Prediction(
            _mix_logits(private.logits, shared.logits, self.balance),
            join_features(private.features, shared.features, self.balance),
        )


@dataclass
class FedAPEN(FedAvg):
    """A private and a shared model teach each other. A learned λ weighs the private one's logits.

    Args:
        balance_epochs: Passes over the adaptation set that learn λ, each round.
        balance_lr: λ's learning rate.
    """

    balance_epochs: int = 10
    balance_lr: float = 1e-3
    revision, mean_by = 1, "clients"

    def __post_init__(self) -> None:
        self._require(0, "balance_epochs", "balance_lr")

    def network(self, networks: Networks) -> nn.Module:
        return _Ensemble(networks.predictor(), networks.predictor())

    def shared(self, client: Client) -> State:
        everything = super().shared(client)
        return {name: value for name, value in everything.items() if name.startswith("shared.")}

    def receive(self, client: Client, server: Message) -> None:
        super().receive(client, server)
        if client.trained:
            batches = client.images("adaptation").in_order(client.device)
            client.readings["lambda"] = adapt_balance(
                client.network, batches, _mix_logits, self.balance_epochs, self.balance_lr
            )

    def loss(self, client: Client, batch: Batch) -> Tensor:
        network: Any = client.network
        first, (private, _) = supervised(network.private, batch.inputs, batch.labels)
        second, (shared, _) = supervised(network.shared, batch.inputs, batch.labels)
        # Once for both: each model gets the gradient that its own loss would give it.
        loss = F.cross_entropy(_mix_logits(private, shared, network.balance), batch.labels)
        for pupil, peer in (private, shared), (shared, private):
            target = peer.detach().softmax(1)
            loss = loss + F.kl_div(pupil.log_softmax(1), target, reduction="batchmean")
        return loss + first + second

    def train(self, client: Client, server: Message) -> Message:
        client.memory.pop("optimizer", None)  # the source makes new ones each round
        client.descend(partial(self.loss, client), apart=list(client.network.children()))
        return {"model": self.shared(client)}

    def aggregate(self, server: Message, uploads: Sequence[Upload], clients: int) -> Message:
        return super().aggregate(server, [upload._replace(size=1) for upload in uploads], clients)
