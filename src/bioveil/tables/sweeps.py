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
from bioveil.reports.documents import Document
from bioveil.runs.jobs import Job, require_finished
from bioveil.runs.options import Options
from bioveil.runs.planner import Launch, Planner
from bioveil.tables import layout
from bioveil.tables.sweep_file import Parameters, Sweep, is_scoring
from bioveil.tables.table import Source, listings

SWEEP_FORMAT = 1
MOST_TRIALS = 1000  # SLURM's largest array, by default
_MOST_PLOTTED = 40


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
            raise BioveilError(
                f"No trial gives {metric}. Its rates are {', '.join(rates.named(frame))}."
            )
        return float(frame.loc[frame["set"] + "/" + frame["rate"] == metric, "value"].iloc[0])


def run(
    sweep: Sweep, out: Path, count: int | None, launch: Launch, show: Callable[[str], object]
) -> None:
    """Up to `count` trials in all."""
    limit, planner, folder = _limit(sweep, count), Planner(out), out / _folder_name(sweep)
    record, command = folder / "sweep.json", shlex.join(["bioveil", *launch.command])
    drawn = files.read_json(record, SWEEP_FORMAT)["trials"] if record.exists() else []
    if sweep.method == "grid":
        limit = min(limit, len(drawn)) if launch.collect else limit
        drawn = sweep.grid(max(limit, len(drawn), 1))
    trials = [_trial(sweep, planner, *numbered) for numbered in enumerate(drawn[:limit])]

    def save() -> None:
        files.write_json(record, {"format": SWEEP_FORMAT, "sweep": sweep.content, "trials": drawn})

    def advance(some: Sequence[Trial]) -> None:
        save()
        launch.run(_jobs(some), lambda: write_ranking(sweep, trials, command, folder))

    # A Bayesian search learns from each trial. The others are all checked before the first runs.
    stepwise = sweep.method == "bayes" and launch.is_here
    if stepwise and trials:
        advance(trials)
    while len(trials) < limit and sweep.method != "grid" and not launch.collect:
        drawn.append(sweep.propose([(t.parameters, t.value(sweep.metric)) for t in trials]))
        trials.append(_trial(sweep, planner, len(trials), drawn[-1]))
        if stepwise:
            advance(trials[-1:])
    jobs = _jobs(trials)
    refused = list(dict.fromkeys(trial.refusal for trial in trials if trial.refusal))
    if not jobs:
        raise BioveilError(refused[0] if refused else f"{folder} has no trials to collect.")
    if not launch.dry_run and not launch.collect:
        save()
    message = launch.hand_over(_file_name(sweep), jobs, out / "slurm")
    if message:
        show(message)
        require_finished([], refused)
        return
    if not stepwise:
        advance(trials)
    show(f"{write_ranking(sweep, trials, command, folder).text()}\nThe files are in {folder}.")
    require_finished(jobs, refused)


def _limit(sweep: Sweep, count: int | None) -> int:
    count = sweep.content.get("run_cap") if count is None else count
    if count is None:
        if sweep.method != "grid":
            raise BioveilError(f"A {sweep.method} search has no end: give --count.")
        count = len(sweep.grid(MOST_TRIALS + 1))
    require_at_least("--", 1, count=count)
    if count > MOST_TRIALS:
        raise BioveilError(f"A sweep has at most {MOST_TRIALS} trials. Give a --count within that.")
    return int(count)


def _file_name(sweep: Sweep) -> str:
    """Its name is free text, which must stay within one folder's name."""
    return re.sub(r"[^\w.-]+", "-", sweep.name)[:50]


