"""One client while it is active: its images, its network, and the loop that trains it."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bioveil.errors import BioveilError, require_at_least
from bioveil.nn.palm.predictor import Prediction

# References and probes are the two sessions of palms that no one trains on.
Part = Literal[
    "train", "adaptation", "public", "validation", "test", "reference", "probe",
    "validation reference", "validation probe",
]  # fmt: skip


class Batch(NamedTuple):
    """RGB (B, 3, H, W) in 0..1 on the device, labels (B,), and positions in the set (B,)."""

    inputs: Tensor
    labels: Tensor
    indices: Tensor


@dataclass(frozen=True)
class Images:
    """uint8 (N, 3, H, W) and labels (N,), on the host. Only a batch goes to the device."""

    pixels: Tensor
    labels: Tensor
    batch_size: int
    augmentation: Callable[[Tensor], Tensor]

    def __len__(self) -> int:
        return len(self.labels)

    def shuffled(self, device: torch.device, subset: Tensor | None = None) -> Iterator[Batch]:
        """One augmented pass. A remainder is spread over the batches, for BatchNorm's sake."""
        indices = torch.arange(len(self)) if subset is None else subset
        indices = indices[torch.randperm(len(indices))]
        for chosen in indices.tensor_split(max(1, len(indices) // self.batch_size)):
            with torch.no_grad():
                pixels = self.augmentation(self.pixels[chosen].to(device))
            yield Batch(pixels / 255, self.labels[chosen].to(device), chosen)

    def in_order(self, device: torch.device) -> Iterator[Batch]:
        """One pass without augmentation."""
        for chosen in torch.arange(len(self)).split(4 * self.batch_size):
            pixels = self.pixels[chosen].to(device)
            yield Batch(pixels / 255, self.labels[chosen].to(device), chosen)

    @torch.no_grad()
    def predicted(self, network: nn.Module, device: torch.device) -> Prediction:
        """The network's outputs for them all, in evaluation mode and float32."""
        network.eval()
        outputs = [network(batch.inputs) for batch in self.in_order(device)]
        return Prediction(*(torch.cat(column) for column in zip(*outputs, strict=True)))


State = dict[str, Tensor]
Message = dict[str, State]  # named sections, such as `model`


@dataclass(frozen=True)
class Settings:
    """What all algorithms have in common. `Federation` explains the options."""

    rounds: int
    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    local_epochs: int = 1
    warmup_rounds: int = 0
    clip: float | None = None
    participation: float = 1.0
    batch_norm: Literal["averaged", "local"] = "averaged"
    optimizer: Literal["sgd", "adam"] = "sgd"
    private_heads: bool = False
    privacy: Literal["image", "site"] | None = None
    epsilon: float | None = None
    delta: float = 1e-5
    privacy_clip: float = 1.0
    secure_aggregation: bool = False

    def __post_init__(self) -> None:
        require_at_least("--model.", 1, rounds=self.rounds, local_epochs=self.local_epochs)
        require_at_least("--model.", 0, lr=self.lr, weight_decay=self.weight_decay)
        require_at_least("--model.", 0, warmup_rounds=self.warmup_rounds)
        if not 0 <= self.momentum < 1:
            raise BioveilError(f"--model.momentum is from 0 to below 1, got {self.momentum}.")
        if not 0 < self.participation <= 1:
            raise BioveilError(
                f"--model.participation is a share above 0 and up to 1, got {self.participation}."
            )
        if (self.privacy is None) != (self.epsilon is None):
            raise BioveilError(
                "Differential privacy needs both --model.epsilon and what it protects, which is "
                "--model.privacy image or site."
            )
        bounds = {"clip": self.clip, "epsilon": self.epsilon, "privacy_clip": self.privacy_clip}
        require_at_least("--model.", 1e-9, **{n: v for n, v in bounds.items() if v is not None})
        if not 0 < self.delta < 1:
            raise BioveilError(f"--model.delta is between 0 and 1, got {self.delta}.")

    def drawn(self, clients: int) -> int:
        """How many of the clients a round takes."""
        return max(1, math.floor(self.participation * clients + 0.5))

    def rate(self, done: int) -> float:
        """The learning rate after `done` rounds: a linear warm-up times a half cosine."""
        warmup = min(1, (done + 1) / (self.warmup_rounds + 1))
        return self.lr * warmup * (1 + math.cos(math.pi * done / self.rounds)) / 2


@dataclass
class Client:
    """What an algorithm works on.

    Attributes:
        network: Holds this client's weights, as it last left them.
        images: Gives its `train` and `adaptation` images, and the `public` ones.
        round: The number of rounds before this one.
        trained: Whether it has taken part before.
        memory: Tensors that it keeps between rounds. They are checkpointed.
        readings: Numbers to log and plot over the rounds.
        one_pass: Under differential privacy, what `descend` takes its gradients from.
        normal_like: Draws Gaussian noise for what it shares. At a real site that noise is secret.
    """

    network: nn.Module
    images: Callable[[Part], Images]
    settings: Settings
    round: int = 0
    trained: bool = False
    memory: Message = field(default_factory=dict)
    readings: dict[str, float] = field(default_factory=dict)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    bfloat16: bool = False
    one_pass: Callable[[Callable[[Batch], Tensor]], Iterator[Tensor]] | None = None
    normal_like: Callable[[Tensor], Tensor] = field(default_factory=lambda: torch.randn_like)

    @property
    def lr(self) -> float:
        return self.settings.rate(self.round)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.bfloat16)

    def batches(self, part: Part = "train", subset: Tensor | None = None) -> Iterator[Batch]:
        return self.images(part).shuffled(self.device, subset)

    def on_device(self, state: State) -> State:
        """The server's tensors stay on the host until a client needs them."""
        return {name: value.to(self.device) for name, value in state.items()}

    def sgd(self, groups: Iterable[dict[str, Any]] | None = None) -> Optimizer:
        """The run's optimiser, which is SGD unless its settings ask for Adam."""
        momentum, decay = self.settings.momentum, self.settings.weight_decay
        trained: Any = self.network.parameters() if groups is None else groups
        if self.settings.optimizer == "adam":
            return torch.optim.Adam(trained, self.lr, (momentum, 0.999), weight_decay=decay)
        return torch.optim.SGD(trained, self.lr, momentum, weight_decay=decay, fused=True)

    def descend(
        self,
        loss: Callable[[Batch], Tensor],
        optimizer: Optimizer | None = None,
        correction: State | None = None,
        epochs: int | None = None,
        apart: Sequence[nn.Module] = (),
    ) -> int:
        """Train for the round's local epochs, and return the number of steps.

        The optimiser's state carries over from the client's last round. `correction` is added to
        the gradients, by parameter name, after they are clipped. The modules `apart` are clipped
        each by its own norm.
        """
        optimizer = optimizer or self.sgd()
        parameters = dict(self.network.named_parameters())
        for key, value in self.memory.get("optimizer", {}).items():
            name, _, slot = key.rpartition(":")
            optimizer.state[parameters[name]][slot] = value.cpu() if slot == "step" else value
        self.network.train()
        clipped = [list(part.parameters()) for part in apart] or [list(parameters.values())]
        losses = []
        for _ in range(epochs or self.settings.local_epochs):
            for value in (self.one_pass or self._plain_pass)(loss):
                if clip := self.settings.clip:
                    for group in clipped:
                        nn.utils.clip_grad_norm_(group, clip, foreach=True)
                for name, shift in (correction or {}).items():
                    if (gradient := parameters[name].grad) is not None:
                        gradient += shift
                optimizer.step()
                optimizer.zero_grad()
                losses.append(value.detach())
        self.readings["loss"] = torch.stack(losses).mean().item()
        self.memory["optimizer"] = {
            f"{name}:{slot}": value
            for name, parameter in parameters.items()
            for slot, value in optimizer.state.get(parameter, {}).items()
            if value is not None
        }
        return len(losses)

    def _plain_pass(self, loss: Callable[[Batch], Tensor]) -> Iterator[Tensor]:
        """Yields each step's loss, once the parameters hold its gradient."""
        for batch in self.batches():
            with self.autocast():
                value = loss(batch)
            value.backward()
            yield value

    def frozen(self, weights: State) -> nn.Module:
        """A copy of the network with those weights, in evaluation mode."""
        network = copy.deepcopy(self.network).eval().requires_grad_(False)
        overwrite(network, weights)
        return network


@contextmanager
def only_trainable(network: nn.Module, names: Collection[str]) -> Iterator[None]:
    """Freeze the other parameters. Layers below these then keep nothing for a backward pass."""
    others = [p for name, p in network.named_parameters() if name not in names and p.requires_grad]
    for parameter in others:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in others:
            parameter.requires_grad_(True)


@torch.no_grad()
def overwrite(network: nn.Module, weights: State) -> None:
    """As a lenient `load_state_dict`, which takes a tenth of a small network's round."""
    for name, tensor in network.state_dict().items():
        if name in weights:
            tensor.copy_(weights[name])
