"""`sweep`: run a W&B sweep file without an account, and rank its trials on validation data."""

import hashlib
import json
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from bioveil import files, rates
from bioveil.errors import BioveilError, require_at_least
from bioveil.metrics.protocols import flagged
from bioveil.reports import plots
from bioveil.reports.documents import Document, Entry, Shown, as_table
from bioveil.runs.jobs import Job, require_finished
from bioveil.runs.options import Options
from bioveil.runs.planner import Launch, Planner
from bioveil.tables import layout
from bioveil.tables.definition import Column
from bioveil.tables.sweep_file import Parameters, Sweep, is_scoring
from bioveil.tables.table import Source, listings

SWEEP_FORMAT = 1
MOST_TRIALS = 1000  # SLURM's largest array, by default


class Trial(NamedTuple):
    """One whose options were refused has no source."""

    parameters: Parameters
    source: Source | None
    refusal: str | None = None

    def value(self, metric: str) -> float | None:
        if not self.source or not self.source.job.is_finished():
            return None
        frame = self.source.frame()
        values = dict(zip(frame["set"] + "/" + frame["rate"], frame["value"], strict=True))
        if metric not in rates.named(frame):
            raise BioveilError(f"No trial gives {metric}, only {', '.join(rates.named(frame))}.")
        return float(values[metric])


def run(
    sweep: Sweep, out: Path, count: int | None, launch: Launch, show: Callable[[str], object]
) -> None:
    """Up to `count` trials in all."""
    limit, planner, method = _limit(sweep, count), Planner(out), sweep.content["method"]
    # Its name is free text. The same sweep finds the same folder, wherever its data lies.
    name = re.sub(r"[^\w.-]+", "-", sweep.name)[:50]
    searched = [sweep.content[key] for key in ("method", "metric", "parameters")]
    digest = hashlib.sha256(json.dumps([searched, sweep.typed], default=str).encode())
    folder = out / f"sweep-{name}-{digest.hexdigest()[:8]}"
    record, command = folder / "sweep.json", shlex.join(["bioveil", *launch.command])
    drawn = files.read_json(record, SWEEP_FORMAT)["trials"] if record.exists() else []
    if launch.collect:
        limit = min(limit, len(drawn))
    if method == "grid":
        drawn = sweep.grid(max(limit, len(drawn), 1))
        limit = min(limit, len(drawn))

    def save() -> None:
        files.write_json(record, {"format": SWEEP_FORMAT, "sweep": sweep.content, "trials": drawn})

    trials: list[Trial] = []
    # A Bayesian search learns from each trial. The others are all checked before the first runs.
    stepwise = method == "bayes" and launch.is_here
    for number in range(limit):
        if number == len(drawn):
            earlier = [(trial.parameters, trial.value(sweep.metric)) for trial in trials]
            drawn.append(sweep.propose(earlier))
        trials.append(_trial(sweep, planner, number, drawn[number]))
        if stepwise:
            save()
            launch.run(_jobs(trials[-1:]), lambda: write_ranking(sweep, trials, command, folder))
    jobs = _jobs(trials)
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
        launch.run(jobs, lambda: write_ranking(sweep, trials, command, folder))
    show(f"{write_ranking(sweep, trials, command, folder).text()}\nThe files are in {folder}.")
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


def _jobs(trials: Sequence[Trial]) -> list[Job]:
    return [trial.source.job for trial in trials if trial.source]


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
    columns = rates.pivot(frame, _beside(sweep.metric, frame), ranks.index[0])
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
    notes = [
        f"Each trial is bioveil {sweep.command} {' '.join(sweep.typed)}.",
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


def _beside(metric: str, frame: pd.DataFrame) -> dict[str, tuple[str, str]]:
    """The metric, then the same rate under other conditions, such as own-key beside stolen-key."""
    ending, depth = f"/{metric.rpartition('/')[2]}", metric.count("/")
    alike = [name for name in rates.named(frame) if name.endswith(ending)]
    return {name: name.partition("/")[::2] for name in (metric, *alike) if name.count("/") == depth}
