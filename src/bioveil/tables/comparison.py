"""`compare`: a table of finished runs, each tested against the first."""

import json
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from bioveil import benchmarks, rates
from bioveil.errors import BioveilError
from bioveil.runs.jobs import Job
from bioveil.runs.options import Options
from bioveil.runs.run import Run
from bioveil.runs.spec import RunSpec, resolve
from bioveil.tables import leaderboard, packaged_tables
from bioveil.tables.coverage import Coverage
from bioveil.tables.definition import Column, Definition
from bioveil.tables.table import Source, Table


def run(
    paths: Sequence[Path], table: str | None, out: Path, show: Callable[[str], object]
) -> pd.DataFrame:
    """Write the table to `out`, and return the lines of its table.csv."""
    planned = plan(paths, table, out)
    costs = leaderboard.costs(planned)
    show(f"{planned.write(costs).text()}\nThe files are in {out}.")
    return planned.lines(planned.columns(costs))


def plan(paths: Sequence[Path], table: str | None, out: Path) -> Table:
    """The columns are `table`'s, or else those of the packaged tables that any run has."""
    if len({path.resolve() for path in paths}) < max(2, len(paths)):
        raise BioveilError("Name two runs or more, each once.")
    if (out / "run.json").exists():
        raise BioveilError(
            f"{out} is a run, whose report would be overwritten. Choose another --out."
        )
    specs = {path: resolve(Options.of(path.absolute())) for path in paths}
    kind, *other_kinds = {spec.kind for spec in specs.values()}
    if other_kinds or kind not in ("face", "palm"):
        raise BioveilError("`compare` takes either face runs or palm runs.")
    counts = Counter(spec.name for spec in specs.values())
    fits = [
        _finished(path, spec, f"{spec.name} ({path})" if counts[spec.name] > 1 else spec.name)
        for path, spec in specs.items()
    ]
    audits = _audits(fits)
    definition = Definition.named(table) if table else _joined(kind, bool(audits))
    if definition.kind != kind:
        raise BioveilError(f"{table} is a table of {definition.kind}s, and the runs are not.")
    definition = replace(definition, notes=[], marks={}, paper={}, paper_columns=[], sparse=True)
    audits = audits if definition.needs("audit") else []
    sets, drawn = _sets([*audits, *fits])  # the victims' set comes first
    words = ["bioveil", "compare", *map(str, paths)]
    command = shlex.join([*words, f"--table={table}"] if table else words)
    sources, coverage = [*fits, *audits], Coverage(drawn)
    return Table(definition, None, sets, fits[0].row, sources, out, command, coverage=coverage)


def _finished(path: Path, spec: RunSpec, row: str) -> Source:
    run = Run(path.absolute())
    source = Source(row, 0, Job(row, (), run, spec, {name: {} for name in run.sets()}))
    if not run.sets() or source.frame().empty:
        raise BioveilError(f"{path} has not finished. Repeat its command.")
    return source


def _sets(sources: Sequence[Source]) -> tuple[list[str], tuple[str, ...]]:
    """Those that the runs were tested on, and those of them whose pairs were drawn."""
    frame = rates.joined(source.frame() for source in sources)
    sets, drawn = [], []
    for name in frame.loc[(frame["set"] != "val") & (frame["resampled"] != ""), "set"].unique():
        bare = name.removesuffix("-drawn")
        if bare != name and not benchmarks.has_protocol(bare):
            drawn.append(bare)
        sets.append(bare if bare in drawn else name)
    if not sets:
        raise BioveilError("None of the runs was tested on a benchmark. Use `bioveil test` first.")
    return list(dict.fromkeys(sets)), tuple(drawn)


def _joined(kind: str, audited: bool) -> Definition:
    """The leaderboard leads where there are audits, and is left out where there are none."""
    packaged = [table for table in map(Definition.named, packaged_tables()) if table.kind == kind]
    tables = [table for table in packaged if audited and table.needs("audit")]
    tables += [table for table in packaged if not table.needs("audit")]
    groups: list[list[Column]] = []
    for group in (group for table in tables for group in table.columns):
        if not any(all(column in earlier for column in group) for earlier in groups):
            groups.append(group)
    return replace(tables[0], title="Comparison", columns=groups)


def _audits(fits: Sequence[Source]) -> list[Source]:
    """Of the runs' uploads, under the options that most of them share, or else the latest."""
    records = [
        (path, fit)
        for fit in fits
        for path in fit.job.run.source.path.glob("audits/*/metrics.json")
    ]
    alike: dict[str, dict[str, Source]] = {}
    for path, fit in sorted(records, key=lambda record: -record[0].stat().st_mtime_ns):
        job = Job(f"the audit of {fit.row}", (), Run(path.parent), expects={"upload": {}})
        if not job.is_finished():
            continue
        entry = job.run.sets()["upload"]
        # Another judge allows no paired test.
        audit = Source(fit.row, 0, job, trials=entry["judge"]["fingerprint"])
        options = entry["settings"]["Audit"] | {"only": None, "set": audit.frame()["set"].iloc[0]}
        alike.setdefault(json.dumps(options, sort_keys=True), {}).setdefault(fit.row, audit)
    return list(max(alike.values(), key=len, default={}).values())
