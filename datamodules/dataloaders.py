"""What DataModules share: resuming at any step, and saying what was read and what was not."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import filelock
from lightning import Trainer
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import Dataset, DistributedSampler, default_collate

from bioveil import files
from bioveil.errors import BioveilError
from bioveil.results.records import UNREADABLE, read_skipped


def batch_share(batch_size: int, ranks: int) -> int:
    if batch_size % ranks or batch_size < 2 * ranks:
        raise BioveilError(
            f"--data.batch_size is the global batch: {batch_size} must divide among {ranks} "
            "ranks, with two images or more for each."
        )
    return batch_size // ranks


def read_batch(dataset: Dataset[Any], indices: list[int]) -> Any:
    """Hands a user's error on in place of the batch, or its worker's traceback would join it."""
    try:
        return default_collate([dataset[index] for index in indices])
    except BioveilError as error:
        return error


class EpochSampler(DistributedSampler[int]):
    """Shuffles by seed and epoch alone, so a step's global batch is the same on any ranks.

    `batch_size` is one rank's share.
    """

    def __init__(self, dataset: Dataset[Any], trainer: Trainer, batch_size: int) -> None:
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        # torch adds the epoch to the seed: spread the seeds, or seed 1 replays seed 0's epochs.
        super().__init__(
            dataset, trainer.world_size, trainer.global_rank, seed=seed << 20, drop_last=True
        )
        self._loop, self._batch_size = trainer.fit_loop, batch_size

    def __iter__(self) -> Iterator[int]:
        # After a resume, Lightning starts the workers before it calls `set_epoch`, and while
        # `current_epoch` is still one behind.
        epochs: Any = self._loop.epoch_progress.current
        batches: Any = self._loop.epoch_loop.batch_progress
        self.set_epoch(epochs.processed)
        midway = epochs.started > epochs.processed and not batches.is_last_batch
        done = batches.current.processed if midway else 0
        return islice(super().__iter__(), done * self._batch_size, None)


def outlive_slurm_signals(_worker: int) -> None:
    """SLURM signals workers too, and one that died would end its rank before the checkpoint."""
    if "SLURM_JOB_ID" not in os.environ:
        return
    signals, rank = {signal.SIGTERM, signal.SIGUSR1}, os.getppid()

    def obey_the_rank_alone() -> None:
        while signal.sigwaitinfo(signals).si_pid != rank:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    threading.Thread(target=obey_the_rank_alone, daemon=True).start()


def record_skipped(trainer: Trainer | None, places: Iterable[str]) -> None:
    """Add unreadable training images to the run's list, which all ranks share."""
    lines = {" ".join(place.splitlines()) for place in places}
    if trainer is None or not lines:
        return
    folder = Path(trainer.default_root_dir)
    with filelock.FileLock(folder / ".unreadable.lock"):
        known = set(read_skipped(folder))
        files.write_text(folder / UNREADABLE, "\n".join(sorted(known | lines)) + "\n")
    for count, line in enumerate(sorted(lines - known), len(known) + 1):
        warnings.warn(f"Skipped unreadable training image {count}: {line}", stacklevel=2)


@rank_zero_only
def announce(source: object, counts: dict[str, int], remark: str = "") -> None:
    """Say what was read, so that the user can compare the counts with their own."""
    sizes = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    print(f"Read {source}: {sizes}. {remark}".strip(), file=sys.stderr)
