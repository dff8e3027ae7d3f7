"""Each job at ten times its size, beside itself."""

import os
import random
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from bioveil.bench.timers import (
    Lines,
    Work,
    added_megabytes,
    held_to,
    medians,
    peak_megabytes,
    seconds,
)
from bioveil.callbacks import Identification, Verification
from bioveil.datamodules.formats import index_cache
from bioveil.datamodules.identities import find_overlap
from bioveil.datamodules.layouts import index_faces
from bioveil.metrics import EvaluationSet
from bioveil.metrics.protocols import FOLDS, Pairs
from bioveil.mpc import LocalSession

_GROWTH = 10
_LENGTH, _QUERIES, _SHOTS = 512, 1000, 100
_CPU = torch.device("cpu")
Costs = list[tuple[float, float | None]]  # seconds and megabytes, at each size


def scaling(device: torch.device, shrink: int = 1) -> Lines:
    jobs: dict[str, tuple[int, Callable[[list[int]], Costs]]] = {
        "indexing, files": (30_000, _indexing),
        "reading a list, lines": (3000, _listing),
        "similar names, people": (8574, partial(_costs, _CPU, _name_search)),
        "1:1 evaluation, pairs": (6000, partial(_costs, device, _verification)),
        "1:N evaluation, rows": (8574, partial(_costs, device, _gallery)),
        "1:N evaluation, queries": (1000, partial(_costs, device, _searches)),
        "secure matching, rows": (8574, _matching),
    }
    lines = []
    for name, (size, measure) in jobs.items():
        small, large = measure([size // shrink, size // shrink * _GROWTH])
        for unit, first, second in zip(("seconds", "added MB"), small, large, strict=True):
            lines.append(
                {"job": name, "on": device.type if "1:N" in name else "cpu", "size": size // shrink}
                | {"cost": unit, "1×": first, "10×": second}
                | held_to(_GROWTH, second / first if first and second else None)
            )
    return lines


def _costs(
    device: torch.device, job: Callable[[torch.device, int], Work], sizes: list[int]
) -> Costs:
    small, large = (job(device, size) for size in sizes)

    def repeated() -> None:
        """For as long as the large job, so that a machine's slow spells fall on both alike."""
        for _ in range(_GROWTH):
            small()

    first, second = medians(device, 3, repeated, large)
    return [
        (first / _GROWTH, added_megabytes(device, small)),
        (second, added_megabytes(device, large)),
    ]


def _indexing(sizes: list[int]) -> Costs:
    """Folders of empty files, since indexing opens none."""
    index_cache.LEAST_IMAGES = sys.maxsize  # this process leaves nothing in the user's cache
    with tempfile.TemporaryDirectory() as folder:

        def job(_: torch.device, size: int) -> Work:
            root = Path(folder, str(size))
            for person in range(size // _SHOTS):
                person_folder = root / f"n{person:06}"
                person_folder.mkdir(parents=True)
                for shot in range(_SHOTS):
                    (person_folder / f"{shot:04}_01.jpg").touch()
            return lambda: index_faces(root).fingerprint()

        return _costs(_CPU, job, sizes)


def _listing(sizes: list[int]) -> Costs:
    """One folder. Every path is typed in another letter case, and every other file is missing."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):

        def job(_: torch.device, size: int) -> Work:
            root = Path(folder, str(size))
            root.mkdir()
            for number in range(0, size, 2):
                (root / f"img{number}.jpg").touch()
            lines = (f"IMG{number}.JPG,{number // 10}\n" for number in range(size))
            (root / "list.csv").write_text("".join(lines))
            return lambda: index_faces(root / "list.csv")

        return _costs(_CPU, job, sizes)


def _name_search(_: torch.device, count: int) -> Work:
    """As MS-Celeb-1M's 85,742 people stand to LFW's 5,749. Given names recur, as real ones do."""
    chance = random.Random(0)
    syllables = [first + second for first in "bdfghjklmnprstvz" for second in "aeiou"]

    def word() -> str:
        return "".join(chance.choices(syllables, k=chance.randint(2, 4)))

    given, tested = [word() for _ in range(2000)], count * 5749 // 85_742
    names = [f"{chance.choice(given)}_{word()}" for _ in range(count + tested)]
    return partial(find_overlap, names[:count], names[count:])


def _people(device: torch.device, identities: Tensor) -> tuple[EvaluationSet, Tensor]:
    centres = torch.randn(int(identities.max()) + 1, _LENGTH)
    embeddings = F.normalize(centres[identities] + 2 * torch.randn(len(identities), _LENGTH))
    return EvaluationSet("random", [], identities, {}), embeddings.to(device)


def _verification(device: torch.device, count: int) -> Work:
    dataset, embeddings = _people(device, torch.arange(count + 1) // 2)
    first = torch.arange(count)
    dataset.pairs["random"] = Pairs(
        torch.stack([first, first + 1], 1), first % 2 == 0, first // 2 % FOLDS
    )
    return partial(Verification().score, dataset, embeddings, None)


def _gallery(device: torch.device, rows: int) -> Work:
    identities = torch.cat([torch.arange(rows), torch.arange(_QUERIES) % rows])
    return partial(Identification(queries=_QUERIES).score, *_people(device, identities), None)


def _searches(device: torch.device, queries: int) -> Work:
    identities = torch.arange(_QUERIES + queries) % _QUERIES
    return partial(Identification(queries=queries).score, *_people(device, identities), None)


def _matching(sizes: list[int]) -> Costs:
    """A `fixed-gallery` query. Memory is the three parties', less theirs for two rows."""
    (_, idle), *costs = map(_session, [2, *sizes])
    return [(taken, held and idle and held - idle) for taken, held in costs]


def _session(rows: int) -> tuple[float, float | None]:
    gallery = torch.randn(rows, _LENGTH)
    timings: list[float] = []
    others: list[float] = []

    def work() -> None:
        with LocalSession(gallery) as session:
            timings.extend(seconds(_CPU, partial(session.scores, gallery[:1])) for _ in range(31))
            others.extend(map(peak_megabytes, _children()))

    client = added_megabytes(_CPU, work)
    if client is None:
        work()
    return statistics.median(timings), None if client is None else client + sum(others)


def _children() -> list[str]:
    children = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):  # it has ended
            text = status.read_bytes()
            if f"\nPPid:\t{os.getpid()}\n".encode() in text and b"VmHWM" in text:
                children.append(status.parent.name)
    return children
