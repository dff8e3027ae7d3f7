"""FedAvg (McMahan et al., 2017), and the rows that change what it shares, its loss or its steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from bioveil.errors import BioveilError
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


@dataclass
class Moon(FedAvg):
    """Draws features towards the global model's, and away from the client's previous model's.

    It follows Li, He and Song (2021), on the pooled features.

    Args:
        mu: The weight of the contrastive loss.
        temperature: Divides the cosines.
    """

    mu: float = 1.0
    temperature: float = 0.5

    def __post_init__(self) -> None:
        self._require(0, "mu")
        self._require(1e-3, "temperature")

    def train(self, client: Client, server: Message) -> Message:
        previous = client.memory.get("previous", server["model"])
        positive, negative = client.frozen(server["model"]), client.frozen(previous)

        def loss(batch: Batch) -> Tensor:
            entropy, (_, features) = supervised(client.network, batch.inputs, batch.labels)
            others = torch.stack([net(batch.inputs).features for net in (positive, negative)], 1)
            cosines = F.cosine_similarity(features[:, None], others, dim=2)
            contrast = F.cross_entropy(cosines / self.temperature, torch.zeros_like(batch.labels))
            return entropy + self.mu * contrast

        client.descend(loss)
        client.memory["previous"] = dict(client.network.state_dict())
        return {"model": self.shared(client)}


@dataclass
class FedProc(FedAvg):
    """α·InfoNCE(features, global class means) + (1 − α)·CE, with α = 1 − round / rounds.

    Round 1 has no class means yet, and trains on CE alone. The temperature and the projection
    head are those of Mu et al. (2023).

    Args:
        temperature: Divides the cosines.
    """

    temperature: float = 1.0
    keeps_heads, revision, projection = False, 1, 256
    also_sends: ClassVar = {"prototypes": "a template of each of the site's palms"}

    def __post_init__(self) -> None:
        self._require(1e-3, "temperature")

    def train(self, client: Client, server: Message) -> Message:
        prototypes = client.on_device(server.get("prototypes", {}))
        alpha = 1 - client.round / client.settings.rounds

        def loss(batch: Batch) -> Tensor:
            entropy, (_, features) = supervised(client.network, batch.inputs, batch.labels)
            if not prototypes:
                return entropy
            means, known = prototypes["means"], prototypes["known"]
            scores = F.normalize(features) @ F.normalize(means).T / self.temperature
            # A palm that no client has reported yet is neither target nor rival.
            targets = batch.labels.masked_fill(~known[batch.labels], -1)
            scores = scores.float().masked_fill(~known, -1e9)
            contrast = F.cross_entropy(scores, targets, ignore_index=-1, reduction="none").mean()
            return alpha * contrast + (1 - alpha) * entropy

        client.descend(loss)
        images = client.images("train")
        logits, features = images.predicted(client.network, client.device)
        members = F.one_hot(images.labels, logits.shape[1]).T.to(features)
        totals = {"sums": members @ features, "counts": members.sum(1)}
        return {"model": self.shared(client), "prototypes": totals}

    def aggregate(self, server: Message, uploads: Sequence[Upload], clients: int) -> Message:
        sent = [upload.message["prototypes"] for upload in uploads]
        sums = torch.stack([totals["sums"] for totals in sent]).sum(0)
        counts = torch.stack([totals["counts"] for totals in sent]).sum(0)
        means, known = sums / counts.clamp(min=1)[:, None], counts > 0
        if earlier := server.get("prototypes"):
            means, known = means.where(known[:, None], earlier["means"]), known | earlier["known"]
        prototypes = {"means": means, "known": known}
        return super().aggregate(server, uploads, clients) | {"prototypes": prototypes}
