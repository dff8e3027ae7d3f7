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
from bioveil.runs.folder import RunFolder
from bioveil.runs.records import read_metrics

_DERIVED = "model.fingerprint", "model.teacher_name", "model.revision"


def listing(folder: Path) -> str:
    found = [*folder.glob("run.json"), *sorted(folder.glob("*/run.json"))]
    if not found:
        raise BioveilError(f"{folder} holds no run. A run is a folder with a run.json.")
    lines, options = {}, {}
    for run in (RunFolder(each.parent) for each in found):
        name = run.path.resolve().name
        try:
            config = run.read_config()
            lines[name] = f"{method(config)}, {_state(run)}. {_main_rate(run)}"
            options[name] = _flattened(identity.recipe(config) | identity.length(config))
            if "model.protection" in options[name]:  # which replaces the encoder
                options[name].pop("model.encoder", None)
        except (BioveilError, OSError, LookupError, TypeError, yaml.YAMLError) as error:
            lines[name] = f"damaged: {error}"
    blocks = []
    for name, line in lines.items():
        own = (
            ", ".join(_differing(options[name], list(options.values()))) if name in options else ""
        )
        blocks.append("\n".join(filter(None, [name, wrapped(line, "  "), wrapped(own, "  ")])))
    return "\n".join(blocks)


def _state(run: RunFolder) -> str:
    if run.is_busy():
        return "running"
    record = run.read_record()
    only_scores = record["data"] is None and read_metrics(run.path)["sets"]
    return "finished" if record.get("finished") or only_scores else "stopped"


def _main_rate(run: RunFolder) -> str:
    sets = read_metrics(run.path)["sets"]
    for name, rate, _ in main_results(list(sets.items())):
        flags = next(each["flags"] for each in sets.values() if name in each["rates"])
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


def _differing(own: dict[str, str], everyones: list[dict[str, str]]) -> list[str]:
    """Among the runs of its model's class, the options in which it is not with the majority."""
    alike = [each for each in everyones if each["model"] == own["model"]]
    found = []
    for name, value in own.items():
        # An option that only its own algorithm or protection has says nothing new.
        inner = name.rpartition(".")[0]
        counts = Counter(e.get(name) for e in alike if e.get(inner) == own.get(inner))
        if 2 * counts[value] <= counts.total():
            found.append(f"{name}=" + value.strip('"'))
    return found
