"""MOON and FedProc, which add a contrastive loss on the features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from bioveil.federated.algorithm import Upload
from bioveil.federated.algorithms.fedavg import FedAvg
from bioveil.federated.client import Batch, Client, Message, predict
from bioveil.nn.palm.predictor import supervised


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
        logits, features = predict(client.network, images, client.device)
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
