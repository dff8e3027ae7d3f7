"""What a palm client's messages give away to the server."""

from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from bioveil.attacks.gradients import Step, invert_update
from bioveil.audit.reconstructions import MEAN, black_box
from bioveil.errors import BioveilError
from bioveil.federated import Batch, Client, FedAvg, FedFed
from bioveil.federated.client import State
from bioveil.lightning_modules import Federation
from bioveil.nn.predictor import standardise

_SMALL_BATCH = 4  # of two, BatchNorm's last layer would pass no gradient
_INVERTED = 16  # victims of each gradient inversion


def check(federation: Federation) -> None:
    algorithm, server = federation.algorithm, federation.coordinator.server
    if not isinstance(algorithm, FedAvg) or algorithm.pooled or not server.get("model"):
        raise BioveilError(f"{algorithm.name} uploads no model, so there is no update to invert.")


def attack(
    federation: Federation, state: State, own: Tensor, palms: Tensor, data: Any, steps: int
) -> dict[str, Tensor]:
    """Each attack's guess at the first `palms`, held by a client with the model `state`."""
    coordinator, algorithm = federation.coordinator, federation.algorithm
    assert isinstance(algorithm, FedAvg)
    network, mean = coordinator.network, own.float().mean(0)
    client = Client(network, lambda part: data.images(part, 0), federation.settings)
    network.load_state_dict(state)
    found = shared_features(algorithm, network, own, palms, steps)

    def invert(images: Tensor) -> Tensor:
        labels = (
            torch.randperm(max(len(images), data.num_classes))[: len(images)] % data.num_classes
        )
        step = Step(
            network,
            lambda inputs: algorithm.loss(client, Batch(inputs, labels, labels)),
            coordinator.server["model"],
        )
        start = mean / 255 + 0.02 * torch.randn(len(images), 1, *mean.shape[1:])
        return 255 * invert_update(step, step(images / 255), start, max(1, steps // 2))

    for size in dict.fromkeys(min(n, len(palms)) for n in (_SMALL_BATCH, data.batch_size)):
        whole = size * max(1, min(_INVERTED, len(palms)) // size)
        name = f"gradient, batch of {size}"
        found[name] = torch.cat(
            [invert(b) for b in tqdm(palms[:whole].split(size), name, leave=False)]
        )
    return found | {MEAN: mean.expand_as(palms)}


def shared_features(
    algorithm: FedAvg, network: torch.nn.Module, own: Tensor, palms: Tensor, steps: int
) -> dict[str, Tensor]:
    if not isinstance(algorithm, FedFed):
        return {}
    vae = network.get_submodule("vae")

    def share(images: Tensor) -> Tensor:
        return algorithm.features(vae.to(images.device), [images / 255]).to(images.device)

    sent = [share(batch) for batch in palms.split(16)]
    deviation, mean = (each.mean(0) for each in torch.std_mean(own.float(), (2, 3), keepdim=True))
    grey = standardise(torch.cat(sent).mean(1, keepdim=True))
    found = {"features as sent": mean + deviation * grey}
    found["features, black-box"] = black_box(share, own, sent, steps)
    vae.cpu()
    return found
