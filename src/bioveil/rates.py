"""The registry of rates, their tidy DataFrame, and the writer of table.csv.

rates.yaml holds the registry. A DataFrame of rates has a line for each row, seed, set and rate, and
every table, comparison and ranking is a pivot of it.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from bioveil import files
from bioveil.metrics import Estimate
from bioveil.metrics.comparison import holm, over_seeds, paired_difference
from bioveil.runs.records import read_estimates, read_metrics

# `resampled` is empty for a plain number. Lines with equal `trials` can be tested in pairs.
COLUMNS = ["row", "seed", "set", "rate", "value", "low", "high", "replicates", "flags"]
COLUMNS += ["resampled", "trials"]
TABLE_COLUMNS = ["row", "column", "value", "low", "high", "paper", "seeds", "flags"]
_TRIALS = "images", "identities", "fingerprint", "pairs"


@dataclass(frozen=True)
class Rate:
    """An entry of the registry. rates.yaml explains the fields."""

    name: str
    heading: str
    definition: str = ""
    better: str | None = None
    face: str | None = None
    palm: str | None = None
    sentences: dict[str, str] = field(default_factory=dict)

    def source(self, kind: str) -> str | None:
        return self.face if kind == "face" else self.palm


def _entries(section: str) -> list[Rate]:
    entries = yaml.safe_load(Path(__file__).with_name("rates.yaml").read_bytes())[section]
    return [Rate(**{"name": name, "heading": name} | entry) for name, entry in entries.items()]


RATES, CONDITIONS = _entries("rates"), _entries("conditions")


def look_up(part: str) -> Rate:
    """The entry of one part of a name, with its heading filled in. Any other part stays bare."""
    for entry in *RATES, *CONDITIONS:
        pattern = re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[\\d.][\\d.e-]*)", re.escape(entry.name))
        match = re.fullmatch(pattern, part)
        if match:
            return replace(entry, heading=entry.heading.format_map(match.groupdict()))
    return Rate(part, part)


def readable(name: str) -> str:
    """`lfw/own-key/rank1 (synthetic)` -> `lfw, with the owner's key, rank 1 (synthetic)`."""
    name, bracket, flags = name.partition(" (")
    return ", ".join(look_up(part).heading for part in name.split("/")) + bracket + flags


def tidy(
    row: str,
    estimates: Mapping[str, Estimate],
    flags: Sequence[str] = (),
    seed: int = 0,
    trials: str = "",
) -> pd.DataFrame:
    """A DataFrame of rates, from estimates with names such as `lfw/own-key/rank1`."""
    lines = []
    for name, (value, low, high, resampled, _, replicates) in estimates.items():
        set_name, _, rate = name.partition("/")
        measured = value, low, high, replicates, tuple(flags), resampled, trials
        lines.append((row, seed, set_name, rate, *measured))
    return pd.DataFrame(lines, columns=COLUMNS)


def plain(value: float) -> Estimate:
    """A number that is no rate, and has no interval."""
    return Estimate(value, math.nan, math.nan, "")


def joined(frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    filled = [frame for frame in frames if len(frame)]
    return pd.concat(filled, ignore_index=True) if filled else tidy("", {})


def read(folder: Path, row: str, seed: int = 0, sets: Iterable[str] | None = None) -> pd.DataFrame:
    """The rates and plain numbers of a run or an audit, by default of its latest checkpoint."""
    entries = read_metrics(folder)["sets"]
    if sets is None:
        step = max((entry["checkpoint"]["step"] for entry in entries.values()), default=0)
        sets = [name for name in entries if entries[name]["checkpoint"]["step"] == step]
    return joined(_of_set(folder, name, entries[name], row, seed) for name in sets)


def _of_set(folder: Path, name: str, entry: dict[str, Any], row: str, seed: int) -> pd.DataFrame:
    estimates = read_estimates(folder, name)
    trials = json.dumps([entry.get(key) for key in _TRIALS], sort_keys=True)
    frame = tidy(row, estimates, entry["flags"], seed, trials)
    # The number of queries shapes the 1:N rates, such as `original/rank1`, and not the 1:1 ones.
    queries = entry["settings"].get("Identification", {}).get("queries")
    frame["trials"] = [trials + (f" {queries}" if "/" in rate else "") for rate in frame["rate"]]
    # An audit's entry is named after its part, and its numbers after the victims' set.
    is_audit = "Audit" in entry["settings"] and bool(estimates)
    set_name = frame["set"].iloc[0] if is_audit else name
    numbers = {
        f"{set_name}/{measure.removeprefix(f'{name}/')}": plain(value)
        for measure, value in entry.get("measures", {}).items()
    }
    return joined([frame, tidy(row, numbers, seed=seed)])


def cells(frame: pd.DataFrame, baseline: str | None = None) -> pd.DataFrame:
    """A line for each set, rate and row, with its `estimate` over the row's `seeds`.

    `difference` is the paired test against `baseline`, or None where they share no trials. `holm`
    is its p among those of the other rows.
    """
    lines = []
    for (set_name, rate), column in frame.groupby(["set", "rate"], sort=False):
        rows = {row: seeds.to_dict("records") for row, seeds in column.groupby("row", sort=False)}
        pairs = {row: _pairs(rows[row], rows.get(baseline, [])) for row in rows if row != baseline}
        differences = {
            row: paired_difference(*zip(*shared, strict=True))
            for row, shared in pairs.items()
            if shared
        }
        adjusted = holm([difference.p for difference in differences.values()])
        holms = dict(zip(differences, adjusted, strict=True))
        for row, seeds in rows.items():
            flags = tuple(dict.fromkeys(flag for line in seeds for flag in line["flags"]))
            test = differences.get(row), holms.get(row, 1.0)
            lines.append((row, set_name, rate, _mean(seeds), len(seeds), flags, *test))
    columns = ["row", "set", "rate", "estimate", "seeds", "flags", "difference", "holm"]
    return pd.DataFrame(lines, columns=columns, dtype=object)


def _estimate(line: Mapping[Any, Any]) -> Estimate:
    value, low, high = line["value"], line["low"], line["high"]
    return Estimate(value, low, high, line["resampled"], replicates=line["replicates"])


def _mean(seeds: Sequence[Mapping[Any, Any]]) -> Estimate:
    if seeds[0]["resampled"]:
        return over_seeds([_estimate(line) for line in seeds])
    return plain(math.fsum(line["value"] for line in seeds) / len(seeds))


def _pairs(
    seeds: Sequence[Mapping[Any, Any]], baseline: Sequence[Mapping[Any, Any]]
) -> list[tuple[Estimate, Estimate]]:
    """The estimates that share their seed and their trials."""
    return [
        (_estimate(line), _estimate(other))
        for line in seeds
        for other in baseline
        if (line["seed"], line["trials"]) == (other["seed"], other["trials"])
        if line["replicates"] and other["replicates"]
    ]


def write_table(folder: Path, frame: pd.DataFrame, keep_accuracy: bool = False) -> pd.DataFrame:
    """table.csv of a DataFrame of rates, under the column names of the packaged tables."""
    lines = cells(frame[frame["resampled"] != ""])
    names = zip(lines["set"], lines["rate"], strict=True)
    columns = ["/".join(filter(None, name)) for name in names]
    if not keep_accuracy:
        columns = [name.removesuffix("/accuracy") for name in columns]
    return write_cells(folder, lines.assign(column=columns, paper=None))


def write_cells(folder: Path, lines: pd.DataFrame) -> pd.DataFrame:
    """table.csv of `cells` that have gained a `column` and a `paper`. Returns what it holds."""
    table = table_of(lines)
    files.write_frame(folder / "table.csv", table)
    return table


def table_of(lines: pd.DataFrame) -> pd.DataFrame:
    """The lines of table.csv. A cell without an `estimate` is yet to be measured."""
    rows = []
    for line in lines.to_dict("records"):
        start, paper = (line["row"], line["column"]), line["paper"]
        if isinstance(line["estimate"], Estimate):
            flags = ", ".join(line["flags"]) or None
            rows.append((*start, *line["estimate"][:3], paper, line["seeds"], flags))
        else:
            rows.append((*start, None, None, None, paper, 0, None))
    numbers = dict.fromkeys(("value", "low", "high", "paper"), float)
    return pd.DataFrame(rows, columns=TABLE_COLUMNS).astype(numbers)
