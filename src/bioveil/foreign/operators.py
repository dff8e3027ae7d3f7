"""ONNX's operators in torch. Each takes the node's attributes, `at`, and then its inputs.

They cover what face models use. Whatever else a node asks for shows when the whole graph is
compared with ONNX Runtime.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _padded(at: dict[str, Any], x: Tensor, kernel: Any, value: float = 0.0) -> tuple[Tensor, Any]:
    """`x` with the padding that torch's layers cannot add, and the padding that is left to them."""
    pads = list(at.get("pads", [0] * 4))
    if at.get("auto_pad") == b"SAME_UPPER":
        sides = zip(x.shape[2:], kernel, at.get("strides", (1, 1)), strict=True)
        totals = [max(size - (side - 1) % stride - 1, 0) for side, size, stride in sides]
        pads = [total // 2 for total in totals] + [(total + 1) // 2 for total in totals]
    if pads[:2] == pads[2:]:
        return x, pads[:2]
    return F.pad(x, (pads[1], pads[3], pads[0], pads[2]), value=value), 0


def _conv(at: dict[str, Any], x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, padding = _padded(at, x, weight.shape[2:])
    stride, dilation = at.get("strides", 1), at.get("dilations", 1)
    return F.conv2d(x, weight, bias, stride, padding, dilation, at.get("group", 1))


def _max_pool(at: dict[str, Any], x: Tensor) -> Tensor:
    x, padding = _padded(at, x, at["kernel_shape"], -math.inf)
    ceil = bool(at.get("ceil_mode"))
    return F.max_pool2d(x, at["kernel_shape"], at.get("strides", 1), padding, ceil_mode=ceil)


def _average_pool(at: dict[str, Any], x: Tensor) -> Tensor:
    x, padding = _padded(at, x, at["kernel_shape"])
    flags = bool(at.get("ceil_mode")), bool(at.get("count_include_pad"))
    return F.avg_pool2d(x, at["kernel_shape"], at.get("strides", 1), padding, *flags)


def _gemm(at: dict[str, Any], a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    product = (
        at.get("alpha", 1) * (a.T if at.get("transA") else a) @ (b.T if at.get("transB") else b)
    )
    return product if c is None else product + at.get("beta", 1) * c  # type: ignore[no-any-return]


def _concat(at: dict[str, Any], *parts: Tensor) -> Tensor:
    if at["axis"]:  # a constant part, such as a class token, has the probe's batch size
        batch = next(part for part in parts if not isinstance(part, nn.Parameter)).shape[0]
        parts = tuple(
            part[:1].expand(batch, *part.shape[1:]) if isinstance(part, nn.Parameter) else part
            for part in parts
        )
    return torch.cat(parts, at["axis"])


def _slice(
    _: Any, x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if step < 0:
            start, end, _ = slice(start, end, step).indices(x.shape[axis])
            x, start, end = x.flip(axis), x.shape[axis] - 1 - start, x.shape[axis] - 1 - end
        x = torch.ops.aten.slice(x, axis, start, end, abs(step))
    return x


def _gather(at: dict[str, Any], x: Tensor, indices: int | list[int]) -> Tensor:
    axis = at.get("axis", 0)
    if isinstance(indices, int):
        return x.select(axis, indices)
    return torch.stack([x.select(axis, index) for index in indices], axis)


def _split(at: dict[str, Any], x: Tensor, sizes: list[int] | None = None) -> tuple[Tensor, ...]:
    sizes, axis = sizes or at.get("split"), at.get("axis", 0)
    return x.split(sizes, axis) if sizes else x.chunk(at["parts"], axis)  # type: ignore[no-any-return]


def _pad(at: dict[str, Any], x: Tensor, pads: list[int], value: float | None = None) -> Tensor:
    pairs = reversed(list(zip(pads[: x.ndim], pads[x.ndim :], strict=True)))
    return F.pad(x, [size for pair in pairs for size in pair], value=value)


def _resize(at: dict[str, Any], x: Tensor, *_: Any) -> Tensor:
    if at.get("mode", b"nearest") == b"nearest":
        return F.interpolate(x, at["shape"][2:])
    corners = at.get("coordinate_transformation_mode") == b"align_corners"
    return F.interpolate(x, at["shape"][2:], mode="bilinear", align_corners=corners)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(at: dict[str, Any], x: Tensor, axes: list[int] | None = None) -> Tensor:
        return function(x, dim=axes or at.get("axes"), keepdim=bool(at.get("keepdims", 1)))

    return reduce


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda _, *inputs: function(*inputs)


LAYERS = "Conv", "Gemm", "MatMul", "BatchNormalization", "LayerNormalization"
_VIEWS = "Reshape", "Flatten", "Squeeze", "Unsqueeze"
# These need the `shape` of their output among their attributes.
RESHAPES = *_VIEWS, "Expand", "Resize"
_AS_IN_TORCH = "Abs Add Div Erf Exp Log MatMul Mul Neg Pow Reciprocal Relu Sigmoid Sqrt Sub Tanh"
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(torch, name.lower())) for name in _AS_IN_TORCH.split()},
    **dict.fromkeys(_VIEWS, lambda at, x, *_: x.reshape(-1, *at["shape"][1:])),
    **dict.fromkeys(("Identity", "Dropout", "Cast", "CastLike"), lambda _, x, *__: x),
    "AveragePool": _average_pool,
    "BatchNormalization": lambda at, x, scale, bias, mean, variance: F.batch_norm(
        x, mean, variance, scale, bias, eps=at.get("epsilon", 1e-5)
    ),
    "Clip": lambda at, x, low=None, high=None: x.clamp(at.get("min", low), at.get("max", high)),
    "Concat": _concat,
    "Conv": _conv,
    "Expand": lambda at, x, _: x.expand(-1, *at["shape"][1:]),
    "Gather": _gather,
    "Gelu": lambda at, x: F.gelu(x, approximate=at.get("approximate", b"none").decode()),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda _, x: x.mean((2, 3), keepdim=True),
    "HardSigmoid": lambda at, x: (at.get("alpha", 0.2) * x + at.get("beta", 0.5)).clamp(0, 1),
    "HardSwish": _plain(F.hardswish),
    "LayerNormalization": lambda at, x, scale, bias=None: F.layer_norm(
        x, scale.shape, scale, bias, at.get("epsilon", 1e-5)
    ),
    "LeakyRelu": lambda at, x: F.leaky_relu(x, at.get("alpha", 0.01)),
    "Max": _plain(torch.maximum),
    "MaxPool": _max_pool,
    "Min": _plain(torch.minimum),
    "PRelu": lambda _, x, slopes: F.prelu(x, slopes.flatten()),
    "Pad": _pad,
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Resize": _resize,
    "Slice": _slice,
    "Softmax": lambda at, x: x.softmax(at.get("axis", -1)),
    "Split": _split,
    "Transpose": lambda at, x: x.permute(at["perm"]),
}