def _folder_name(sweep: Sweep) -> str:
    """The same sweep finds the same folder, wherever its data lies."""
    searched = [sweep.content[key] for key in ("method", "metric", "parameters")]
    key = json.dumps([searched, sweep.typed], default=str)
    return f"sweep-{_file_name(sweep)}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"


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
    values = pd.Series([trial.value(sweep.metric) for trial in trials], dtype=float).rename(str)
    ranks = values.rank(method="min", ascending=not sweep.maximise).astype("Int64")
    ranks = ranks.sort_values(kind="stable")
    order = {row: trials[int(row)] for row in ranks.index}
    sources = {
        row: trial.source for row, trial in order.items() if trial.source and pd.notna(ranks[row])
    }
    frame = rates.joined(source.frame() for source in sources.values())
    columns = rates.pivot(frame, _beside(sweep.metric, frame), ranks.index[0])
    flags = layout.common_flags(columns[sweep.metric].values())

    lines = pd.DataFrame([trial.parameters for trial in order.values()], ranks.index, dtype=object)
    texts = lines.map(str).rename(columns=lambda name: name.rpartition(".")[2])
    labels = {row: f"{ranks[row]}. {', '.join(texts.loc[row])}" for row in sources}
    states = {row: "refused" if trial.refusal else "unfinished" for row, trial in order.items()}
    texts.insert(0, "Rank", ranks.astype(object).fillna(states), allow_duplicates=True)
    lines.insert(0, "rank", ranks)
    for name, cells in columns.items():
        remarks = {row: [flag for flag in cells[row].flags if flag not in flags] for row in cells}
        texts[flagged(name, flags)] = {
            row: str(layout.entry(cells[row], remarks[row])) for row in cells
        }
        for place, end in enumerate(["", " low", " high"]):
            lines[name + end] = {row: cell.estimate[place] for row, cell in cells.items()}
    lines["flags"] = {row: ", ".join(cell.flags) for row, cell in columns[sweep.metric].items()}
    lines["run"] = {row: str(source.job.run.path) for row, source in sources.items()}

    apart = [str(ranks[row]) for row in layout.untested(columns[sweep.metric], ranks.index[0])]
    where = sweep.source.path.name if sweep.source else sweep.scale and f"{sweep.scale} scale"
    title = f"Sweep {sweep.name}, {where}" if where else f"Sweep {sweep.name}"
    table = [list(texts), *texts.astype(object).fillna("").map(str).to_numpy().tolist()]
    document = Document(title, _notes(sweep, apart), [table])
    document.listings = {"command": command, "sweep": sweep.for_wandb()} | listings(
        sources.values()
    )
    document.findings = [
        f"This sweep ranks {len(sources)} trials by {rates.readable(sweep.metric)}."
    ]
    if sources:
        document.findings.append(f"The first has {sources[ranks.index[0]].job.name}.")
        document.figures = [folder / "ranking.png"]
        series = {
            name: {labels[row]: cells[row] for row in list(cells)[:_MOST_PLOTTED]}
            for name, cells in columns.items()
        }
        varied = ", ".join(table[0][1 : -len(columns)])
        plots.intervals(document.figures[0], flagged(f"{title}: {varied}", flags), series)
    files.write_frame(folder / "ranking.csv", lines)
    files.write_text(folder / "ranking.md", document.markdown())
    files.write_text(folder / "report.html", document.html())
    return document


def _beside(metric: str, frame: pd.DataFrame) -> dict[str, tuple[str, str]]:
    """The metric, then the same rate under other conditions, such as own-key beside stolen-key."""
    ending, depth = f"/{metric.rpartition('/')[2]}", metric.count("/")
    alike = [
        name for name in rates.named(frame) if name.endswith(ending) and name.count("/") == depth
    ]
    return {name: name.partition("/")[::2] for name in (metric, *alike)}


def _notes(sweep: Sweep, untested_ranks: Sequence[str]) -> list[str]:
    notes = [
        f"Each trial is bioveil {sweep.command} {' '.join(sweep.typed)}.",
        f"Ranked by {sweep.metric}, the {'highest' if sweep.maximise else 'lowest'} first, on "
        "validation identities: the first's rate is optimistic, and none is a benchmark's or says "
        "anything of privacy.",
        f"Percent [95% interval]. {layout.ARROWS.format('the first')}",
    ]
    if "early_terminate" in sweep.content:
        notes.append("Every trial ran to its end, since only W&B's agent follows early_terminate.")
    if untested_ranks:
        places = ", ".join(untested_ranks)
        notes.append(f"Scored on other data than the first, so not comparable or tested: {places}.")
    return notes
