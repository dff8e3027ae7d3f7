"""A foreign model as the user names it: `FILE[,order=bgr][,range=0:1][,size=112][,output=2]`."""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import torch

from bioveil.errors import BioveilError

# Tensors and plain data, which a checkpoint can hold: `onnx` or `weights`, `name`, and the options.
# An `order` or a `range` of None is still to be settled.
Blueprint = dict[str, Any]
HUB = "hf://"
STATED = "bioveil.pixels"  # the key of an ONNX file's metadata that holds options, as `export` sets
_NUMBER = r"-?\d+(?:\.\d*)?"
_FORMS = {
    "order": "rgb|bgr",
    "range": f"{_NUMBER}:{_NUMBER}",
    "size": r"[1-9]\d{0,2}",
    "output": r"[1-9]\d?",
}
_ON_THE_HUB = re.compile(r"hf://([^/]+/[^/@]+)(?:@(refs/[^/]+/[^/]+|[^/]+))?/(.+)")
_LARGEST_USUAL_SIDE = 160


def split(model: str) -> tuple[str, dict[str, str]]:
    """The file, and the options that follow it."""
    options: dict[str, str] = {}
    while not Path(model).exists():
        last = re.fullmatch(r"(.+),\s*(\w+)=([^,/]*)", model)
        if not last:
            break
        model, name, value = last[1], last[2].lower(), last[3].strip().lower()
        if name not in _FORMS or not re.fullmatch(_FORMS[name], value):
            raise BioveilError(
                f"{name}={value} is no option of a model file. They are order=rgb or bgr, "
                "range=LOW:HIGH as in 0:255, size=PIXELS and output=NUMBER."
            )
        options.setdefault(name, value)
    return model, options


def read(model: str) -> Blueprint:
    """Read the file, and apply the options that follow its name."""
    name, options = split(model)
    if name.startswith(HUB):
        path, beside = _from_the_hub(name)
    else:
        path = Path(name).expanduser()
        beside = partial(_in_the_same_folder, path)
    if not path.is_file():
        raise BioveilError(f"{path} is not a model file.")
    if path.suffix.lower() == ".onnx":
        blueprint, stated = _read_onnx(path, beside)
        options = stated | options
    else:
        from bioveil.foreign import state_dicts  # which an ONNX file need not wait for

        blueprint = state_dicts.read(path)
    blueprint["name"] = path.stem
    blueprint["size"] = _size(path, blueprint["size"], int(options.get("size", 0)))
    blueprint["order"] = options.get("order")
    if "output" in options:
        blueprint["output"] = int(options["output"])
    if "range" in options:
        low, high = map(float, options["range"].split(":"))
        if low >= high:
            raise BioveilError(f"range=LOW:HIGH must rise, as 0:255 does. Got {options['range']}.")
        blueprint["range"] = [low, high]
    return blueprint


def channels_last(shape: list[Any]) -> bool:
    """Whether an ONNX input of this shape is (B, H, W, 3)."""
    return bool(shape[3] == 3 and shape[1] != 3)


def _size(path: Path, fixed: int, given: int) -> int:
    if given and fixed and given != fixed:
        raise BioveilError(f"{path} takes images of {fixed} pixels, and not of {given}.")
    if not given and not fixed:
        raise BioveilError(
            f"{path} leaves the size of its images open. Add the side that it was trained on, as "
            f"in {path.name},size=112."
        )
    if not given and fixed > _LARGEST_USUAL_SIDE:
        raise BioveilError(
            f"{path} takes images of {fixed} pixels, as detectors and classifiers do. If it is a "
            f"face recogniser, name it as {path.name},size={fixed}."
        )
    return given or fixed


def _read_onnx(path: Path, beside: Callable[[str], Path]) -> tuple[Blueprint, dict[str, str]]:
    """The graph with all its weights, and the options that its metadata states."""
    import onnx

    try:
        model = onnx.load(path, load_external_data=False)
        _load_external_data(model, path, beside)
        content = model.SerializeToString()
    except BioveilError:
        raise
    except Exception as error:  # protobuf's, or onnx's own
        raise BioveilError(
            f"{path} is damaged, is over 2 GB with its weights, or is not ONNX "
            f"({type(error).__name__})."
        ) from error
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value.type.tensor_type for value in model.graph.input if value.name not in weights]
    shapes = [[max(dim.dim_value, 0) for dim in value.shape.dim] for value in inputs]  # 0 is open
    colours = height = width = -1
    if len(shapes) == 1 and len(shapes[0]) == 4:
        shape = shapes[0]
        colours, height, width = (shape[3], *shape[1:3]) if channels_last(shape) else shape[1:]
    if colours not in (0, 3) or height != width:
        raise BioveilError(
            f"{path} is no face recogniser that bioveil can feed. That takes one square colour "
            f"image, (B, 3, side, side) or (B, side, side, 3), and this takes {shapes}."
        )
    whole_numbers = {onnx.TensorProto.UINT8: [0.0, 255.0], onnx.TensorProto.INT8: [-128.0, 127.0]}
    blueprint = {
        "onnx": torch.frombuffer(bytearray(content), dtype=torch.uint8),
        "range": whole_numbers.get(inputs[0].elem_type),
        "size": height,
    }
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return blueprint, split(f"{STATED},{metadata.get(STATED, '')}")[1]


def _load_external_data(model: Any, path: Path, beside: Callable[[str], Path]) -> None:
    """Bring in the weights that lie in other files. onnx's own loader refuses a hub's links."""
    from onnx import external_data_helper

    attributes = [attribute.t for node in model.graph.node for attribute in node.attribute]
    for tensor in *model.graph.initializer, *attributes:
        if not external_data_helper.uses_external_data(tensor):
            continue
        location = next(entry for entry in tensor.external_data if entry.key == "location")
        if location.value.startswith("/") or ".." in PurePosixPath(location.value).parts:
            raise BioveilError(f"{path} names weights outside its folder: {location.value}.")
        file = beside(location.value).resolve()
        location.value = file.name
        external_data_helper.load_external_data_for_tensor(tensor, str(file.parent))


def _in_the_same_folder(graph: Path, name: str) -> Path:
    file = graph.parent / name
    if not file.is_file():
        raise BioveilError(f"{graph} keeps its weights in {name}. Put that file beside it.")
    # In a cache of the hub both are links, into one folder.
    if not file.resolve().is_relative_to(graph.resolve().parent):
        raise BioveilError(f"{file} links to another folder than {graph.name}'s. Copy it there.")
    return file


def _from_the_hub(name: str) -> tuple[Path, Callable[[str], Path]]:
    """The file, and a function that downloads another from its folder."""
    from huggingface_hub import hf_hub_download

    parts = _ON_THE_HUB.fullmatch(name)
    if not parts:
        raise BioveilError(f"Name a file on the hub as hf://OWNER/REPOSITORY/FILE, not {name}.")
    repository, revision, file = parts[1], parts[2] and unquote(parts[2]), PurePosixPath(parts[3])

    @cache
    def download(other: str) -> Path:
        try:
            return Path(hf_hub_download(repository, str(file.parent / other), revision=revision))
        except Exception as error:  # the hub and the network each raise their own
            raise BioveilError(
                f"Cannot download {other} for {name} ({type(error).__name__}). Check the name and "
                "the connection. A gated or private repository needs `hf auth login` first."
            ) from error

    return download(file.name), download
