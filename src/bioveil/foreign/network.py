"""A foreign face model as a torch module.

B batch, D embedding length, S the side of the model's images.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bioveil.errors import BioveilError
from bioveil.foreign import teachers, trial
from bioveil.foreign.model_file import Blueprint, channels_last
from bioveil.tensors import fingerprint

_IMAGENET_CLASSES = 1000, 1001
_SHORTEST_EMBEDDING = 8
_TYPES = {"float16": np.float16, "double": np.float64, "uint8": np.uint8, "int8": np.int8}


class ForeignNetwork(nn.Module):
    """RGB (B, 3, H, W) in 0..255 -> (B, D). Unless it is `trainable`, it has no parameters."""

    def __init__(self, blueprint: Blueprint, trainable: bool = False) -> None:
        super().__init__()
        self._blueprint, self.name, self.size = blueprint, blueprint["name"], blueprint["size"]
        self.body: nn.Module | None = None
        if "onnx" in blueprint:
            runtime = Runtime(blueprint)
            self.length = runtime.length
            if trainable:
                self.body = teachers.from_onnx(blueprint, runtime, _probe(blueprint))
            else:
                self.__dict__["_frozen"] = runtime
        else:
            self.length = len(blueprint["weights"]["linear.weight"])
            if trainable:
                self.body = self._iresnet()

    @property
    def blueprint(self) -> Blueprint:
        """All that rebuilds it. The first use settles the pixel range and the channel order."""
        if not self._settled:
            self._blueprint = trial.settle(self._blueprint, self._frozen)
        return self._blueprint

    @cached_property
    def fingerprint(self) -> str:
        return _fingerprint(self.blueprint)

    def made(self, stored: str) -> bool:
        """Whether this model has that fingerprint, which settles whatever is still open."""
        if self._settled:
            return stored == self.fingerprint
        for pixels, order in product(*trial.candidates(self._blueprint)):
            candidate = self._blueprint | {"range": pixels, "order": order}
            if _fingerprint(candidate) == stored:
                self._blueprint, self.__dict__["fingerprint"] = candidate, stored
                return True
        return False

    def forward(self, images: Tensor) -> Tensor:
        inputs = trial.as_inputs(images, self.blueprint)
        if self.body is None:
            return self._frozen(inputs)
        return teachers.run(self.body, inputs)

    def train(self, mode: bool = True) -> "ForeignNetwork":
        """BatchNorm keeps the statistics of the far larger set that it was trained on."""
        return super().train(False)

    @property
    def _settled(self) -> bool:
        return bool(self._blueprint["range"] and self._blueprint["order"])

    @cached_property
    def _frozen(self) -> Callable[[Tensor], Tensor]:
        """The model as its file has it, on inputs of any device. It is no part of a state dict."""
        if "onnx" in self._blueprint:
            return Runtime(self._blueprint)
        network = self._iresnet()
        return lambda inputs: teachers.run(network.to(inputs.device), inputs)

    def _iresnet(self) -> nn.Module:
        from bioveil.foreign import state_dicts  # which an ONNX file need not wait for

        with torch.inference_mode(False), torch.random.fork_rng([]):
            return state_dicts.build(self._blueprint["weights"]).eval()


def _probe(blueprint: Blueprint) -> Tensor:
    """Five images of noise, as the model takes them."""
    low, high = blueprint["range"] or trial.RANGES[0]
    shape = 5, 3, blueprint["size"], blueprint["size"]
    return torch.empty(shape).uniform_(low, high, generator=torch.Generator().manual_seed(0))


def _fingerprint(blueprint: Blueprint) -> str:
    options = [
        blueprint[name] for name in ("order", "range", "size", "output") if name in blueprint
    ]
    stored = blueprint.get("weights") or {"onnx": blueprint["onnx"]}
    return fingerprint({repr(options): torch.zeros(1), **stored})


class Runtime:
    """An ONNX graph in ONNX Runtime: its inputs (B, 3, S, S) on any device -> (B, D) there.

    The graph gets one image at a time, unless it fixes another number, and torch's number of
    threads work side by side. So a batch size that is only nominal does no harm, and neither the
    batch nor the threads can change an embedding.

    Attributes:
        batch: The images of one call of the graph.
        output: The name of the output that is the embedding.
        length: D.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        probe = _probe(blueprint)
        self._name, self._content = blueprint["name"], blueprint["onnx"]
        self._sessions: dict[torch.device, Any] = {}
        try:
            session = self._session(probe.device)
            declared = session.get_inputs()[0]
            self._input = declared.name
            self._type = _TYPES.get(declared.type.removeprefix("tensor(")[:-1], np.float32)
            self.channels_last = channels_last(declared.shape)
            fixed = isinstance(declared.shape[0], int) and declared.shape[0] > 0
            self.batch: int = declared.shape[0] if fixed else 1
            outputs = session.run(None, self.feed(probe[:1]))
        except Exception as error:  # ONNX Runtime's have no common base
            cause = " ".join(str(error).split())[:200]
            raise BioveilError(
                f"ONNX Runtime cannot run {self._name} on images of {probe.shape[-1]} pixels. "
                f"Check its size, or export it again with a free batch size. It says: {cause}"
            ) from error
        place = self._embedding_among(outputs, blueprint.get("output"))
        self.output: str = session.get_outputs()[place].name
        self.length = int(outputs[place].size) // self.batch

    def __call__(self, inputs: Tensor) -> Tensor:
        session = self._session(inputs.device)

        def embed(part: Tensor) -> Tensor:
            (embeddings,) = session.run([self.output], self.feed(part))
            return torch.from_numpy(embeddings).reshape(self.batch, -1)[: len(part)]

        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            parts = list(threads.map(embed, inputs.detach().cpu().split(self.batch)))
        return torch.cat(parts).float().to(inputs.device)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sessions": {}}

    def feed(self, inputs: Tensor) -> dict[str, Any]:
        """The arguments of one call of the graph, with images repeated to fill its batch."""
        values = inputs.numpy()[np.arange(self.batch) % len(inputs)]
        if self.channels_last:
            values = values.transpose(0, 2, 3, 1)
        if np.issubdtype(self._type, np.integer):
            limits = np.iinfo(self._type)
            values = values.round().clip(limits.min, limits.max)
        return {self._input: np.ascontiguousarray(values, self._type)}

    def _session(self, device: torch.device) -> Any:
        """On that GPU if ONNX Runtime's build can use it, and otherwise on the CPU."""
        import onnxruntime

        cuda = "CUDAExecutionProvider"
        providers: list[Any] = ["CPUExecutionProvider"]
        if device.type == "cuda" and cuda in onnxruntime.get_available_providers():
            providers.insert(0, (cuda, {"device_id": device.index, "use_tf32": 0}))
        else:
            device = torch.device("cpu")
        if device not in self._sessions:
            content = self._content.numpy().tobytes()
            self._sessions[device] = teachers.session(content, providers)
        return self._sessions[device]

    def _embedding_among(self, outputs: list[Any], number: int | None) -> int:
        """The place of the one output that is a vector for each image, and not of class scores."""
        vectors = {}
        for place, output in enumerate(outputs):
            if isinstance(output, np.ndarray) and _is_embedding(output, self.batch):
                vectors[place] = torch.from_numpy(output).flatten().float()
        if number:
            vectors = {place: vector for place, vector in vectors.items() if place == number - 1}
        if not vectors:
            shapes = ", ".join(str(np.shape(output)) for output in outputs)
            raise BioveilError(
                f"{self._name} is no face recogniser{f' at output={number}' if number else ''}: "
                f"for a batch of {self.batch} it gives {shapes}, which are maps or class scores "
                "and not an embedding of each image."
            )
        first, *others = vectors.values()
        # Some graphs give the embedding both before and after it is normalised.
        if any(v.shape != first.shape or F.cosine_similarity(v, first, 0) < 0.9999 for v in others):
            choices = " or ".join(f",output={place + 1}" for place in vectors)
            raise BioveilError(
                f"Several outputs of {self._name} could be the embedding. Add {choices} to it."
            )
        return min(vectors)


def _is_embedding(output: Any, batch: int) -> bool:
    shape = [size for size in output.shape if size != 1]
    if not shape or shape[:-1] != [batch] * (batch > 1):
        return False
    probabilities = output.min() >= 0 and np.allclose(output.sum(), batch, atol=1e-3)
    classes = shape[-1] in _IMAGENET_CLASSES or probabilities
    return shape[-1] >= _SHORTEST_EMBEDDING and not classes
