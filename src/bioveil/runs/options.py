"""What a run is asked for: its configs, and the options that override them.

Nothing here imports torch, so that a mistake in a command is answered at once.
"""

import argparse
import json
import os
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from bioveil import configs
from bioveil.components import class_path
from bioveil.errors import BioveilError
from bioveil.upgrade import upgrade

PACKAGED = Path(configs.__file__).parent
SCALES = "demo", "desk", "adapted", "paper"
# What a run's options begin with: those that every run of a table may share, and the others.
_OF_FACES = "verification", "identification", "groups", "matching", "umap", "retrieval", "channels"
_SHARED = "model", "data", "trainer", "drift", *_OF_FACES
_OF_ONE_RUN = "out", "runs", "ckpt_path", "start_from", "evaluate", "seed_everything"
NO_CONFIG = "Name a scale and a row, as in -c face/desk -c face/dctdp-ff, or a run."
_MOST_KEYS = 100_000
Keys = tuple[str, ...]
Values = Mapping[str, Any] | Iterable[tuple[str, Any]]


@dataclass(frozen=True)
class Options:
    """`values` has names such as `model.lr` in the order given, each with its value as typed.

    A flag without a value, such as `print_config`, has `...`.
    """

    configs: tuple[str, ...] = ()
    values: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, *configs: object) -> Self:
        return cls(tuple(map(_text, configs)))

    @classmethod
    def typed(cls, arguments: Sequence[str]) -> "Options":
        """From a command line."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("-c", "--config", action="append", default=[])
        try:
            known, words = parser.parse_known_args(arguments)
        except argparse.ArgumentError as error:
            raise BioveilError(str(error)) from error
        values: list[tuple[str, Any]] = []
        for word in words:
            if word.startswith("--"):
                name, given, value = word[2:].partition("=")
                values.append((name, value if given else ...))
            elif values and values[-1][1] is ...:
                values[-1] = values[-1][0], word
            else:
                raise BioveilError(f"{word} belongs to no option. A config goes after -c.")
        return cls.of(*known.config) | values

    def __or__(self, later: "Options | Values") -> "Options":
        if isinstance(later, Options):
            return Options(self.configs + later.configs, self.values + later.values)
        configs, values = list(self.configs), list(self.values)
        for name, value in later.items() if isinstance(later, Mapping) else later:
            if name.removeprefix("--") == "config":  # as a sweep varies it
                configs.append(_text(value))
            else:
                values.append((name.removeprefix("--"), value if value is ... else _text(value)))
        return Options(tuple(configs), tuple(values))

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.values]

    def get(self, *names: str) -> str | None:
        """The last value under any of these names."""
        given = [value for name, value in self.values if name in names and value is not ...]
        return given[-1] if given else None

    def where(self, holds: Callable[[str], object]) -> "Options":
        return Options(self.configs, tuple(pair for pair in self.values if holds(pair[0])))

    def without(self, *names: str) -> "Options":
        """Those options, and any below them."""
        below = tuple(name + mark for name in names for mark in ".+")
        return self.where(lambda name: name not in names and not name.startswith(below))

    def arguments(self) -> list[str]:
        """For a parser or a new process. A flag overrides every config, wherever it was typed."""
        flags = (f"--{name}" if v is ... else f"--{name}={v}" for name, v in self.values)
        return [*(f"--config={config}" for config in self.configs), *flags]


def run_options(command: str, arguments: Sequence[str]) -> Options:
    """The options of `fit` or a command like it, as far as they can be checked by name alone."""
    options = Options.typed(arguments)
    known = *_SHARED, *_OF_ONE_RUN, "print_config", *(["set"] if command == "rescore" else [])
    for name, value in options.values:
        # The parser takes any unique beginning of an option's name.
        if not any(part.startswith(_first_part(name)) for part in known):
            raise BioveilError(f"Unknown option --{name}. See bioveil {command} --help.")
        if value is ... and not ("print_config".startswith(name) or name.endswith(".help")):
            raise BioveilError(f"--{name} needs a value.")
    for name in options.configs:
        config_path(name)
    if not options.configs and not options.values:
        raise BioveilError(NO_CONFIG)
    return options


def run_overrides(words: Sequence[str]) -> Options:
    """The options of `fit` that another command passes on to its runs."""
    options = Options.typed(words)
    unknown = options.where(lambda name: _first_part(name) not in _SHARED or ".help" in name)
    if unknown.arguments():
        raise BioveilError(f"Unknown option {unknown.arguments()[0]}. See the command's --help.")
    return options


def _first_part(name: str) -> str:
    return name.partition(".")[0].rstrip("+")


def _text(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return "null" if value == "None" else os.fspath(value)  # as a W&B agent writes null
    if isinstance(value, type):
        return class_path(value)
    return json.dumps(value, default=_plain)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, type | os.PathLike):
        raise BioveilError(f"An option takes plain data or a class, and {value!r} is neither.")
    return _text(value)


def config_names() -> list[str]:
    paths = (path for path in PACKAGED.rglob("*.yaml") if path.parent.name != "tables")
    return sorted(path.relative_to(PACKAGED).with_suffix("").as_posix() for path in paths)


def config_path(name: str) -> Path:
    """A file, a run folder's config, or a packaged config by name."""
    path = Path(name).expanduser()
    for candidate in path, path / "config.yaml", PACKAGED / f"{name}.yaml", PACKAGED / name:
        if candidate.is_file():
            return candidate
    raise BioveilError(f"-c {name} is not a file, a run, or one of: {', '.join(config_names())}.")


def read_yaml(path: Path) -> Any:
    from jsonargparse import get_loader

    try:
        key_lines(path)
        # With this loader, 1e-4 is a number.
        return upgrade(get_loader("yaml")(path.read_text(encoding="utf-8")))
    except (yaml.YAMLError, UnicodeDecodeError, RecursionError) as error:
        raise BioveilError(f"{path} is not YAML in UTF-8: {error}") from error


def key_lines(path: Path) -> dict[Keys, int]:
    """The line of each key, in the file's order. YAML would drop a repeated one in silence."""
    lines: dict[Keys, int] = {}
    root = yaml.compose(path.read_text(encoding="utf-8"), yaml.SafeLoader)
    for count, (keys, line) in enumerate(_keys(root)):
        if count > _MOST_KEYS:
            raise BioveilError(
                f"{path} has over {_MOST_KEYS:,} entries once its aliases are expanded. Use fewer."
            )
        if keys in lines:
            raise BioveilError(
                f"{path} has {'.'.join(keys)} twice, on lines {lines[keys]} and {line}. Join them."
            )
        if line is not None:
            lines[keys] = line
    return lines


def _keys(node: yaml.Node | None, above: Keys = ()) -> Iterator[tuple[Keys, int | None]]:
    """Every key with its line, and every place in a list with None."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.YAMLError(f"the key on line {key.start_mark.line + 1} is not a name")
            yield (*above, key.value), key.start_mark.line + 1
            yield from _keys(value, (*above, key.value))
    elif isinstance(node, yaml.SequenceNode):
        for place, value in enumerate(node.value):
            yield (*above, str(place)), None
            yield from _keys(value, (*above, str(place)))


def class_of(part: Any, package: str = "") -> type | None:
    """The class that a part of a config names. The parser reports a wrong name."""
    path: Any = part.get("class_path") if isinstance(part, dict) else part
    with suppress(ImportError, AttributeError, ValueError, TypeError):
        named = pkgutil.resolve_name(path if "." in path else f"{package}:{path}")
        return named if isinstance(named, type) else None
    return None
