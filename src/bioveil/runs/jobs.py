"""The commands that a table or a sweep needs: their order, their resources, and running them."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from bioveil.errors import BioveilError, require_at_least
from bioveil.results.environment import output_of
from bioveil.runs.run import Run, Sets

if TYPE_CHECKING:
    from bioveil.runs.spec import RunSpec

BIOVEIL = sys.executable, "-m", "bioveil"
# Text that reaches an #SBATCH line, where no quoting is dependable.
_FORMS = {
    "partition": (r"[\w.,-]+", "a name"),
    "cpu_partition": (r"[\w.,-]+", "a name"),
    "account": (r"[\w.@-]+", "a name"),
    "time": (r"(\d+-)?\d+(:\d+){0,2}", "minutes, H:MM:SS or D-H"),
    "memory": (r"\d+[KMGTkmgt]?", "a size such as 64G"),
}
_EXTRA = re.compile(r"(?:--)?([a-z][a-z-]+)(?:[= ]([^\"'\\#\x00-\x1f]+))?")
# sbatch's options that the scripts depend on, or that have a flag of their own.
_OURS = "account array cpus-per-task dependency mem nodes ntasks ntasks-per-node output partition"
_OURS += " signal time wrap"
# Those that suit any job. The others, such as a constraint, may ask for the GPU nodes.
_GENERAL = "clusters", "comment", "export", "mail-type", "mail-user", "nice", "wckey"
_COLLECTING_GB = 8


class Resources(NamedTuple):
    """What a job can use.

    Attributes:
        most_ranks: How many it can keep busy. None for any number.
        memory_gb: The least that it needs, where that is known.
        workers: The DataLoader's processes on each rank.
        batch_size: The global batch, where its ranks share one.
    """

    most_ranks: int | None = 1
    memory_gb: int | None = None
    workers: int = 0
    batch_size: int | None = None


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
        if self.expects is None and self.spec:
            return self.run.status(self.spec).state == "finished"
        return self.run.shows(self.sets)


@dataclass(frozen=True)
class Cluster:
    """What one job asks for, as `bioveil reproduce --help` explains each option."""

    nodes: int = 1
    gpus: int = 0
    cpus: int | None = None
    memory: str | None = None
    partition: str | None = None
    account: str | None = None
    time: str | None = None
    notice: int = 120
    cpu_partition: str | None = None
    array_limit: int | None = None
    prologue: Sequence[str] = ()
    sbatch: Sequence[str] = ()

    def __post_init__(self) -> None:
        counts = {"cpus": self.cpus, "array-limit": self.array_limit}
        require_at_least("--", 1, **{name: n for name, n in counts.items() if n is not None})
        require_at_least("--", 1, nodes=self.nodes, notice=self.notice)
        require_at_least("--", 0, gpus=self.gpus)
        for name, (pattern, form) in _FORMS.items():
            text = getattr(self, name)
            if text is not None and not re.fullmatch(pattern, text):
                raise BioveilError(f"--{name.replace('_', '-')} takes {form}, got {text!r}.")
        for name in self.extras.keys() & _OURS.split():
            raise BioveilError(f"--sbatch cannot set {name}. See the SLURM options in --help.")
        # SLURM may signal a minute early, and a job that is signalled as it starts never advances.
        if self.time and 0 < _seconds(self.time) <= self.notice + 120:
            raise BioveilError(
                f"--time {self.time} leaves no time to train before the --notice of {self.notice} "
                "seconds. Allow more than two minutes beyond it."
            )

    @property
    def extras(self) -> dict[str, str | bool]:
        """The options of `sbatch` by name, with True for one that takes no value."""
        return dict(map(_extra, self.sbatch))

    @property
    def ranks_per_node(self) -> int:
        return max(self.gpus, 1)

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    def fitted_to(self, job: Job) -> "Cluster":
        """Without the ranks that the job would leave idle, and with its cores and memory."""
        most = job.resources.most_ranks or self.ranks
        gpus = min(self.gpus, most)
        cpus = self.cpus or (min(max(job.resources.workers, 4), 8) if gpus else None)
        fitted = replace(self, nodes=min(self.nodes, most // max(gpus, 1)), gpus=gpus, cpus=cpus)
        return fitted.with_memory(job.resources.memory_gb) if job.resources.memory_gb else fitted

    def with_memory(self, gigabytes: int) -> "Cluster":
        """At least that much, as far as a node has it."""
        chosen = [f"--partition={self.partition}"] if self.partition else []
        listed = output_of("sinfo", "--noheader", "--Node", "--format=%m", *chosen) or ""
        largest = max(map(int, re.findall(r"\d+", listed)), default=1 << 40)
        megabytes = min(gigabytes * 1024, largest)
        # A cluster that does not manage memory lists 1 MB, and refuses a job that asks for more.
        if megabytes == 1 or (self.memory and not 0 < _megabytes(self.memory) < megabytes):
            return self
        return replace(self, memory=f"{gigabytes}G" if megabytes < largest else f"{largest}M")

    def for_collecting(self, time: str) -> "Cluster":
        """One process for a short while, away from the GPUs."""
        light = Cluster(
            partition=self.cpu_partition,
            account=self.account,
            time=min(time, self.time or time, key=lambda limit: _seconds(limit) or 1 << 40),
            notice=1,
            prologue=self.prologue,
            sbatch=tuple(option for option in self.sbatch if _extra(option)[0] in _GENERAL),
        )
        return light.with_memory(_COLLECTING_GB)


def _extra(option: str) -> tuple[str, str | bool]:
    match = _EXTRA.fullmatch(option)
    if match is None:
        raise BioveilError(f"--sbatch takes one long option, such as qos=long, got {option!r}.")
    return match[1], match[2] or True


def _seconds(time: str) -> int:
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(n * unit for n, unit in zip(parts, units, strict=False))


def _megabytes(memory: str) -> float:
    number = memory.upper().rstrip("KMGT")
    return int(number) * 1024.0 ** ("KMGT".index(memory.upper()[len(number) :] or "M") - 1)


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
    # As an exception, SIGTERM also ends the running job. Only the main thread gets signals.
    with ExitStack() as afterwards:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            afterwards.callback(signal.signal, signal.SIGTERM, before)
        for place, job in enumerate(queue, 1):
            if not all(needed.is_finished() for needed in job.needs):
                continue
            print(f"\n[{place}/{len(queue)}] {job.name}, in {job.run.path}", file=sys.stderr)
            job.run.wait_until_free()
            if not job.is_finished():
                # Descriptor 2, so that standard output holds the table alone.
                subprocess.run([*BIOVEIL, *job.arguments], stdout=2, env=environment, check=False)
            after_each()
