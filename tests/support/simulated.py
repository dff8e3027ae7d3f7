"""A device named `sim`, which keeps CUDA's rules on placement and computes on the CPU.

Its tensors are real ones of torch's spare backend, over the memory of a CPU tensor. It counts
kernels, bytes alive and reads back to the host. It is no GPU, and says nothing of speed. Importing
this changes torch for the whole process, so tests/devices runs it in a process of its own.
"""

import sys
import weakref
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.trainer.connectors import accelerator_connector
from torch.utils import backend_registration

from bioveil.nn import noise
from bioveil.results import environment

aten = torch.ops.aten
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = "as_strided", "view", "_reshape_alias", "unfold"
# torch would otherwise look for kernels that a backend's author writes.
_WHOLE = "convolution", "convolution_backward", "copy_", "empty.memory_format", "empty_strided"
_INDEXING = "index", "index_put_", "_index_put_impl_"
_SYNCHRONISING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@dataclass
class Counts:
    kernels: int = 0
    alive: int = 0
    peak: int = 0
    reads: list = field(default_factory=list)  # where each came from

    def reset(self):
        self.kernels, self.peak, self.reads = 0, self.alive, []


class _Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to a GPU. Its random numbers are the CPU's."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass

    def synchronize(self, device=None):
        counts.reads.append("synchronize")

    def max_memory_allocated(self, device=None):
        return counts.peak

    def reset_peak_memory_stats(self, device=None):
        counts.peak = counts.alive


counts = Counts()
backend_registration._setup_privateuseone_for_python_backend("sim", _Module())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("sim", 0)


def _release(size):
    counts.alive -= size


def _bind(tensor, host):
    """Point a tensor of the device at the memory of `host`."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), DEVICE, memory.nbytes()
    )
    storage.host = memory
    counts.alive += memory.nbytes()
    counts.peak = max(counts.peak, counts.alive)
    weakref.finalize(storage, _release, memory.nbytes())
    return _set(tensor, storage, host.storage_offset(), host.shape, host.stride())


def _set(tensor, storage, offset=0, size=(), stride=()):
    return aten.set_.source_Storage_storage_offset.redispatch(
        _ON_CPU, tensor, storage, offset, size, stride
    )


def _host(tensor):
    if not tensor.numel():  # which a kernel may resize
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *place)


def _note_read():
    frame = sys._getframe()
    while (file := frame.f_code.co_filename) == __file__ or "/torch/" in file:
        frame = frame.f_back
    counts.reads.append(f"{file}:{frame.f_lineno}")


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(_mapped(function, v) for v in value)
    return function(value)


@cache
def _tensor_places(op):
    """Where Python is handed a number although the kernel takes only a tensor."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return []
    return [n for n, each in enumerate(op._schema.arguments) if str(each.type) == "Tensor"]


def _check(op, args, kwargs):
    """As on a GPU, the CPU may supply only a scalar, indices, or one end of a copy."""
    name = op.overloadpacket.__name__
    if name == "copy_":
        return _note_read() if args[0].is_cpu else None
    if name in _INDEXING:
        masks = (each for each in args[1] if each is not None and each.dtype == torch.bool)
        if any(not each.is_cpu for each in masks):
            _note_read()
        args = args[0], *args[2:]
    elif _SYNCHRONISING & set(op.tags):
        _note_read()
    written = args[0] if name.endswith("_") or name in _INDEXING else kwargs.get("out")

    def refuse(each):
        if isinstance(each, torch.Tensor) and each.is_cpu and (each.ndim or each is written):
            raise RuntimeError(f"{op} expected all tensors to be on the same device")

    return _mapped(refuse, [*args, *kwargs.values()])


def _run(op, *args, **kwargs):
    _check(op, args, kwargs)
    counts.kernels += not op.__name__.startswith("empty")
    pairs = []

    def down(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor) or value.is_cpu:
            return value
        pairs.append((value, _host(value)))
        return pairs[-1][1]

    def up(value):
        if not isinstance(value, torch.Tensor) or (op is aten.copy_.default and args[0].is_cpu):
            return value
        given = next((own for own, host in pairs if host is value), None)
        if given is None:
            return _bind(torch._C._acc.create_empty_tensor((0,), value.dtype), value)
        return given

    args = [torch.as_tensor(v) if n in _tensor_places(op) else v for n, v in enumerate(args)]
    result = op(*_mapped(down, args), **{name: _mapped(down, v) for name, v in kwargs.items()})
    for own, host in pairs:
        if own.shape != host.shape or (own.numel() and own.stride() != host.stride()):
            _bind(own, host)
    return _mapped(up, result)


def _overload(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
for _name in (*_WHOLE, "resize_"):
    _kernels.impl(_name, partial(_run, _overload(_name)), "PrivateUse1")
for _name in (*_VIEWS, "set_.source_Storage", "set_.source_Storage_storage_offset"):
    _kernels.impl(_name, partial(_overload(_name).redispatch, _ON_CPU), "PrivateUse1")


def _deep_copy(tensor, memo, usual=torch.Tensor.__deepcopy__):
    if not tensor.is_sim:
        return usual(tensor, memo)
    return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))


def _pickled(tensor, protocol, usual=torch.Tensor.__reduce_ex__):
    return usual(tensor.detach().cpu() if tensor.is_sim else tensor, protocol)


class _Generator(torch.Generator):
    def __new__(cls, device):
        return super().__new__(cls)


# A backend written in Python has no allocator of bare storage, and no generator.
torch.Tensor.__deepcopy__, torch.Tensor.__reduce_ex__ = _deep_copy, _pickled
noise.Generator = _Generator


def stand_in_for_the_gpu():
    """bioveil and Lightning then take it for this machine's one GPU."""
    environment.best_device = lambda: DEVICE
    accelerator_connector._determine_root_gpu_device = lambda _: DEVICE
    answers = {"is_available": True, "auto_device_count": 1, "parse_devices": [0]}
    answers |= {"get_parallel_devices": [DEVICE], "setup_device": None, "setup": None}
    for name, answer in (answers | {"teardown": None}).items():
        setattr(CUDAAccelerator, name, staticmethod(lambda *_, answer=answer: answer))
