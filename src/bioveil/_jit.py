"""Compile and launch the numba kernels that stand in for torch's operators on the CPU.

Eager torch makes one pass over memory for each operator, which on a CPU costs many times the
arithmetic. Every kernel has a torch twin for other devices, and the tests hold the two together.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
_ALIGNMENT = 64  # bytes


def inline(function: Function) -> Function:
    """Compile a helper that kernels call."""
    return cast(Function, numba.njit(cache=True, error_model="numpy")(function))


def kernel(function: Function) -> Function:
    """Compile a kernel whose `numba.prange` loop spreads over threads."""
    return cast(Function, numba.njit(cache=True, error_model="numpy", parallel=True)(function))


def runs_on(tensor: Tensor) -> bool:
    """Whether a kernel can take this tensor: it is on the CPU and no tracer follows it."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    return tensor.is_cpu and not traced


def launch(function: Callable[..., None], *arguments: Tensor | int) -> None:
    """Run a kernel in place on contiguous tensors, on as many threads as torch uses."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    function(*(a.detach().numpy() if isinstance(a, Tensor) else a for a in arguments))
    # numba may share torch's OpenMP runtime, and then starting its pool resets torch's count.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


def empty(like: Tensor, *shape: int) -> Tensor:
    """Allocate float32 on the device of `like`.

    On the CPU the memory comes from numpy, which asks Linux for huge pages. Faulting in torch's
    4 KiB pages takes longer than the kernels that fill them.
    """
    if not runs_on(like):
        return torch.empty(shape, dtype=torch.float32, device=like.device)
    # Aligned as torch's own, or a library's rounding could vary with the address.
    size = math.prod(shape)
    padded = np.empty(size + _ALIGNMENT // 4, np.float32)
    start = -padded.ctypes.data % _ALIGNMENT // 4
    return torch.from_numpy(padded[start : start + size].reshape(shape))
