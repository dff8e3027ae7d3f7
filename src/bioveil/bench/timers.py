"""Seconds and bytes, on the CPU or a GPU."""

import ctypes
import gc
import os
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Lines = list[dict[str, Any]]
Work = Callable[[], object]
_RESET = Path("/proc/self/clear_refs")  # of the peak


def held_to(limit: float | None, ratio: float | None) -> dict[str, Any]:
    """The last columns of a line. One without a limit is there for comparison."""
    met = None if limit is None or ratio is None else ratio <= limit
    return {"ratio": ratio, "at most": limit, "met": met}


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(device: torch.device, work: Work) -> float:
    start = now(device)
    work()
    return now(device) - start


def medians(device: torch.device, repeats: int, *works: Work) -> list[float]:
    """Seconds of each. They take turns, so that a machine's slow spell falls on all alike."""
    # The first turn compiles kernels and starts thread pools.
    _, *turns = ([seconds(device, work) for work in works] for _ in range(1 + repeats))
    return [statistics.median(timings) for timings in zip(*turns, strict=True)]


def added_megabytes(device: torch.device, work: Work) -> float | None:
    """The peak during `work`, less what was held before. On the CPU it needs Linux and glibc."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    if platform.libc_ver()[0] != "glibc" or not os.access(_RESET, os.W_OK):
        return None
    ctypes.CDLL(None).malloc_trim(0)  # or `work` could reuse freed pages unseen
    _RESET.write_text("5")
    held = peak_megabytes()
    work()
    return peak_megabytes() - held


def peak_megabytes(process: int | str = "self") -> float:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
