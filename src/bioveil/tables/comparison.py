"""Existing runs side by side: `compare` tests each against the first, and `runs` lists them."""

import json
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from bioveil import benchmarks, rates
from bioveil.errors import BioveilError
from bioveil.metrics.protocols import flagged
from bioveil.reports.run_report import main_results, method
from bioveil.reports.text import cell, wrapped
from bioveil.runs import identity
from bioveil.runs.jobs import Job
from bioveil.runs.options import Options
from bioveil.runs.run import Run
from bioveil.runs.spec import RunSpec, resolve
from bioveil.tables import leaderboard, packaged_tables
from bioveil.tables.coverage import Coverage
from bioveil.tables.definition import Column, Definition
from bioveil.tables.table import Source, Table

_DERIVED = "model.fingerprint", "model.teacher_name", "model.revision"


def run(
    paths: Sequence[Path], table: str | None, out: Path, show: Callable[[str], object]
) -> pd.DataFrame:
    """Write the columns of `table`, or else all that the runs can fill. Returns table.csv."""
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
    planned = Table(
        definition, None, sets, fits[0].row, fits + audits, out, command, Coverage(drawn)
    )
    text, lines = planned.write(*leaderboard.costs(planned))
    show(text)
    return lines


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
        if bare != name and not benchmarks.known(bare).has_pairs:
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


def listing(folder: Path) -> str:
    """Each run with its state, its main rate and the options that set it apart."""
    records = [*folder.glob("run.json"), *sorted(folder.glob("*/run.json"))]
    if not records:
        raise BioveilError(f"{folder} holds no run. A run is a folder with a run.json.")
    states, options = {}, {}
    for run in (Run(record.parent) for record in records):
        name = run.path.resolve().name
        try:
            config = run.read_config()
            states[name] = f"{method(config)}, {_state(run)}. {_main_rate(run)}"
            options[name] = _flattened(identity.recipe(config) | identity.length(config))
            if "model.protection" in options[name]:  # which replaces the encoder
                options[name].pop("model.encoder", None)
        except (BioveilError, OSError, LookupError, TypeError, yaml.YAMLError) as error:
            states[name] = f"damaged: {error}"
    lines: list[str] = []
    for name, state in states.items():
        lines += name, wrapped(state, "  ")
        differing = _differing(options.get(name, {}), list(options.values()))
        if differing:
            lines.append(wrapped(", ".join(differing), "  "))
    return "\n".join(lines)


def _state(run: Run) -> str:
    if run.is_busy():
        return "running"
    record = run.read_record()
    only_scores = record["data"] is None and run.sets()
    return "finished" if record.get("finished") or only_scores else "stopped"


def _main_rate(run: Run) -> str:
    entries = run.sets()
    for name, rate, _ in main_results(list(entries.items())):
        flags = next(entry["flags"] for entry in entries.values() if name in entry["rates"])
        return flagged(f"{name} {cell(rate)}", flags)
    return "It has no rates yet."


def _flattened(options: dict[str, Any], above: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in options.items():
        name = (above + key).removesuffix(".class_path").removesuffix(".init_args")
        if isinstance(value, dict):
            flat |= _flattened(value, f"{name}.")
        elif name not in _DERIVED:
            flat[name] = (
                value.rpartition(".")[2] if key.endswith("class_path") else json.dumps(value)
            )
    return flat


def _differing(options: dict[str, str], everyones: list[dict[str, str]]) -> list[str]:
    """Among the runs of its model's class, the options in which it is not with the majority."""
    alike = [other for other in everyones if other["model"] == options.get("model")]
    differing = []
    for name, value in options.items():
        # An option that only its own algorithm or protection has says nothing new.
        part = name.rpartition(".")[0]
        counts = Counter(other.get(name) for other in alike if other.get(part) == options.get(part))
        if 2 * counts[value] <= counts.total():
            differing.append(f"{name}=" + value.strip('"'))
    return differing
