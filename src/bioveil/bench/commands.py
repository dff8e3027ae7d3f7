"""Whole commands, from a new process to its end."""

import os
import subprocess
import tempfile
from functools import partial

import torch

from bioveil.bench.timers import Lines, held_to, medians, seconds
from bioveil.errors import BioveilError
from bioveil.runs.jobs import BIOVEIL

_CPU = torch.device("cpu")


def startup(_: torch.device) -> Lines:
    (taken,) = medians(_CPU, 9, partial(_run, ["--help"], ".", {}))
    return [_line("bioveil --help", taken, allowed=0.5)]


def demo(device: torch.device) -> Lines:
    """As on its first use, with no kernel compiled yet."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"NUMBA_CACHE_DIR": folder, "WANDB_MODE": "offline"}
        variables |= {"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {}
        taken = seconds(_CPU, partial(_run, ["demo"], folder, variables))
    return [_line("bioveil demo", taken, allowed=300.0)]


def _line(command: str, taken: float, allowed: float) -> dict[str, object]:
    line = {"command": command, "seconds": taken, "allowed seconds": allowed}
    return line | held_to(1.0, taken / allowed)


def _run(arguments: list[str], folder: str, variables: dict[str, str]) -> None:
    command, environment = [*BIOVEIL, *arguments], os.environ | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise BioveilError(f"`bioveil {arguments[0]}` failed:\n{done.stderr[-2000:]}")
