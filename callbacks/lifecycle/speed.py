"""How fast a run goes: its record, its progress bar, and its use of glibc's heap."""

import ctypes
import math
import platform
import resource
import sys
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.utilities import rank_zero_only

from bioveil._progress import progress

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from malloc.h
_STEPS_A_LOSS = 50
_SECONDS = 15  # a trim costs about a step's worth of page faults


class Waiting(Profiler):
    """Times the training DataLoader. No callback's hook parts it from the batch's encoding."""

    seconds = 0.0

    def start(self, action_name: str) -> None:
        if action_name.endswith("train_dataloader_next"):
            self._began = time.perf_counter()

    def stop(self, action_name: str) -> None:
        if action_name.endswith("train_dataloader_next"):
            self.seconds += time.perf_counter() - self._began


class Speed(Callback):
    """Counts the images and seconds of training steps, and of evaluation's."""

    def __init__(self) -> None:
        self._images, self._seconds = Counter[str](), dict[str, float]()

    def forget(self, trainer: Trainer) -> None:
        self._images.clear()
        self._seconds.clear()
        timed = getattr(trainer, "profiler", None)
        if isinstance(timed, Waiting):
            timed.seconds = 0.0

    def rate(self, stage: str) -> float | None:
        """Images a second, over all ranks."""
        return self._images[stage] / self._seconds[stage] if self._images[stage] else None

    def summary(self, trainer: Trainer) -> dict[str, float | None]:
        """Memory is that of this rank, without its DataLoader's workers."""
        device, timed = trainer.strategy.root_device, getattr(trainer, "profiler", None)
        spent = self._seconds.get("training")
        waited = timed.seconds / spent if spent and isinstance(timed, Waiting) else None
        unit = 1 if sys.platform == "darwin" else 1024
        module = torch.get_device_module(device)
        on_gpu = None if device.type == "cpu" else module.max_memory_allocated(device) / 1e9
        return {
            "images a second": self.rate("training"),
            "images a second in evaluation": self.rate("evaluation"),
            "share waiting for data": waited,
            "peak host GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9,
            "peak GPU GB": on_gpu,
        }

    def _restart(self, *_: Any, **__: Any) -> None:
        self._mark = time.perf_counter()

    on_train_start = on_train_epoch_start = on_validation_start = on_validation_end = _restart
    on_test_start = on_predict_start = _restart

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        stage, began = "training" if trainer.training else "evaluation", self._mark
        self._restart()
        self._seconds[stage] = self._seconds.get(stage, 0) + self._mark - began
        if isinstance(outputs, Mapping) and "images" in outputs:  # a federation's whole round
            self._images[stage] += outputs["images"]
            return
        images = batch.get("inputs") if isinstance(batch, Mapping) else batch
        if isinstance(images, torch.Tensor) and images.ndim == 4:
            self._images[stage] += len(images) * trainer.world_size

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_train_batch_end


class Progress(ProgressBar):
    """Shows a Trainer's batches with `progress`: a bar on a terminal, and lines in a log."""

    def __init__(self, speed: Speed) -> None:
        super().__init__()
        self._speed = speed
        self._bars: dict[str, Any] = {}

    def disable(self) -> None:
        """Lightning calls it on the other ranks, where `_advance` does nothing anyway."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        step, notes = trainer.global_step, [f"epoch {trainer.current_epoch + 1}"]
        loss = trainer.callback_metrics.get("train/loss")
        # Reading the loss waits for a GPU.
        if loss is not None and (loss.is_cpu or step % _STEPS_A_LOSS == 0):
            notes.append(f"train/loss {float(loss):.4g}")
        self._advance("training", step, trainer.estimated_stepping_batches, notes)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        stage = "test" if trainer.testing else "predict" if trainer.predicting else "val"
        total = sum(getattr(trainer, f"num_{stage}_batches"))
        done = self._bars["evaluation"].n if "evaluation" in self._bars else 0
        self._advance("evaluation", done + 1, total, [])

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    @rank_zero_only
    def on_train_end(self, trainer: Trainer, _: LightningModule) -> None:
        print(f"Trained to step {trainer.global_step}, at {self._rate('training')}.", flush=True)

    @rank_zero_only
    def _advance(self, stage: str, done: int, total: float, notes: list[str]) -> None:
        if stage not in self._bars:
            self._bars[stage] = progress(None, stage, int(total) if 0 < total < math.inf else None)
            self._bars[stage].n = self._bars[stage].last_print_n = done  # of a resumed run
        bar = self._bars[stage]
        bar.set_postfix_str(", ".join([*notes, self._rate(stage)]), refresh=False)
        bar.update(done - bar.n)
        if done == total:
            self._bars.pop(stage).close()

    def _rate(self, stage: str) -> str:
        return f"{self._speed.rate(stage) or 0:.0f} images/s"


def keep_freed_memory() -> None:
    """Reuse large blocks. Mapping each batch's tensors anew can double a CPU step."""
    if _LIBC:
        _LIBC.mallopt(_MMAP_MAX, 0)
        _LIBC.mallopt(_TRIM_THRESHOLD, (1 << 31) - 1)


class TrimMemory(Callback):
    """Gives freed pages back now and then.

    Small allocations split the blocks that are kept, and the holes would otherwise grow to several
    times what a step needs.
    """

    def __init__(self) -> None:
        self._last = time.monotonic()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if _LIBC and time.monotonic() - self._last > _SECONDS:
            _LIBC.malloc_trim(0)
            self._last = time.monotonic()

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_train_batch_end
