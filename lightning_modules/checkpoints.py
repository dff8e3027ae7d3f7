"""What every bioveil checkpoint carries, the checks before one is loaded, and the one loader."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import yaml
from jsonargparse import ArgumentParser
from lightning import LightningModule

from bioveil.components import class_path, resolve
from bioveil.errors import BioveilError
from bioveil.files import check_format, read_checkpoint
from bioveil.upgrade import ADDED

CHECKPOINT_FORMAT = 1
_FACE = "face"  # the kind of a checkpoint that names none
_OF_LOADING = {"map_location", "weights_only"}
Module = TypeVar("Module", bound=LightningModule)


class OwnClass(LightningModule):
    """A module whose `load_from_checkpoint` gives the subclass that wrote the checkpoint."""

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *arguments: Any, **options: Any) -> Self:
        if isinstance(checkpoint_path, str | Path) and set(options) <= _OF_LOADING:
            with suppress(BioveilError):  # which Lightning's own way then explains
                saved = read_checkpoint(Path(checkpoint_path), "", mmap=True)
                kind = recorded_class(saved, Path(checkpoint_path), cls)
                if kind is not cls:
                    return restore(saved, rebuild(kind, saved["hyper_parameters"]))
        return super().load_from_checkpoint(checkpoint_path, *arguments, **options)


def stamp(checkpoint: dict[str, Any], kind: str, module: LightningModule) -> None:
    checkpoint.update(bioveil_format=CHECKPOINT_FORMAT, bioveil_kind=kind)
    checkpoint["bioveil_class"] = class_path(type(module))


def as_stored(model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Give a face model's `protection` the keys, in the order, that every checkpoint has for it.

    HFCF's is stored as `encoder` and, after the backbone, `noise`. Any other is stored as
    `upload_protection`. A gallery's fingerprint covers both the keys and their order.
    """
    names = [name.removeprefix(prefix) for name in state if name.startswith(prefix)]
    noise = [name for name in names if name.startswith("protection.noise.")]
    if noise and not model.hparams["protection"]:
        names = [name for name in names if name not in noise]
        head = names.index("head.weight")
        names[head:head] = noise
    for name in names:
        state[prefix + _replaced(name, _stored_prefixes(model))] = state.pop(prefix + name)


def as_held(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    prefixes = {prefix + stored: prefix + held for held, stored in _stored_prefixes(model).items()}
    for name in list(state):
        state[_replaced(name, prefixes)] = state.pop(name)


def _stored_prefixes(model: Any) -> dict[str, str]:
    if model.hparams["protection"]:
        return {"protection.": "upload_protection."}
    return {"protection.encoder.": "encoder.", "protection.noise.": "noise."}


def _replaced(name: str, prefixes: dict[str, str]) -> str:
    for old, new in prefixes.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def kind_of(checkpoint: dict[str, Any]) -> str:
    return str(checkpoint.get("bioveil_kind", _FACE))


def recorded_class(checkpoint: dict[str, Any], path: Path, base: type[Module]) -> type[Module]:
    """Release 0.1.0 recorded it only in the config.yaml of the checkpoint's run."""
    name, config = checkpoint.get("bioveil_class"), path.absolute().parent.parent / "config.yaml"
    if name is None and path.absolute().parent.name == "checkpoints" and config.is_file():
        name = yaml.safe_load(config.read_bytes())["model"]["class_path"]
    return base if name is None else resolve(str(path), name, base)


def rebuild(kind: type[Module], options: dict[str, Any]) -> Module:
    """Lightning also saves the options that a subclass fixes, and so does not take."""
    if not kind.__module__.startswith("bioveil."):
        added = ArgumentParser().add_class_arguments(kind, fail_untyped=False)
        taken = {name.partition(".")[0] for name in added} or set(options)
        options = {name: value for name, value in options.items() if name in taken}
    return kind(**options)


def restore(checkpoint: dict[str, Any], module: Module) -> Module:
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"])
    return module


def load(checkpoint: dict[str, Any], path: Path, kind: str, base: type[Module]) -> Module:
    """The model that wrote the checkpoint at `path`, as its own class and in evaluation mode."""
    check_kind(checkpoint, kind, path)
    module = rebuild(recorded_class(checkpoint, path, base), checkpoint["hyper_parameters"])
    return restore(checkpoint, module).eval()


def check_kind(checkpoint: Any, kind: str, what: object = "This checkpoint") -> None:
    if not isinstance(checkpoint, dict) or "bioveil_format" not in checkpoint:
        raise BioveilError(f"{what} was not written by bioveil.")
    check_format(str(what), checkpoint["bioveil_format"], CHECKPOINT_FORMAT)
    if kind_of(checkpoint) != kind:
        raise BioveilError(
            f"{what} is from a {kind_of(checkpoint)} run, where a {kind} run's is needed."
        )


def check_class(checkpoint: dict[str, Any], module: LightningModule) -> None:
    """By name, since a script's class is in `__main__` only while it trains."""
    name = checkpoint.get("bioveil_class", "Module")
    if name.rpartition(".")[2] not in (base.__name__ for base in type(module).__mro__):
        raise BioveilError(
            f"The checkpoint is of the class {name}, not {type(module).__name__}. Pass its run "
            "to -c, or load it with that class."
        )


def check_options(
    checkpoint: dict[str, Any], module: LightningModule, names: Iterable[str]
) -> None:
    """Networks with weights of the same shapes would load each other's in silence."""
    saved, given = checkpoint["hyper_parameters"], module.hparams
    saved = {name: saved.get(name, ADDED.get(f"model.{name}")) for name in names}
    differing = [f"{n}: {v}, not {given.get(n)}" for n, v in saved.items() if v != given.get(n)]
    if differing:
        raise BioveilError(
            f"The checkpoint was trained with {'; '.join(differing)}. Pass its run to -c."
        )
