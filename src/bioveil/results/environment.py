"""The device that a run computes on, and the versions, commit and hardware behind a result."""

import os
import platform
import re
import subprocess
import warnings
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from bioveil.errors import BioveilError

_PACKAGES = (
    "bioveil torch torchvision lightning torchmetrics kornia numba numpy pillow timm crypten wandb"
)
# By CUDA's major version: the least NVIDIA driver, and torch's build for it.
_DRIVERS = {13: (580, "cu130"), 12: (525, "cu126")}


def best_device() -> torch.device:
    with warnings.catch_warnings(action="ignore"):  # of an old driver, which `why_no_gpu` explains
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def tasks() -> int:
    """The processes that srun has started. A batch script is one, whatever its job asked for."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def accelerator(asked: Any = "auto") -> Any:
    """Refuses to spend a GPU's allocation on the CPU. Apple's GPU lacks float64, so is not used."""
    allotted = os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
    if asked not in ("auto", "gpu", "cuda"):
        return asked
    if best_device().type != "cpu":
        return "cuda"
    if asked != "auto" or allotted:
        raise BioveilError(
            f"This job asks for a GPU, and torch finds none. {why_no_gpu()} "
            "`bioveil doctor` checks a machine, and --trainer.accelerator cpu trains without a GPU."
        )
    return "cpu"


def driver() -> str | None:
    """NVIDIA's version, which torch cannot tell when it is too old."""
    listed = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    version = re.match(r"\d+[\d.]*", listed or "")
    return version[0] if version else None


def why_no_gpu() -> str:
    """The cause and its remedy."""
    if not (version := driver()):
        return "No NVIDIA driver answers here: `nvidia-smi` is missing, or lists no GPU."
    number, cuda = int(version.partition(".")[0]), torch.version.cuda
    needed = _DRIVERS.get(int((cuda or "0").partition(".")[0]), (0,))[0]
    if cuda and number >= needed:
        shown = os.environ.get("CUDA_VISIBLE_DEVICES")
        return f"The driver {version} suits CUDA {cuda}, and CUDA_VISIBLE_DEVICES is {shown!r}."
    built = f"for CUDA {cuda}, which needs driver {needed} or later" if cuda else "without CUDA"
    fault = f"torch {torch.__version__} is built {built}, and the driver is {version}."
    if build := next((name for least, name in _DRIVERS.values() if number >= least), None):
        return f"{fault} Install PyTorch's {build} build of torch and torchvision."
    return f"{fault} Ask for a driver of {min(_DRIVERS.values())[0]} or later."


def try_gpu(index: int) -> str:
    """Whether it computes. torch lists a GPU even if its build has no kernels for it."""
    try:
        ones = torch.ones(1, 1, 3, 3, device=torch.device("cuda", index))
        torch.conv2d(ones, ones).item()
    except RuntimeError as error:
        return f"fails: {str(error).splitlines()[0]}. GPUs before Turing need torch's cu126 build"
    return f"{torch.cuda.get_device_properties(index).total_memory / 1e9:.0f} GB, computes"


def output_of(*command: str, folder: Path | None = None) -> str | None:
    """None if the program is missing, fails or hangs."""
    try:
        return subprocess.check_output(
            command, cwd=folder, text=True, stderr=subprocess.DEVNULL, timeout=20
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return None


def environment() -> dict[str, Any]:
    versions = {name: metadata.version(name) for name in _PACKAGES.split()}
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version(), **versions},
        "commit": _commit(),
        "hardware": hardware(),
    }


def hardware() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    gpus = torch.cuda.device_count() if best_device().type == "cuda" else 0
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": names[0] if names else platform.processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(i) for i in range(gpus)],
    }


def _commit() -> str | None:
    """The commit of the checkout that bioveil runs from. An installed wheel has none."""
    checkout = Path(__file__).resolve().parents[3]
    if not (checkout / ".git").exists():
        return None
    return output_of("git", "describe", "--always", "--dirty", "--abbrev=12", folder=checkout)
