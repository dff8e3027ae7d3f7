"""Steps and rounds under Lightning's Trainer, taking turns with a bare loop of plain torch."""

import copy
import statistics
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from torch import Tensor, nn

from bioveil.bench.timers import Lines, held_to, now, seconds
from bioveil.callbacks.lifecycle.speed import keep_freed_memory
from bioveil.datamodules import PalmAugmentation, SyntheticFaceDataModule, SyntheticPalmDataModule
from bioveil.federated import AdaptPFL, Batch, Client, FedAvg
from bioveil.lightning_modules import FaceRecognizer, Federation
from bioveil.runs.parsing import ignore_expected_warnings

_LIMIT, _ADAPTING_LIMIT = 1.1, 1.2
_VGGFACE2_CLASSES = 8531
_PALM_NETWORKS: dict[str, tuple[dict[str, Any], int]] = {
    "desk": ({"backbone": "resnet18-narrow", "edge_backbone": "vgg-narrow"}, 64),
    "paper": ({"backbone": "resnet18", "edge_backbone": "vgg16"}, 128),
}


class _Turns(Callback):
    """Times all that lies between the ends of two steps, and after each runs `bare`."""

    def __init__(self, bare: Callable[[Any], object]) -> None:
        self._bare, self._resumed = bare, 0.0
        self.turns: list[tuple[float, float]] = []

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        device = pl_module.device
        taken = now(device) - self._resumed
        self.turns.append((taken, seconds(device, lambda: self._bare(batch))))
        self._resumed = now(device)


def _compare(
    device: torch.device,
    model: LightningModule,
    data: LightningDataModule,
    bare: Callable[[Any], object],
    repeats: int,
    limit: float | None,
) -> dict[str, Any]:
    ignore_expected_warnings()
    if device.type == "cpu":
        keep_freed_memory()  # as `fit` does. The baseline gains from it too
    timer, steps = _Turns(bare), 1 + repeats
    Trainer(
        accelerator=device.type,
        devices=1,
        precision="bf16-mixed" if device.type == "cuda" else "32-true",
        max_epochs=steps,
        max_steps=steps,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        callbacks=timer,
    ).fit(model, data)
    turns = timer.turns[1:]  # the first draws images and compiles kernels
    taken, plain = (statistics.median(timings) for timings in zip(*turns, strict=True))
    ratio = statistics.median(first / second for first, second in turns)
    return {"seconds": taken, "bare seconds": plain} | held_to(limit, ratio)


def _autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, device.type == "cuda")


def step(
    device: torch.device, backbone: str = "iresnet34", size: int = 112, repeats: int = 9
) -> Lines:
    """From drawing a batch to the optimiser. The bare network has neither encoder nor noise."""
    batch_size, workers = (128, 8) if device.type == "cuda" else (16, 0)
    model = FaceRecognizer("hfcf-dlbp-concat", backbone=backbone, image_size=size)
    data = SyntheticFaceDataModule(
        _VGGFACE2_CLASSES, image_size=size, batch_size=batch_size, num_workers=workers
    )

    @cache
    def twin() -> tuple[nn.ModuleList, torch.optim.SGD]:
        parts = copy.deepcopy(nn.ModuleList([model.backbone, model.head]))
        return parts, torch.optim.SGD(parts.parameters(), 0.1, 0.9, weight_decay=5e-4)

    def bare(batch: dict[str, Tensor]) -> None:
        (network, head), optimizer = twin()
        optimizer.zero_grad()
        with _autocast(device):
            loss = F.cross_entropy(head(network(batch["inputs"]), batch["label"]), batch["label"])
        loss.backward()
        optimizer.step()

    line = {"row": "hfcf-dlbp-concat", "backbone": backbone, "batch": batch_size}
    return [line | _compare(device, model, data, bare, repeats, _LIMIT)]


def federation(device: torch.device, palms: int = 100, repeats: int = 7) -> Lines:
    """A round of four clients. The bare steps are of one network, on batches that are ready."""
    augmentation = PalmAugmentation(shift=0.06, degrees=6, jitter=0.3)
    as_its_row = AdaptPFL(max_passes=1)  # only a client's first adaptation takes more
    return [
        _round(device, FedAvg(), "paper", None, palms // 2, repeats // 2, _LIMIT),
        _round(device, FedAvg(), "desk", None, palms, repeats, _LIMIT),
        _round(device, FedAvg(), "desk", augmentation, palms, repeats, None),
        _round(device, as_its_row, "desk", None, palms, repeats, _ADAPTING_LIMIT),
    ]


def _round(
    device: torch.device,
    algorithm: FedAvg,
    scale: str,
    augmentation: PalmAugmentation | None,
    palms: int,
    repeats: int,
    limit: float | None,
) -> dict[str, Any]:
    networks, size = _PALM_NETWORKS[scale]
    model = Federation(algorithm, weights=None, edges=None, clip=5, **networks)
    data = SyntheticPalmDataModule(
        palms, 0, 0, image_size=size, batch_size=16, augmentation=augmentation
    )

    @cache
    def twin() -> tuple[Client, torch.optim.Optimizer, list[Batch]]:
        network = copy.deepcopy(model.coordinator.network).train()
        client = Client(network, lambda part: data.images(part, 0), model.settings)
        sets = (data.images("train", index) for index in range(len(data.client_names)))
        return client, client.sgd(), [batch for images in sets for batch in images.shuffled(device)]

    def bare(_: object) -> None:
        client, optimizer, batches = twin()
        parameters = list(client.network.parameters())
        for batch in batches:
            with _autocast(device):
                loss = algorithm.loss(client, batch)
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 5, foreach=True)
            optimizer.step()
            optimizer.zero_grad()

    line = {"row": algorithm.name, "network": scale, "augmented": augmentation is not None}
    return line | _compare(device, model, data, bare, repeats, limit)
