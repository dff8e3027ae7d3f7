"""`bioveil runs`: each run in a folder, with its state, its main rate and what sets it apart."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from bioveil.errors import BioveilError
from bioveil.metrics.protocols import flagged
from bioveil.reports.run_report import main_results, method
from bioveil.reports.text import cell, wrapped
from bioveil.runs import identity
from bioveil.runs.run import Run

_DERIVED = "model.fingerprint", "model.teacher_name", "model.revision"


def listing(folder: Path) -> str:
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
    lines = []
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
