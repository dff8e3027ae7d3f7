"""`sweep`: run a W&B sweep file without an account, and rank its trials on validation data."""

import hashlib
import json
import math
import random
import re
import shlex
import sys
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema
import numpy as np
import pandas as pd
import yaml

from bioveil import files, rates
from bioveil.errors import BioveilError, require_at_least
from bioveil.metrics.protocols import flagged
from bioveil.recognizers.base import source_of
from bioveil.reports import plots
from bioveil.reports.documents import Document, Entry, Shown, as_table
from bioveil.runs.jobs import require_finished
from bioveil.runs.options import SCALES, Options, key_lines, read_yaml
from bioveil.runs.planner import Launch, Planner
from bioveil.runs.run import Run
from bioveil.runs.tasks import KINDS
from bioveil.tables import layout, sweep_path
from bioveil.tables.definition import Column
from bioveil.tables.table import Source, listings

with warnings.catch_warnings(action="ignore"):  # it was written for pydantic 1
    from sweeps import RunState, SweepConfig, SweepRun, next_runs
    from sweeps.config.schema import validator
    from sweeps.params import HyperParameter

SWEEP_FORMAT = 1
MOST_TRIALS = 1000  # SLURM's largest array, by default
Parameters = dict[str, Any]
_SCALE = re.compile(rf"^((?:face|palm)/)({'|'.join(SCALES)})$")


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
            SweepRun(
                config={name: {"value": chosen} for name, chosen in parameters.items()},
                state=RunState.pending if value is None else RunState.finished,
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
            configs = [run.config for run in next_runs(content, earlier, n=count) if run]
        except (ValueError, TypeError) as error:
            raise BioveilError(f"W&B cannot search {self.name}: {error}") from error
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
    start = next((i for i, word in enumerate(words) if word in ("fit", "rescore")), None)
    if start is None or [word for word in words[start:] if "${" in word] != ["${args}"]:
        raise BioveilError(
            f"The command of {path} must run bioveil's fit or rescore, as in "
            "[${env}, bioveil, fit, -c, face/desk, ${args}] with one word on each line."
        )
    options = Options.typed([word for word in words[start + 1 :] if word != "${args}"])
    if scale:
        if not any(map(_SCALE.match, options.configs)):
            raise BioveilError(f"--scale replaces a config such as face/desk, and {path} has none.")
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
        SweepConfig(content)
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


class Trial(NamedTuple):
    """One whose options were refused has no source."""

    parameters: Parameters
    source: Source | None
    refusal: str | None = None

    def value(self, metric: str) -> float | None:
        if not self.source or not self.source.is_finished():
            return None
        frame = self.source.frame()
        if metric not in rates.named(frame):
            raise BioveilError(f"No trial gives {metric}, only {', '.join(rates.named(frame))}.")
        return float(frame.loc[frame["set"] + "/" + frame["rate"] == metric, "value"].iloc[0])


def run(
    sweep: Sweep, out: Path, count: int | None, launch: Launch, show: Callable[[str], object]
) -> None:
    """Up to `count` trials in all."""
    limit, planner, method = _limit(sweep, count), Planner(out), sweep.content["method"]
    # Its name is free text. The same sweep finds the same folder, wherever its data lies.
    name = re.sub(r"[^\w.-]+", "-", sweep.name)[:50]
    typed = sweep.options.without("data.root").arguments()
    searched = [sweep.content[key] for key in ("method", "metric", "parameters")]
    digest = hashlib.sha256(json.dumps([searched, typed], default=str).encode())
    folder = out / f"sweep-{name}-{digest.hexdigest()[:8]}"
    record, command = folder / "sweep.json", shlex.join(["bioveil", *launch.command])
    drawn = files.read_json(record, SWEEP_FORMAT)["trials"] if record.exists() else []
    limit = min(limit, len(drawn)) if launch.collect else limit
    if method == "grid":
        drawn = sweep.grid(max(limit, len(drawn), 1))
        limit = min(limit, len(drawn))

    def save() -> None:
        files.write_json(record, {"format": SWEEP_FORMAT, "sweep": sweep.content, "trials": drawn})

    trials: list[Trial] = []
    rank = partial(write_ranking, sweep, trials, command, folder)
    # A Bayesian search learns from each trial. The others are all checked before the first runs.
    stepwise = method == "bayes" and launch.is_here
    for number in range(limit):
        if number == len(drawn):
            earlier = [(trial.parameters, trial.value(sweep.metric)) for trial in trials]
            drawn.append(sweep.propose(earlier))
        trials.append(_trial(sweep, planner, number, drawn[number]))
        source = trials[-1].source
        if stepwise and source:
            save()
            launch.run([source.job], rank)
    jobs = [trial.source.job for trial in trials if trial.source]
    refused = list(dict.fromkeys(trial.refusal for trial in trials if trial.refusal))
    if not jobs:
        raise BioveilError(refused[0] if refused else f"{folder} has no trials to collect.")
    if not launch.dry_run and not launch.collect:
        save()
    message = launch.hand_over(name, jobs, out / "slurm")
    if message:
        show(message)
        require_finished([], refused)
        return
    if not stepwise:
        launch.run(jobs, rank)
    show(f"{rank().text()}\nThe files are in {folder}.")
    require_finished(jobs, refused)


def _limit(sweep: Sweep, count: int | None) -> int:
    count = sweep.content.get("run_cap") if count is None else count
    if count is None and sweep.content["method"] != "grid":
        raise BioveilError(f"A {sweep.content['method']} search has no end: give --count.")
    count = len(sweep.grid(MOST_TRIALS + 1)) if count is None else count
    require_at_least("--", 1, count=count)
    if count > MOST_TRIALS:
        raise BioveilError(f"A sweep has at most {MOST_TRIALS} trials. Give a --count within that.")
    return int(count)


def _trial(sweep: Sweep, planner: Planner, number: int, parameters: Parameters) -> Trial:
    typed = {name: str(value) for name, value in parameters.items()}  # as W&B's agent does
    name, options = " ".join(f"{name}={typed[name]}" for name in typed), sweep.options | typed
    if options.get("out", "set"):
        raise BioveilError("A trial has a folder of its own, and scores val: drop --out and --set.")
    try:
        if sweep.command == "fit":
            job = planner.training(name, options | {"evaluate": "val"})
        else:
            training = options.where(lambda option: not is_scoring(option)) | {"evaluate": "val"}
            source = sweep.source or planner.training("the run to rescore", training)
            job = planner.rescoring(name, source, Options() | options.where(is_scoring).values)
    except BioveilError as error:
        print(f"Refused {name}: {error}", file=sys.stderr)
        return Trial(parameters, None, str(error))
    return Trial(parameters, Source(str(number), 0, job))


def write_ranking(sweep: Sweep, trials: Sequence[Trial], command: str, folder: Path) -> Document:
    """The refused and the unfinished come last. A trial's row is its number."""
    highest = sweep.content["metric"].get("goal") == "maximize"
    values = pd.Series([trial.value(sweep.metric) for trial in trials], dtype=float).rename(str)
    ranks = values.rank(method="min", ascending=not highest).astype("Int64")
    ranks = ranks.sort_values(kind="stable")
    order = {row: trials[int(row)] for row in ranks.index}
    sources = [
        trial.source for row, trial in order.items() if trial.source and pd.notna(ranks[row])
    ]
    frame = rates.joined(source.frame() for source in sources)
    # Beside the metric stands the same rate under other conditions, as own-key beside stolen-key.
    pattern = "[^/]+/" * sweep.metric.count("/") + re.escape(sweep.metric.rpartition("/")[2])
    names = [sweep.metric, *(name for name in rates.named(frame) if re.fullmatch(pattern, name))]
    columns = rates.pivot(frame, {name: name.partition("/")[::2] for name in names}, ranks.index[0])
    ranked = columns[sweep.metric]

    lines = pd.DataFrame([trial.parameters for trial in order.values()], ranks.index, dtype=object)
    varied = lines.map(str).rename(columns=lambda name: name.rpartition(".")[2])
    lines.insert(0, "rank", ranks)
    states = {row: "refused" if trial.refusal else "unfinished" for row, trial in order.items()}
    texts = [("Rank", ranks.astype(object).fillna(states).map(str)), *varied.items()]
    block = [Shown(str(name), "", dict(text.map(Entry))) for name, text in texts]
    for name, cells in columns.items():
        block.append(layout.measured(name, Column(name, name), "val", cells, 1))
        for place, end in enumerate(["", " low", " high"]):
            lines[name + end] = {row: cell.estimate[place] for row, cell in cells.items()}
    lines["flags"] = {row: ", ".join(cell.flags) for row, cell in ranked.items()}
    lines["run"] = {source.row: str(source.job.run.path) for source in sources}

    labels = {row: f"{ranks[row]}. {', '.join(varied.loc[row])}" for row in ranked}
    labelled = {name: {labels[row]: cells[row] for row in cells} for name, cells in columns.items()}
    typed = " ".join(sweep.options.without("data.root").arguments())
    notes = [
        f"Each trial is bioveil {sweep.command} {typed}.",
        f"Ranked by {sweep.metric}, the {'highest' if highest else 'lowest'} first, on validation "
        "identities: the first's rate is optimistic, and none is a benchmark's or says anything of "
        "privacy.",
        f"Percent [95% interval]. {layout.ARROWS.format('the first')}",
        *layout.notes_on_flags(labelled),
    ]
    if "early_terminate" in sweep.content:
        notes.append("Every trial ran to its end, since only W&B's agent follows early_terminate.")
    apart = ", ".join(str(ranks[row]) for row in list(ranked)[1:] if not ranked[row].difference)
    if apart:
        notes.append(f"Scored on other data than the first, so not comparable or tested: {apart}.")
    where = sweep.source.path.name if sweep.source else sweep.scale and f"{sweep.scale} scale"
    title = f"Sweep {sweep.name}, {where}" if where else f"Sweep {sweep.name}"
    document = Document(title, notes, [as_table(block)])
    document.listings = {"command": command, "sweep": sweep.for_wandb()} | listings(sources)
    document.findings = [f"This ranks {len(sources)} trials by {rates.readable(sweep.metric)}."]
    if sources:
        document.findings.append(f"The first has {sources[0].job.name}.")
        document.figures = [folder / "ranking.png"]
        heading = flagged(f"{title}: {', '.join(varied)}", layout.common_flags(ranked.values()))
        plots.intervals(document.figures[0], heading, labelled)
    files.write_frame(folder / "ranking.csv", lines)
    files.write_text(folder / "ranking.md", document.markdown())
    files.write_text(folder / "report.html", document.html())
    return document
