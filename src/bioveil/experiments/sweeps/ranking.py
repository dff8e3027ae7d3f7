"""The files that a sweep leaves: its trials, ranked on the validation data."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from bioveil import files
from bioveil.errors import BioveilError
from bioveil.experiments.jobs.job import Job
from bioveil.experiments.sweeps.sweep_file import Parameters, Sweep
from bioveil.experiments.tables.cells import common_flags, measure, untested
from bioveil.experiments.tables.table import listings
from bioveil.metrics.protocols import flagged
from bioveil.reports import plots
from bioveil.reports.documents import Document
from bioveil.reports.wording import readable

_MOST_PLOTTED = 40


class Trial(NamedTuple):
    """One whose options were refused has no job."""

    parameters: Parameters
    job: Job | None
    refusal: str | None = None

    def value(self, metric: str) -> float | None:
        if self.job is None or (results := self.job.results()) is None:
            return None
        if metric not in results:
            raise BioveilError(f"No trial gives {metric}. Its rates are {', '.join(results)}.")
        return results[metric].estimate.value


def write_ranking(sweep: Sweep, trials: Sequence[Trial], command: str, folder: Path) -> Document:
    metric, names = sweep.metric, list(trials[0].parameters)
    values = pd.Series([trial.value(metric) for trial in trials], dtype=float).rename(str)
    ranks = values.rank(method="min", ascending=not sweep.maximise).astype("Int64")
    ranks = ranks.sort_values(kind="stable")
    order, first = {n: trials[int(n)] for n in ranks.index}, ranks.index[0]
    jobs = {n: job for n in ranks.dropna().index if (job := order[n].job)}
    runs = {n: [[job]] for n, job in jobs.items()}
    columns = {rate: measure(rate, runs, first) for rate in _beside(metric, jobs.values())}
    flags = common_flags(columns[metric].values())

    lines = pd.DataFrame([each.parameters for each in order.values()], ranks.index, dtype=object)
    texts = lines.map(str).rename(columns=_short)
    states = {n: "refused" if each.refusal else "unfinished" for n, each in order.items()}
    texts.insert(0, "Rank", ranks.astype(object).fillna(states), allow_duplicates=True)
    lines.insert(0, "rank", ranks)
    for rate, cells in columns.items():
        texts[flagged(rate, flags)] = pd.Series({n: cell.text(flags) for n, cell in cells.items()})
        for place, end in enumerate(["", " low", " high"]):
            lines[rate + end] = pd.Series({n: cell.estimate[place] for n, cell in cells.items()})
    lines["flags"] = pd.Series({n: ", ".join(cell.flags) for n, cell in columns[metric].items()})
    lines["run"] = pd.Series({n: str(job.folder.path) for n, job in jobs.items()})
    notes = [
        f"Each trial is bioveil {sweep.command} {' '.join(sweep.typed)}.",
        f"Ranked by {metric}, the {'highest' if sweep.maximise else 'lowest'} first, on validation "
        "identities: the first's rate is optimistic, and none is a benchmark's.",
        "Percent [95% interval]. ↑ and ↓ differ from the first by a paired test at 5%, with Holm's "
        "correction within a column.",
    ]
    if others := untested([columns[metric]], first):
        places = ", ".join(str(ranks[n]) for n in others)
        notes.append(f"Scored on other data than the first, so not comparable or tested: {places}.")
    where = sweep.source.path.name if sweep.source else sweep.scale and f"{sweep.scale} scale"
    document = Document(
        ", ".join(filter(None, [f"Sweep {sweep.name}", where])),
        notes,
        [[list(texts.columns), *texts.fillna("").map(str).to_numpy().tolist()]],
    )
    document.listings = {"command": command, "sweep": sweep.for_wandb()} | listings(jobs.values())
    document.findings = [f"This sweep ranks {len(jobs)} trials by {readable(metric)}."]
    if jobs:
        document.findings.append(f"The first has {_label(order[next(iter(jobs))])}.")
        labels = {n: f"{ranks[n]}. {_label(order[n])}" for n in list(jobs)[:_MOST_PLOTTED]}
        series = {
            rate: {label: cells[n].estimate for n, label in labels.items() if n in cells}
            for rate, cells in columns.items()
        }
        title = flagged(f"{document.title}: {', '.join(map(_short, names))}", flags)
        document.figures = [folder / "ranking.png"]
        plots.intervals(document.figures[0], title, "Percent, with a 95% interval", series)

    files.write_frame(folder / "ranking.csv", lines)
    files.write_text(folder / "ranking.md", document.markdown())
    files.write_text(folder / "report.html", document.html())
    return document


def _beside(metric: str, jobs: Iterable[Job]) -> list[str]:
    """The metric, then the same rate in other scenarios, such as own-key beside stolen-key."""
    ending, depth = f"/{metric.rpartition('/')[2]}", metric.count("/")
    rates = (rate for job in jobs for rate in job.results() or {})
    alike = (rate for rate in rates if rate.endswith(ending) and rate.count("/") == depth)
    return list(dict.fromkeys([metric, *alike]))


def _short(parameter: str) -> str:
    return parameter.rpartition(".")[2]


def _label(trial: Trial) -> str:
    return ", ".join(
        f"{v:.3g}" if isinstance(v, float) else str(v) for v in trial.parameters.values()
    )
