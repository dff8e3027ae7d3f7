"""W&B sweep files: checking one, and drawing its trials as W&B would."""

import math
import random
import re
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
import yaml

from bioveil.errors import BioveilError
from bioveil.recognizers.base import source_of
from bioveil.runs.options import SCALES, Options, key_lines, read_yaml
from bioveil.runs.run import Run
from bioveil.runs.tasks import KINDS
from bioveil.tables import sweep_path

with warnings.catch_warnings(action="ignore"):  # it was written for pydantic 1
    import sweeps
    from sweeps.config.schema import validator
    from sweeps.params import HyperParameter

Parameters = dict[str, Any]
_SCALE = re.compile(rf"^((?:face|palm)/)({'|'.join(SCALES)})$")
_COMMANDS = "fit", "rescore"


def is_scoring(option: str) -> bool:
    """Whether saved embeddings can show its effect."""
    return option.partition(".")[0] in KINDS["face"].scorers


@dataclass(frozen=True)
class Sweep:
    """`command` is `fit` or `rescore`, and `options` what the file gives it in every trial."""

    name: str
    content: dict[str, Any]
    command: str
    options: Options
    source: Run | None = None

    @property
    def metric(self) -> str:
        return str(self.content["metric"]["name"])

    @property
    def scale(self) -> str | None:
        return next((match[2] for match in map(_SCALE.match, self.options.configs) if match), None)

    @property
    def typed(self) -> list[str]:
        """The options as words, but for where the data lies."""
        return self.options.without("data.root").arguments()

    def for_wandb(self) -> str:
        command = ["${env}", "bioveil", self.command, *self.options.arguments(), "${args}"]
        return yaml.safe_dump(self.content | {"command": command}, sort_keys=False)

    def of_run(self, source: Path) -> "Sweep":
        """Rescoring that run, in place of the one that the file's configs train."""
        if self.command != "rescore":
            raise BioveilError(f"--run is for sweeps of saved embeddings, and {self.name} trains.")
        for name in self.content["parameters"]:
            if not is_scoring(name):
                raise BioveilError(f"--run fixes the model, so the sweep cannot vary {name}.")
        path = source.expanduser().absolute()
        options = Options.of(path) | self.options.where(is_scoring).values
        return replace(self, options=options, source=Run(path))

    def grid(self, count: int) -> list[Parameters]:
        """The first `count` trials of a grid.

        W&B's library lists a whole grid, which may be huge. So it gets only those values of each
        parameter that these trials reach. The last parameter in the alphabet changes fastest.
        """
        parameters, needed = {}, count
        for name, parameter in sorted(self.content["parameters"].items(), reverse=True):
            values = _first_values(HyperParameter(name, parameter), needed)
            parameters[name] = {"values": values} if values else parameter
            needed = math.ceil(needed / max(1, len(values)))
        return self._draw(self.content | {"parameters": parameters}, [], count)

    def propose(self, earlier: Sequence[tuple[Parameters, float | None]]) -> Parameters:
        """The next trial of a random or Bayesian search. An earlier one has its metric, or None."""
        runs = [
            sweeps.SweepRun(
                config={name: {"value": chosen} for name, chosen in parameters.items()},
                state=sweeps.RunState.pending if value is None else sweeps.RunState.finished,
                summaryMetrics={} if value is None else {self.metric: value},
            )
            for parameters, value in earlier
        ]
        # The library draws from the global generators, and a repeated sweep must draw the same.
        random.seed(len(runs))
        np.random.seed(len(runs))
        return self._draw(self.content, runs, 1)[0]

    def _draw(self, content: dict[str, Any], earlier: list[Any], count: int) -> list[Parameters]:
        try:
            runs = sweeps.next_runs(content, earlier, n=count)
        except (ValueError, TypeError) as error:
            raise BioveilError(f"W&B cannot search {self.name}: {error}") from error
        configs = [run.config for run in runs if run]
        return [{name: _plain(config[name]["value"]) for name in config} for config in configs]


def _first_values(parameter: Any, count: int) -> list[Any]:
    """As W&B's grid has them. None for a constant, or for a distribution that it will refuse."""
    config = parameter.config
    if parameter.type == HyperParameter.CATEGORICAL:
        return list({yaml.dump(value): value for value in config["values"]}.values())[:count]
    if parameter.type == HyperParameter.INT_UNIFORM:
        return list(range(config["min"], config["max"] + 1)[:count])
    if parameter.type == HyperParameter.Q_UNIFORM:
        start, stop, step = np.array([config["min"], config["max"], config["q"]])  # of one type
        return list(np.arange(start, min(stop, start + count * step), step)[:count].tolist())
    return []


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def load(
    name: str, scale: str | None, added: Options, data: str | None, teacher: str | None = None
) -> Sweep:
    """A file or a packaged name, at `scale`, with options `added` to its command."""
    path = sweep_path(name)
    content = read_yaml(path)
    _check(path, content)
    words = [str(word) for word in content.get("command", [])]
    start = next((i for i, word in enumerate(words) if word in _COMMANDS), None)
    if start is None or [word for word in words[start:] if "${" in word] != ["${args}"]:
        raise BioveilError(
            f"The command of {path} must run bioveil's fit or rescore, as in "
            "[${env}, bioveil, fit, -c, face/desk, ${args}] with one word on each line."
        )
    options = Options.typed([word for word in words[start + 1 :] if word != "${args}"])
    if scale and not any(map(_SCALE.match, options.configs)):
        raise BioveilError(f"--scale replaces a config such as face/desk, and {path} names none.")
    if scale:
        configs = tuple(_SCALE.sub(rf"\g<1>{scale}", config) for config in options.configs)
        options = replace(options, configs=configs)
    if teacher:
        added |= {"model.teacher": source_of(teacher)}
    for option in added.names:
        if option in content["parameters"]:
            raise BioveilError(f"--{option} would have no effect: the sweep varies it.")
    sweep = Sweep(content.get("name") or path.stem, content, words[start], options | added)
    if not data or sweep.scale == "demo":
        return sweep
    return replace(sweep, options=sweep.options | {"data.root": Path(data).expanduser().absolute()})


def _check(path: Path, content: Any) -> None:
    if not isinstance(content, dict):
        raise BioveilError(f"{path} is no W&B sweep: it needs method, metric and parameters.")
    fault = jsonschema.exceptions.best_match(validator.iter_errors(content))
    if fault:
        keys, lines = tuple(map(str, fault.absolute_path)), key_lines(path)
        line = next((lines[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in lines), 1)
        reason = textwrap.shorten(f"{'.'.join(keys)}: {fault.message}".lstrip(": "), 200)
        raise BioveilError(f"{path} is no W&B sweep. Line {line}: {reason}.")
    try:
        sweeps.SweepConfig(content)
    except (jsonschema.ValidationError, ValueError, TypeError, KeyError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        raise BioveilError(f"{path} is no W&B sweep: {reason}") from error
    if not content.get("metric", {}).get("name", "").startswith("val/"):
        raise BioveilError(
            f"The metric of {path} must be a validation rate, such as val/eer: a benchmark that "
            "chooses a setting is no longer a test."
        )
    for name, parameter in content["parameters"].items():
        if "parameters" in parameter:
            raise BioveilError(f"{path} nests {name}. Name parameters as flags, as in model.lr.")
