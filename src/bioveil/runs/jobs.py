"""The commands that a table or a sweep needs, in their order, and how they run on this machine."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakSet

from bioveil.errors import BioveilError
from bioveil.runs.run import Run, Sets

if TYPE_CHECKING:
    from bioveil.runs.spec import RunSpec

BIOVEIL = sys.executable, "-m", "bioveil"


class Resources(NamedTuple):
    """What a job can use.

    Attributes:
        most_ranks: How many it can keep busy. None for any number.
        workers: The DataLoader's processes on each rank.
        batch_size: The global batch, where its ranks share one.
        memory_gb: The least that it needs, where that is known.
        downloads: The ImageNet weights that it starts from.
    """

    most_ranks: int | None = 1
    workers: int = 0
    batch_size: int | None = None
    memory_gb: int | None = None
    downloads: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Job:
    """One `bioveil` command, which is safe to repeat.

    Attributes:
        arguments: What follows `bioveil`.
        run: The folder that it writes.
        spec: The run that it trains or rescores.
        expects: What its metrics.json must show. None for a `fit`, whose spec says so.
        needs: The jobs that must finish first.
    """

    name: str
    arguments: tuple[str, ...]
    run: Run
    spec: "RunSpec | None" = None
    expects: Sets | None = None
    needs: "tuple[Job, ...]" = ()
    resources: Resources = field(default_factory=Resources)

    @property
    def command(self) -> str:
        return self.arguments[0] if self.arguments else ""

    @property
    def sets(self) -> Sets:
        if self.expects is None and self.spec:
            return self.spec.inputs.sets
        return self.expects or {}

    @property
    def training(self) -> "Job":
        """Itself, or the job of the run that it rescores."""
        return self.needs[0] if self.command == "rescore" and self.needs else self

    def is_finished(self) -> bool:
        if self in _FINISHED:
            return True
        if self.expects is None and self.spec:
            finished = self.run.status(self.spec).state == "finished"
        else:
            finished = self.run.shows(self.sets)
        if finished:
            _FINISHED.add(self)
        return finished


_FINISHED: WeakSet[Job] = WeakSet()  # a sweep asks about every trial after each one


def with_needs(jobs: Iterable[Job]) -> list[Job]:
    return list(dict.fromkeys(other for job in jobs for other in (*with_needs(job.needs), job)))


def stages(jobs: Iterable[Job]) -> list[list[Job]]:
    """The unfinished jobs, after stages of the unfinished ones that they need."""
    left = [job for job in dict.fromkeys(jobs) if not job.is_finished()]
    if not left:
        return []
    earlier = stages(needed for job in left for needed in job.needs)
    return [*earlier, [job for job in left if not any(job in stage for stage in earlier)]]


def pending(jobs: Iterable[Job]) -> list[Job]:
    return [job for stage in stages(jobs) for job in stage]


def require_finished(jobs: Sequence[Job], faults: Sequence[str] = ()) -> None:
    names = [job.name for job in pending(jobs)]
    if names:
        faults = [*faults, f"Not finished: {'; '.join(names)}. Repeat the command to continue."]
    if faults:
        raise BioveilError("\n".join(faults))


def run_here(jobs: Iterable[Job], after_each: Callable[[], object]) -> None:
    """Each in a process of its own, so that a crash ends one job and not the others."""
    queue = pending(jobs)
    # So that a job finds the classes that a script found beside itself.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with _ending_on_sigterm():
        for place, job in enumerate(queue, 1):
            if not all(needed.is_finished() for needed in job.needs):
                continue
            print(f"\n[{place}/{len(queue)}] {job.name}, in {job.run.path}", file=sys.stderr)
            job.run.wait_until_free()
            if not job.is_finished():
                # Descriptor 2, so that standard output holds the table alone.
                subprocess.run([*BIOVEIL, *job.arguments], stdout=2, env=environment, check=False)
            after_each()


@contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    """As an exception, SIGTERM also ends the running job. Only the main thread gets signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
