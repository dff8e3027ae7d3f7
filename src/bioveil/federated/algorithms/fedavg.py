"""FedAvg (McMahan et al., 2017), and the rows that differ from it in what they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor

from bioveil.federated.algorithm import Algorithm, MeanBy, Upload, average
from bioveil.federated.client import Batch, Client, Message, State, only_trainable, overwrite
from bioveil.nn.palm.predictor import in_head, supervised


class FedAvg(Algorithm):
    """Clients start from the global model, which is their mean, weighted by their images."""

    keeps_heads = True
    mean_by: ClassVar[MeanBy] = "images"

    def shared(self, client: Client) -> State:
        """The client's tensors that travel."""
        network, settings = client.network, client.settings
        local = settings.batch_norm == "local"
        tensors = network.named_parameters() if local else network.state_dict().items()
        return {
            name: value.detach()
            for name, value in tensors
            if value.is_floating_point() and not (settings.private_heads and in_head(name))
        }

    def loss(self, client: Client, batch: Batch) -> Tensor:
        return supervised(client.network, batch.inputs, batch.labels)[0]

    def start(self, client: Client) -> Message:
        return {"model": self.shared(client)}

    def receive(self, client: Client, server: Message) -> None:
        overwrite(client.network, server["model"])

    def train(self, client: Client, server: Message) -> Message:
        client.descend(partial(self.loss, client))
        return {"model": self.shared(client)}

    def aggregate(self, server: Message, uploads: Sequence[Upload], clients: int) -> Message:
        models = [upload.message["model"] for upload in uploads]
        return {"model": average(models, [upload.size for upload in uploads])}


class Local(FedAvg):
    """The lower reference: each client trains alone, and sends nothing."""

    def shared(self, client: Client) -> State:
        return {}


class Centralised(FedAvg):
    """The upper reference: one model trains on all clients' images."""

    pooled = True
    simulation_only = "it needs every site's images in one place"

    def shared(self, client: Client) -> State:
        # The other clients never train, so they have no BatchNorm statistics of their own.
        state = client.network.state_dict()
        return {name: value for name, value in state.items() if value.is_floating_point()}


class FedPer(FedAvg):
    """Arivazhagan et al., 2019: only the body is averaged, whatever `private_heads` says."""

    def shared(self, client: Client) -> State:
        return {name: value for name, value in super().shared(client).items() if not in_head(name)}


@dataclass
class FedRep(FedPer):
    """Collins et al., 2021: a round trains the head alone, and then the body alone.

    Args:
        head_epochs: The head's passes over the images. The body takes `local_epochs`.
    """

    head_epochs: int = 1

    def __post_init__(self) -> None:
        self._require(1, "head_epochs")

    def train(self, client: Client, server: Message) -> Message:
        names = {name for name, _ in client.network.named_parameters()}
        head = set(filter(in_head, names))
        for part, epochs in (head, self.head_epochs), (names - head, None):
            with only_trainable(client.network, part):
                client.descend(partial(self.loss, client), epochs=epochs)
        return {"model": self.shared(client)}
