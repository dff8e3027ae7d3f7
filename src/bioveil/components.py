"""Build a user's own class from plain data, which a `weights_only` checkpoint can hold."""

import inspect
import json
import pkgutil
from typing import Any

from bioveil.errors import BioveilError

Component = str | dict[str, Any]


def is_custom(component: Component) -> bool:
    """Built-in names have no dot."""
    return not isinstance(component, str) or "." in component


def instantiate(option: str, component: Component, base: type, *arguments: int) -> Any:
    """From `package.Class`, or `{class_path: package.Class, init_args: {...}}`."""
    spec: dict[str, Any] = {"class_path": component} if isinstance(component, str) else component
    if not isinstance(spec, dict) or not {"class_path"} <= set(spec) <= {"class_path", "init_args"}:
        raise BioveilError(
            f"{option} takes a built-in name, a class path, or a mapping with class_path and "
            f"init_args. Got {component!r}."
        )
    kind = resolve(option, spec["class_path"], base)
    try:
        return kind(*arguments, **spec.get("init_args", {}))
    except TypeError as error:
        raise BioveilError(f"{option}: cannot build {spec['class_path']}: {error}.") from error


def resolve(option: str, path: str, base: type) -> Any:
    try:
        kind = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise BioveilError(
            f"{option}: cannot import {path} ({error}). Install it or add it to PYTHONPATH."
        ) from error
    # The path may come from a checkpoint, and must not be able to call just anything.
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise BioveilError(f"{option}: {path} is not a subclass of {class_path(base)}.")
    return kind


def is_own(value: object) -> bool:
    """Whether its class is a user's."""
    return not type(value).__module__.startswith(("bioveil.", "builtins", "torch."))


def describe(instance: object) -> dict[str, Any]:
    """What `instantiate` rebuilds it from. Each argument is read from the attribute of its name."""
    path, names = class_path(type(instance)), inspect.signature(type(instance)).parameters
    try:
        options = json.loads(json.dumps({name: getattr(instance, name) for name in names}))
    except (AttributeError, TypeError) as error:
        raise BioveilError(
            f"{path} must keep each argument as plain data in an attribute of the same name, as a "
            f"dataclass does: {error}."
        ) from error
    return {"class_path": path, "init_args": options}


def class_path(kind: type) -> str:
    """Under the package that exports it, so that a checkpoint survives its file moving."""
    parts = kind.__module__.split(".")
    for length in range(1, len(parts)):
        package = ".".join(parts[:length])
        if getattr(pkgutil.resolve_name(package), kind.__name__, None) is kind:
            return f"{package}.{kind.__name__}"
    return f"{kind.__module__}.{kind.__qualname__}"
