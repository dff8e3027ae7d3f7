"""From whatever names a model to a `Recognizer`. A foreign file needs no Lightning."""

import re
from os import PathLike, fspath
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from bioveil import files
from bioveil.components import instantiate
from bioveil.errors import BioveilError
from bioveil.foreign import model_file
from bioveil.foreign.network import ForeignNetwork
from bioveil.recognizers.base import Recognizer

Model = str | PathLike[str] | dict[str, Any] | Recognizer
_LENT: WeakValueDictionary[str, Recognizer] = WeakValueDictionary()


def load_recognizer(model: Model, client: str | None = None, kind: str | None = None) -> Recognizer:
    """Load a run, a checkpoint, a foreign file, a class path or its mapping, or take an instance.

    `client` names one model of a federation. A model of another `kind` is refused.
    """
    if isinstance(model, str):
        model = _LENT.get(model, model)
    if isinstance(model, Recognizer):
        recognizer = model
    elif isinstance(model, dict) or _is_class_path(model):
        recognizer = instantiate("The model", model, Recognizer)  # type: ignore[arg-type]
    else:
        recognizer = _from_file(fspath(model), client, kind)
    if client and getattr(recognizer, "client", None) is None:
        raise BioveilError(f"--client is for a federation of palms, and {recognizer.name} is none.")
    if kind not in (None, recognizer.kind):
        raise BioveilError(
            f"{recognizer.name} is for {recognizer.kind}s, and a {kind} model is needed."
        )
    return recognizer.eval()


def source_of(model: Model) -> str | dict[str, Any]:
    """The model as a config can hold it. An instance is known to this process alone."""
    if isinstance(model, Recognizer):
        name = f"{model.name}, a Python object with fingerprint {model.fingerprint}"
        _LENT[name] = model
        return name
    if isinstance(model, dict) or _is_class_path(model) or str(model).startswith(model_file.HUB):
        return model  # type: ignore[return-value]
    return str(Path(model).expanduser().absolute())


def _is_class_path(model: object) -> bool:
    return bool(
        isinstance(model, str)
        and re.fullmatch(r"[\w.]+\.[A-Z]\w*", model)
        and not Path(model).exists()
    )


def _from_file(model: str, client: str | None, kind: str | None) -> Recognizer:
    name, options = model_file.split(model)
    if name.startswith(model_file.HUB):
        return Foreign(model)
    path = files.checkpoint_of(name)
    if path.suffix.lower() == ".onnx" or not _is_ours(path):
        return Foreign(model)
    if options:
        raise BioveilError(f"{name} is bioveil's own, and takes no {min(options)}.")
    from bioveil.recognizers.trained import load_trained  # Lightning takes seconds

    return load_trained(path, client, kind)


def _is_ours(path: Path) -> bool:
    try:
        return "bioveil_format" in files.read_checkpoint(path, "", mmap=True)
    except BioveilError:
        return path.match("checkpoints/*") and (path.parents[1] / "run.json").exists()


class Foreign(Recognizer):
    """Someone else's face model, from its file."""

    def __init__(self, model: str) -> None:
        super().__init__()
        self.network = ForeignNetwork(model_file.read(model))
        self.size = self.network.size

    @property
    def name(self) -> str:
        return str(self.network.name)

    @property  # type: ignore[misc]
    def fingerprint(self) -> str:
        return self.network.fingerprint

    def made(self, fingerprint: str) -> bool:
        """Ask before anything is embedded, and it keeps the range and order of those templates."""
        return self.network.made(fingerprint)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)  # type: ignore[no-any-return]
