"""The IResNet weights of insightface, AdaFace and TFace, under the names of our `IResNet`."""

import math
import re
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bioveil.errors import BioveilError
from bioveil.nn.iresnet import ARCHITECTURES, IResNet

_ARCFACE_TORCH, _IRSE = "conv1.weight", "input_layer.0.weight"  # the first tensor of each layout
_IN_A_BLOCK = "bn1", "conv1", "bn2", "prelu", "conv2", "bn3"
_NAMES = {
    **{"conv1": "stem.0", "bn1": "body.0", "prelu": "body.1"},
    **{"bn2": "last", "fc": "linear", "features": "norm"},
    **{"input_layer.0": "stem.0", "input_layer.1": "body.0", "input_layer.2": "body.1"},
    **{"output_layer.0": "last", "output_layer.3": "linear", "output_layer.4": "norm"},
    **{f"block.{name}": f"residual.{n}" for n, name in enumerate(_IN_A_BLOCK)},
    **{f"block.res_layer.{n}": f"residual.{n}" for n in range(6)},
    **{
        f"block.{name}.{n}": f"shortcut.{n}"
        for name in ("downsample", "shortcut_layer")
        for n in (0, 1)
    },
}
_BLOCK = re.compile(r"((?:layer\d|body)\.\d+)\.")


class _Inert:
    """Stands for each class that a training checkpoint names, so that none of them is run."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def read(path: Path) -> dict[str, Any]:
    stored = _tensors(path)
    first = next((name for name in stored if name.endswith((_ARCFACE_TORCH, _IRSE))), None)
    if first is None:
        raise _refusal(path, "it has no first layer of theirs")
    prefix = first.removesuffix(_IRSE).removesuffix(_ARCFACE_TORCH)
    theirs = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
    blocks = list(dict.fromkeys(block[1] for block in map(_BLOCK.match, theirs) if block))
    blocks.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    weights = {}
    for name, tensor in theirs.items():
        module, _, part = _BLOCK.sub("block.", name).rpartition(".")
        if module not in _NAMES:
            raise _refusal(path, f"an IResNet has no place for {name}")
        ours = _NAMES[module].replace("last", f"body.{2 + len(blocks)}")
        block = _BLOCK.match(name)
        if block:
            ours = f"body.{2 + blocks.index(block[1])}.{ours}"
        weights[f"{ours}.{part}"] = tensor
    try:
        size = _layout(weights)[1]
        _empty(weights).load_state_dict(weights, assign=True)
    except (KeyError, RuntimeError) as error:
        raise _refusal(path, " ".join(str(error).split())[:200]) from error
    # AdaFace keeps TFace's names below `model.`, and trains on BGR. Its weights are also passed on
    # without that prefix, so the names only say what is usual, and a trial decides.
    orders = {"": "rgb", "model.": "bgr"} if first.endswith(_IRSE) else {"": "rgb"}
    usual = orders.get(prefix.removeprefix("module."))
    return {"weights": weights, "usual": usual, "range": [-1.0, 1.0], "size": size}


def build(weights: dict[str, Tensor]) -> nn.Module:
    """The IResNet of these weights, which `read` has named."""
    network = _empty(weights).to_empty(device="cpu")
    network.load_state_dict(weights)
    return network


def _layout(weights: dict[str, Tensor]) -> tuple[str, int]:
    """The architecture's name, and the side of its images."""
    widths = Counter(len(v) for name, v in weights.items() if name.endswith("residual.1.weight"))
    for name, layers in ARCHITECTURES.items():
        blocks = dict(zip(layers.widths, layers.depths, strict=True))
        if blocks == widths and not layers.pointwise_stem:
            return name, 16 * math.isqrt(weights["linear.weight"].shape[1] // max(widths))
    raise KeyError(f"no IResNet has these numbers of blocks by width: {dict(widths)}")


def _empty(weights: dict[str, Tensor]) -> nn.Module:
    """The layers that these weights fill, with no memory yet."""
    architecture, side = _layout(weights)
    length = len(weights["linear.weight"])
    with torch.device("meta"):
        network = IResNet(3, side, length, architecture)
        if "body.2.shortcut.0.weight" not in weights:  # TFace and AdaFace only subsample there
            network.body[2].shortcut = nn.MaxPool2d(1, 2)
        if "norm.weight" not in weights:
            network.norm = nn.BatchNorm1d(length, affine=False)
    return network


def _tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        zipped = zipfile.is_zipfile(path)
        others = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
        with torch.serialization.safe_globals([(_Inert, name) for name in others]):
            saved = torch.load(path, "cpu", weights_only=True)
        saved = saved.get("state_dict", saved)
        return {name: value for name, value in saved.items() if isinstance(value, Tensor)}
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise _refusal(
            path, f"it is damaged, or is no state dict ({type(error).__name__})"
        ) from error


def _refusal(path: Path, reason: str) -> BioveilError:
    return BioveilError(
        f"{path} is not a bioveil checkpoint, nor the whole IResNet of insightface, AdaFace or "
        f"TFace: {reason}. Any other face model can be given as ONNX."
    )
