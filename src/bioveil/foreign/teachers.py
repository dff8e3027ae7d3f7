"""Make an ONNX graph a torch module that can be trained.

onnx2torch converts the older graphs, and its names for their weights are those in checkpoints. It
cannot read today's exports, which `Graph` runs instead.

B batch, D embedding length.
"""

import warnings
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bioveil.errors import BioveilError
from bioveil.foreign.model_file import Blueprint
from bioveil.foreign.operators import LAYERS, OPERATORS, RESHAPES

_NEEDS = (
    "A teacher needs float weights that are not quantised, and the usual layers of a ResNet, a "
    "MobileNet or a vision transformer. Export it so with torch.onnx.export, or name an IResNet's "
    "weight file. `bioveil evaluate` and a gallery can still use this one."
)


def session(content: bytes, providers: list[Any]) -> Any:
    """An ONNX Runtime session of one thread, which logs nothing."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(content, options, providers, enable_fallback=False)


def from_onnx(blueprint: Blueprint, runtime: Any, probe: Tensor) -> nn.Module:
    """The graph in torch, checked against its `Runtime` on the inputs `probe`."""
    import onnx
    import onnx2torch

    content, expected = blueprint["onnx"].numpy().tobytes(), runtime(probe)

    @torch.no_grad()
    def agrees(module: nn.Module) -> bool:
        with suppress(Exception):  # each operator raises its own
            # At two batch sizes, since the graph may have fixed one of them.
            embeddings = torch.cat([run(module, probe[:2]), run(module, probe[2:])])
            return bool(((embeddings - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1)).all())
        return False

    warnings.filterwarnings("ignore", "Using a non-tuple sequence", module="onnx2torch|.*teachers")
    with torch.inference_mode(False), torch.random.fork_rng([]):
        with suppress(Exception):  # onnx2torch's have no common base
            converted: nn.Module = onnx2torch.convert(onnx.load_from_string(content)).float().eval()
            if agrees(converted):
                return converted
        graph = Graph(onnx.load_from_string(content), runtime, probe, blueprint["name"])
        if not agrees(graph):
            graph.batch = runtime.batch
        if not agrees(graph):
            raise BioveilError(
                f"{blueprint['name']} cannot be trained: in torch it does not give ONNX Runtime's "
                f"embeddings. {_NEEDS}"
            )
    return graph


def run(network: nn.Module, inputs: Tensor) -> Tensor:
    """Inputs (B, 3, S, S) -> (B, D), in the layout and with the PReLU that train fastest."""
    with FastPReLU() if inputs.requires_grad else nullcontext():
        embeddings: Tensor = network(inputs.contiguous(memory_format=torch.channels_last))
    return embeddings.flatten(1)


class _Step(NamedTuple):
    operator: str
    inputs: list[Any]  # names of values, or in their place what is known beforehand
    outputs: list[str]
    attributes: dict[str, Any]


class Graph(nn.Module):
    """Runs the nodes that depend on the image. ONNX Runtime computes the others, once.

    That leaves no arithmetic on shapes, so that opsets hardly differ, and a GPU is never waited
    for. The first axis of every value is taken to grow with the batch.

    Attributes:
        batch: If that does not hold, the number of images that the graph is given at a time.
    """

    def __init__(self, model: Any, runtime: Any, probe: Tensor, name: str) -> None:
        import onnx

        super().__init__()
        feed = runtime.feed(probe)
        self._input, self._output = min(feed), runtime.output
        self._channels_last, self.batch = runtime.channels_last, 0
        nodes = _nodes_between(model.graph, self._input, self._output)
        unknown = sorted({node.op_type for node in nodes} - OPERATORS.keys())
        if unknown:
            raise BioveilError(
                f"{name} cannot be trained, since it has {', '.join(unknown)}. {_NEEDS}"
            )
        computed = {self._input, *(output for node in nodes for output in node.output)}
        constants = {value for node in nodes for value in node.input if value} - computed
        reshaped = {node.output[0] for node in nodes if node.op_type in RESHAPES}
        values = _values(model, sorted(constants | reshaped), feed)

        self.weights = nn.ParameterList()
        self._steps: list[_Step] = []
        for node in nodes:
            inputs: list[Any] = [value or None for value in node.input]
            for place, value in enumerate(inputs):
                if value in constants:
                    inputs[place] = self._constant(values[value], node.op_type, place)
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            attributes["parts"] = len(node.output)
            if node.op_type in RESHAPES:
                attributes["shape"] = values[node.output[0]].shape
            self._steps.append(_Step(node.op_type, inputs, list(node.output), attributes))

    def forward(self, images: Tensor) -> Tensor:
        if self._channels_last:
            images = images.permute(0, 2, 3, 1)
        if not self.batch:
            return self._run(images).reshape(images.shape[0], -1)
        embeddings = []
        for part in images.split(self.batch):
            filled = torch.cat([part] * self.batch)[: self.batch]
            embeddings.append(self._run(filled).reshape(self.batch, -1)[: len(part)])
        return torch.cat(embeddings)

    def _run(self, images: Tensor) -> Tensor:
        values = {f"weights {place}": weight for place, weight in enumerate(self.weights)}
        values[self._input] = images
        for step in self._steps:
            inputs = [values[item] if isinstance(item, str) else item for item in step.inputs]
            results = OPERATORS[step.operator](step.attributes, *inputs)
            results = results if isinstance(results, tuple) else (results,)
            values.update(zip(step.outputs, results, strict=False))
        return values[self._output]  # type: ignore[no-any-return]

    def _constant(self, value: Any, operator: str, place: int) -> Any:
        """The name of a new weight, or for a shape, an axis or a bound the plain numbers."""
        if value.dtype.kind != "f" or operator in ("Clip", "Pad", "Dropout", "Resize"):
            return value.tolist()
        trained = operator in LAYERS and place < 3  # after which come BatchNorm's statistics
        self.weights.append(nn.Parameter(torch.tensor(value.astype(np.float32)), trained))
        return f"weights {len(self.weights) - 1}"


def _nodes_between(graph: Any, start: str, end: str) -> list[Any]:
    """The nodes that lead from the values of `start`, and not only from its shape, to `end`."""
    reached, nodes = {start}, []
    for node in graph.node:
        branches = any(attribute.HasField("g") for attribute in node.attribute)
        if branches or (node.op_type not in ("Shape", "Size") and reached & set(node.input)):
            reached.update(node.output)
            nodes.append(node)
    needed, kept = {end}, []
    for node in reversed(nodes):
        if needed & set(node.output):
            needed.update(node.input)
            kept.append(node)
    return kept[::-1]


def _values(model: Any, names: list[str], feed: dict[str, Any]) -> dict[str, Any]:
    """What the graph's values of these names are for that input."""
    import onnx

    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    values = {name: onnx.numpy_helper.to_array(stored[name]) for name in names if name in stored}
    asked = [name for name in names if name not in stored]
    given = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in asked if name not in given)
    results = session(model.SerializeToString(), ["CPUExecutionProvider"]).run(asked, feed)
    return values | dict(zip(asked, results, strict=False))


class FastPReLU(TorchFunctionMode):
    """Inside it, PReLU has a faster gradient. On a CPU torch's takes a third of a MobileFaceNet."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_prelu if func is F.prelu else func)(*args, **kwargs or {})


def _prelu(input: Tensor, weight: Tensor) -> Tensor:
    fast = input.is_cpu and input.dtype == weight.dtype
    return _PReLU.apply(input, weight) if fast else F.prelu(input, weight)


class _PReLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, slopes: Tensor) -> Tensor:
        context.save_for_backward(x, slopes)
        return F.prelu(x, slopes)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, slopes = context.saved_tensors
        spread = slopes.view(-1, *[1] * (x.ndim - 2))
        above = torch.ops.aten.threshold_backward(grad, x, 0)
        below = grad - above
        above.addcmul_(below, spread)
        return above, below.mul_(x).sum_to_size(spread.shape).view_as(slopes)
