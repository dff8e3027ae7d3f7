"""A federation small enough to work out in numpy, with gradients by finite differences."""

import numpy as np
import torch
from torch import nn

from bioveil.federated import FedALA, Networks
from bioveil.federated.client import Images, Settings
from bioveil.federated.server import Coordinator
from bioveil.nn.palm.predictor import Prediction

LR = 0.3


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.lower, self.layer4, self.classifier = (
            nn.Linear(a, b, bias=False) for a, b in ((12, 2), (2, 3), (3, 3))
        )

    def forward(self, images):
        features = self.layer4(self.lower(images.flatten(1))).tanh()
        return Prediction(self.classifier(features), features)


class Data:
    """Clients of unequal size, each set one batch, so that shuffling changes nothing."""

    newcomer = None

    def __init__(self, sizes=(3, 6)):
        self.client_names, self.sizes = [f"c{k}" for k in range(len(sizes))], sizes

    def arrays(self, part, client):
        if client is None and part == "train":
            parts = [self.arrays(part, k) for k in range(len(self.sizes) - bool(self.newcomer))]
            return tuple(np.concatenate(column) for column in zip(*parts, strict=True))
        count = 4 if client is None else self.sizes[client]
        chance = np.random.default_rng([len(part), client or 0])
        return chance.integers(256, size=(count, 3, 2, 2)) / 255, np.arange(count) % 3

    def images(self, part, client):
        x, y = self.arrays(part, client)
        return Images(torch.tensor(255 * x).round().byte(), torch.tensor(y), 16, lambda p: p)


def algorithm(kind):
    """With its defaults, but for FedALA's, which name a layer of the real networks."""
    return kind(("layer4", "classifier")) if kind is FedALA else kind()


def federate(algorithm, data=None, network=Network, **options):
    torch.manual_seed(1)
    built = algorithm.network(Networks(network, lambda: nn.Conv2d(3, 1, 1)))
    coordinator = Coordinator(algorithm, built, Settings(**{"rounds": 4, "lr": LR} | options), 0)
    coordinator.attach(data or Data(), torch.device("cpu"))
    return coordinator


def run(coordinator, rounds):
    """Each client's weights after those rounds, once it has received the last message."""
    for _ in range(rounds):
        coordinator.run_round()
    return coordinator.evaluate(lambda _, client: weights(client.network.state_dict()))


def weights(state):
    return {name: value.detach().double().numpy().copy() for name, value in state.items()}


def rate(done):
    return LR * np.cos(np.pi * done / 8) ** 2


def forward(w, x, prefix=""):
    lower, top, head = (w[f"{prefix}{n}.weight"] for n in ("lower", "layer4", "classifier"))
    features = np.tanh(x.reshape(len(x), -1) @ lower.T @ top.T)
    return features @ head.T, features


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def entropy(logits, y):
    return -np.log(softmax(logits)[np.arange(len(y)), y]).mean()


def standardised(x):
    return (x - x.mean((2, 3), keepdims=True)) / np.sqrt(x.var((2, 3), keepdims=True) + 1e-6)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def gradient(loss, w):
    result = {name: np.zeros_like(value) for name, value in w.items()}
    for name, value in w.items():
        for index in np.ndindex(value.shape):
            step = np.zeros_like(value)
            step[index] = 1e-6
            result[name][index] = (
                loss(w | {name: value + step}) - loss(w | {name: value - step})
            ) / 2e-6
    return result


def combine(*terms):
    """Σ factor·weights, from (factor, weights) pairs."""
    return {name: sum(factor * w[name] for factor, w in terms) for name in terms[0][1]}


def descend(loss, w, lr, steps=1):
    for _ in range(steps):
        w = combine((1, w), (-lr, gradient(loss, w)))
    return w


def mmd(a, b, bandwidth=None):
    rows = np.concatenate([a, b])
    bandwidth = bandwidth or mean_square_distance(rows)

    def kernel(x, y):
        return np.mean(
            [
                sum(np.exp(-((p - q) ** 2).sum() / (bandwidth * 2.0**j)) for j in (-2, -1, 0, 1, 2))
                for p in x
                for q in y
            ]
        )

    return kernel(a, a) + kernel(b, b) - 2 * kernel(a, b)


def mean_square_distance(rows):
    return np.mean([((p - q) ** 2).sum() for i, p in enumerate(rows) for q in rows[:i]])


def assert_close(actual, expected, tolerance=3e-6):
    assert set(actual) == set(expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], tolerance, tolerance, err_msg=name)
