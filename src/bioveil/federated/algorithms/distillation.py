"""FedAPEN, FedML and FedFed, in which clients also learn from other models' outputs.

B batch, H and W height and width.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from bioveil.errors import BioveilError
from bioveil.federated.algorithm import Algorithm, Networks, Upload, average
from bioveil.federated.algorithms.adaptpfl import adapt_balance
from bioveil.federated.algorithms.fedavg import FedAvg
from bioveil.federated.client import Batch, Client, Message, State, overwrite
from bioveil.nn.optim import SGDWithAdam
from bioveil.nn.palm.decoupled import join_features
from bioveil.nn.palm.predictor import Prediction, supervised

_Normal = Callable[[Tensor], Tensor]
_VAE_LR = 1e-3
_POOL = "features of "
_SECOND_NOISE = 1.25  # the source's second copy has σ = 0.25 where its first has 0.2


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

    It follows Qin et al. (2023).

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


@dataclass
class FedML(Algorithm):
    """Clients keep their models, and exchange unit embeddings of a public set.

    It approximates Shao et al. (2024), from their abstract alone.

    Args:
        instance: The weight of 1 − cos(own embedding, the clients' mean embedding).
        relation: The weight of the mean squared gap between the two cosine matrices of a batch.
    """

    instance: float = 1.0
    relation: float = 1.0
    caveat = "an approximation of FedML"
    keeps_heads = True
    simulation_only = "it needs one public set that all clients share"

    def __post_init__(self) -> None:
        self._require(0, "instance", "relation")

    def start(self, client: Client) -> Message:
        if len(client.images("public")) < 2:
            raise BioveilError("FedML needs a public set. Raise --data.public_palms.")
        return {}

    def receive(self, client: Client, server: Message) -> None:
        """The models stay as they are: the message only enters the loss."""

    def train(self, client: Client, server: Message) -> Message:
        public, consensus = client.images("public"), client.on_device(server.get("public", {}))

        def loss(batch: Batch) -> Tensor:
            entropy = supervised(client.network, batch.inputs, batch.labels)[0]
            if not consensus:
                return entropy
            with torch.autocast(client.device.type, enabled=False):
                drawn = next(client.batches("public"))
            embedded = F.normalize(client.network(drawn.inputs).features)
            agreed = F.normalize(consensus["embeddings"][drawn.indices])
            instance = 1 - (embedded * agreed).sum(1).mean()
            relation = F.mse_loss(embedded @ embedded.T, agreed @ agreed.T)
            return entropy + self.instance * instance + self.relation * relation

        client.descend(loss)
        features = public.predicted(client.network, client.device).features
        return {"public": {"embeddings": F.normalize(features)}}

    def aggregate(self, server: Message, uploads: Sequence[Upload], clients: int) -> Message:
        sent = [upload.message["public"] for upload in uploads]
        return {"public": average(sent, [upload.size for upload in uploads])}


class VAE(nn.Module):
    """(B, 3, H, W) -> a reconstruction in 0..1, and the mean KL of an 8 times smaller map."""

    def __init__(self, width: int = 32, latent: int = 4) -> None:
        super().__init__()
        self.down, self.up = nn.Sequential(), nn.Sequential()
        for first in True, False, False:
            self.down.extend([nn.Conv2d(3 if first else width, width, 3, 2, 1), nn.SiLU()])
            self.up.extend(
                [nn.ConvTranspose2d(latent if first else width, width, 4, 2, 1), nn.SiLU()]
            )
        self.down.append(nn.Conv2d(width, 2 * latent, 1))
        self.up.append(nn.Conv2d(width, 3, 1))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.down(images).float().chunk(2, 1)
        code = mean + (log_variance / 2).exp() * torch.randn_like(mean) if self.training else mean
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
        explained = self.up(code)[..., : images.shape[2], : images.shape[3]]
        return explained.float().sigmoid(), divergence


class _Distiller(nn.Module):
    def __init__(self, predictor: nn.Module, vae: nn.Module) -> None:
        super().__init__()
        self.predictor, self.vae = predictor, vae

    def forward(self, images: Tensor) -> Prediction:
        prediction: Prediction = self.predictor(images)
        return prediction


@dataclass
class FedFed(FedAvg):
    """Trains a VAE q federatedly, shares z = x − q(x) with noise, then trains on x and all z.

    It follows Yang et al. (2023).

    Args:
        distillation: The share of the rounds that train the VAE, together with the predictor.
        sigma: The standard deviation of the noise on z, for x in 0..1. A second copy of z has a
            quarter more.
    """

    distillation: float = 0.2
    sigma: float = 0.2
    keeps_heads, revision = False, 1
    also_sends: ClassVar = {"features": "noisy images of the site's palms, with their labels"}

    def __post_init__(self) -> None:
        self._require(0, "sigma")
        if not 0 < self.distillation < 1:
            raise BioveilError(
                f"--model.algorithm.distillation is between 0 and 1, got {self.distillation}."
            )

    def network(self, networks: Networks) -> nn.Module:
        return _Distiller(networks.predictor(), VAE())

    def loss(self, client: Client, batch: Batch) -> Tensor:
        return supervised(client.network.get_submodule("predictor"), batch.inputs, batch.labels)[0]

    def start(self, client: Client) -> Message:
        return self._models(client, with_vae=True)

    def receive(self, client: Client, server: Message) -> None:
        overwrite(client.network, server["model"] | server["vae"])

    def train(self, client: Client, server: Message) -> Message:
        network, settings = client.network, client.settings
        predictor, vae = network.get_submodule("predictor"), network.get_submodule("vae")
        rates = client.lr, settings.momentum, settings.weight_decay, _VAE_LR
        optimizer: Optimizer = SGDWithAdam(predictor.parameters(), list(vae.parameters()), *rates)
        if settings.optimizer == "adam":
            vae_group = {"params": vae.parameters(), "lr": _VAE_LR, "weight_decay": 0}
            optimizer = client.sgd([{"params": predictor.parameters()}, vae_group])
        if client.round < math.ceil(self.distillation * settings.rounds):
            client.descend(lambda batch: self._distillation_loss(predictor, vae, batch), optimizer)
            return self._models(client, with_vae=True)

        pool = [section for name, section in server.items() if name.startswith(_POOL)]
        pooled = {key: torch.cat([part[key] for part in pool]) for key in pool[0]} if pool else {}
        client.descend(lambda batch: self.loss(client, _extended(batch, pooled)), optimizer)
        upload = self._models(client, with_vae=False)
        # Once only: further draws of the noise could be averaged with these.
        if "has shared" not in client.memory:
            images = client.images("train")
            batches = (batch.inputs for batch in images.in_order(client.device))
            copies = self._copies(vae, batches, client.normal_like)
            upload["features"] = {"inputs": torch.cat(copies), "labels": images.labels.repeat(2)}
            client.memory["has shared"] = {}
        return upload

    def aggregate(self, server: Message, uploads: Sequence[Upload], clients: int) -> Message:
        changes = super().aggregate(server, uploads, clients)
        if "vae" in uploads[0].message:
            vaes = [sent._replace(message={"model": sent.message["vae"]}) for sent in uploads]
            changes["vae"] = super().aggregate(server, vaes, clients)["model"]
        sharing = [upload for upload in uploads if "features" in upload.message]
        return changes | {f"{_POOL}{sent.client}": sent.message["features"] for sent in sharing}

    def _models(self, client: Client, with_vae: bool) -> Message:
        shared = self.shared(client)
        vae = {name: shared.pop(name) for name in list(shared) if name.startswith("vae.")}
        return {"model": shared, "vae": vae} if with_vae else {"model": shared}

    def _distillation_loss(self, predictor: nn.Module, vae: nn.Module, batch: Batch) -> Tensor:
        images, labels, _ = batch
        explained, divergence = vae(images)
        noisy = torch.cat(self._noisy(images - explained, torch.randn_like))
        # The source weighs it 10 × 5 in a round's first ten epochs, and its rounds have one.
        return (
            50 * F.mse_loss(explained, images)
            + 2 * supervised(predictor, noisy, labels.repeat(2))[0]
            + 0.005 * torch.as_tensor(divergence)
            + 0.4 * supervised(predictor, images, labels)[0]
        )

    def features(self, vae: nn.Module, batches: Iterable[Tensor]) -> Tensor:
        """The best estimate of z that the two shared copies give, for batches of RGB in 0..1."""
        first, second = self._copies(vae, batches, torch.randn_like)
        return torch.lerp(first, second, 1 / (1 + _SECOND_NOISE**2))

    @torch.no_grad()
    def _copies(self, vae: nn.Module, batches: Iterable[Tensor], normal: _Normal) -> list[Tensor]:
        vae.eval()
        return self._noisy(torch.cat([(x - vae(x)[0]).cpu() for x in batches]), normal)

    def _noisy(self, features: Tensor, normal: _Normal) -> list[Tensor]:
        return [features + s * self.sigma * normal(features) for s in (1, _SECOND_NOISE)]


def _extended(batch: Batch, pooled: State) -> Batch:
    """The local batch, then twice as many shared features."""
    if not pooled:
        return batch
    drawn = torch.randint(len(pooled["labels"]), (2 * len(batch.labels),))
    inputs, labels = (pooled[key][drawn].to(batch.inputs.device) for key in ("inputs", "labels"))
    return batch._replace(
        inputs=torch.cat([batch.inputs, inputs]), labels=torch.cat([batch.labels, labels])
    )
