"""`sweep`: run a W&B sweep file without an account, and rank its trials on validation data."""

import hashlib
import json
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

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
    """`row` names it in the DataFrame of rates. One whose options were refused has no source."""

    row: str
    parameters: Parameters
    source: Source | None
    refusal: str | None = None

    def value(self, metric: str) -> float | None:
        if not self.source or not self.source.is_finished():
            return None
        values = _values(self.source)
        if metric not in values:
            raise BioveilError(f"No trial gives {metric}. Its rates are {', '.join(values)}.")
        return values[metric]

    @property
    def label(self) -> str:
        values = self.parameters.values()
        return ", ".join(f"{v:.3g}" if isinstance(v, float) else str(v) for v in values)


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
    row, name = str(number), " ".join(f"{name}={value}" for name, value in typed.items())
    try:
        job = _job(sweep, planner, name, sweep.options | typed)
    except BioveilError as error:
        print(f"Refused {name}: {error}", file=sys.stderr)
        return Trial(row, parameters, None, str(error))
    return Trial(row, parameters, Source(row, 0, job))


def _job(sweep: Sweep, planner: Planner, name: str, options: Options) -> Job:
    if options.get("out", "set"):
        raise BioveilError("A trial has a folder of its own, and scores val: drop --out and --set.")
    if sweep.command == "fit":
        return planner.training(name, options | {"evaluate": "val"})
    training = options.where(lambda option: not is_scoring(option)) | {"evaluate": "val"}
    source = sweep.source or planner.training("the run to rescore", training)
    return planner.rescoring(name, source, Options() | options.where(is_scoring).values)


def _values(source: Source) -> dict[str, float]:
    """Of its rates, by their whole names."""
    frame = source.frame().query("resampled != ''")
    return dict(zip(frame["set"] + "/" + frame["rate"], frame["value"], strict=True))


def write_ranking(sweep: Sweep, trials: Sequence[Trial], command: str, folder: Path) -> Document:
    """ranking.csv and its kin. The refused and the unfinished come last."""
    ranks = _ranks(sweep, trials)
    trials = sorted(trials, key=lambda trial: ranks.get(trial.row, len(trials) + 1))
    sources = [trial.source for trial in trials if trial.source and trial.row in ranks]
    frame = rates.joined(source.frame() for source in sources)
    columns = rates.pivot(frame, _beside(sweep.metric, sources), trials[0].row)
    flags = layout.common_flags(columns[sweep.metric].values())
    short = [name.rpartition(".")[2] for name in trials[0].parameters]

    table = [["Rank", *short, *(flagged(name, flags) for name in columns)]]
    for trial in trials:
        rank = ranks.get(trial.row, "refused" if trial.refusal else "unfinished")
        cells = [cells.get(trial.row) for cells in columns.values()]
        texts = [
            layout.cell_text(cell, [flag for flag in cell.flags if flag not in flags])
            if cell
            else ""
            for cell in cells
        ]
        table.append([str(rank), *map(str, trial.parameters.values()), *texts])
    apart = [str(ranks[row]) for row in layout.untested(columns[sweep.metric], trials[0].row)]
    document = Document(_title(sweep), _notes(sweep, apart), [table])
    document.listings = {"command": command, "sweep": sweep.for_wandb()} | listings(sources)
    document.findings = [f"This sweep ranks {len(ranks)} trials by {rates.readable(sweep.metric)}."]
    if ranks:
        document.findings.append(f"The first has {trials[0].label}.")
        labels = {t.row: f"{ranks[t.row]}. {t.label}" for t in trials[: len(ranks)][:_MOST_PLOTTED]}
        series = {
            name: {label: cells[row].estimate for row, label in labels.items() if row in cells}
            for name, cells in columns.items()
        }
        document.figures = [folder / "ranking.png"]
        title = flagged(f"{document.title}: {', '.join(short)}", flags)
        plots.intervals(document.figures[0], title, series)
    _write_csv(folder / "ranking.csv", trials, ranks, columns)
    files.write_text(folder / "ranking.md", document.markdown())
    files.write_text(folder / "report.html", document.html())
    return document


def _ranks(sweep: Sweep, trials: Sequence[Trial]) -> dict[str, int]:
    """Of the finished trials, from 1. Equal values share their rank."""
    values = {trial.row: trial.value(sweep.metric) for trial in trials}
    sign = -1 if sweep.maximise else 1
    losses = {row: sign * value for row, value in values.items() if value is not None}
    ordered = sorted(losses.values())
    return {row: ordered.index(loss) + 1 for row, loss in losses.items()}


def _beside(metric: str, sources: Sequence[Source]) -> dict[str, tuple[str, str]]:
    """The metric, then the same rate under other conditions, such as own-key beside stolen-key."""
    ending, depth = f"/{metric.rpartition('/')[2]}", metric.count("/")
    names = [name for source in sources for name in _values(source)]
    alike = [name for name in names if name.endswith(ending) and name.count("/") == depth]
    return {name: name.partition("/")[::2] for name in (metric, *alike)}


def _title(sweep: Sweep) -> str:
    if sweep.source:
        return f"Sweep {sweep.name}, {sweep.source.path.name}"
    return f"Sweep {sweep.name}, {sweep.scale} scale" if sweep.scale else f"Sweep {sweep.name}"


def _notes(sweep: Sweep, untested_ranks: Sequence[str]) -> list[str]:
    notes = [
        f"Each trial is bioveil {sweep.command} {' '.join(sweep.typed)}.",
        f"Ranked by {sweep.metric}, the {'highest' if sweep.maximise else 'lowest'} first, on "
        "validation identities: the first's rate is optimistic, and none is a benchmark's or says "
        "anything of privacy.",
        "Percent [95% interval]. ↑ and ↓ differ from the first by a paired test at 5%, with Holm's "
        "correction within a column.",
    ]
    if "early_terminate" in sweep.content:
        notes.append("Every trial ran to its end, since only W&B's agent follows early_terminate.")
    if untested_ranks:
        places = ", ".join(untested_ranks)
        notes.append(f"Scored on other data than the first, so not comparable or tested: {places}.")
    return notes


def _write_csv(
    path: Path, trials: Sequence[Trial], ranks: dict[str, int], columns: rates.Columns
) -> None:
    ends = [name + end for name in columns for end in ("", " low", " high")]
    lines = []
    for trial in trials:
        line = [ranks.get(trial.row), *trial.parameters.values()]
        cells = [cells.get(trial.row) for cells in columns.values()]
        for cell in cells:
            line += cell.estimate[:3] if cell else [None] * 3
        if cells[0] and trial.source:
            lines.append([*line, ", ".join(cells[0].flags), str(trial.source.job.run.path)])
        else:
            lines.append([*line, None, None])
    files.write_rows(path, ["rank", *trials[0].parameters, *ends, "flags", "run"], lines)
