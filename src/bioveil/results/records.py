"""A run's run.json, config.yaml and metrics.json, and the files that they list."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml

from bioveil import files
from bioveil.errors import BioveilError
from bioveil.metrics import Estimate
from bioveil.upgrade import upgrade

RUN_FORMAT = 1
METRICS_FORMAT = 1
EMBEDDINGS_FORMAT = 1
REPLICATES_FORMAT = 1
SCORES_FORMAT = 1
UNREADABLE = "unreadable.txt"


def read_record(folder: Path) -> dict[str, Any]:
    """A run's run.json."""
    return dict(upgrade(files.read_json(folder / "run.json", RUN_FORMAT)))


def read_config(folder: Path) -> dict[str, Any]:
    """A run's config.yaml."""
    path = folder / "config.yaml"
    try:
        return dict(upgrade(yaml.safe_load(path.read_bytes())))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise BioveilError(f"{path} is damaged: {error}") from error


def read_skipped(folder: Path) -> list[str]:
    path = folder / UNREADABLE
    return path.read_text(encoding="utf-8").splitlines() if path.exists() else []


def read_metrics(folder: Path) -> dict[str, Any]:
    """A run's metrics.json, empty before its first evaluation."""
    path = folder / "metrics.json"
    if path.exists():
        return dict(upgrade(files.read_json(path, METRICS_FORMAT)))
    return {"format": METRICS_FORMAT, "unit": "percent", "sets": {}, "history": []}


def replicates_file(name: str) -> str:
    return f"scores/{name}.replicates.npz"


def read_estimates(folder: Path, name: str) -> dict[str, Estimate]:
    """One set's rates, with their bootstrap replicates."""
    rates = read_metrics(folder)["sets"][name]["rates"]
    saved = files.read_arrays(folder / replicates_file(name), REPLICATES_FORMAT)
    recorded = [rates.get(rate, {}).get("value") for rate in saved["rates"].tolist()]
    if recorded != list(saved.get("estimates", recorded)):
        raise BioveilError(f"The scoring of {name} in {folder} was cut short. Repeat its command.")
    drawn = dict(zip(saved["rates"].tolist(), map(tuple, saved["values"].tolist()), strict=True))
    return {rate: Estimate(**rates[rate], replicates=drawn.get(rate, ())) for rate in rates}


class Outputs:
    """Where a scorer's files go. It notes them, so that the report shows this evaluation's.

    Attributes:
        measures: Numbers other than rates, to record and log, as `row/column with its unit`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.written: list[str] = []
        self.uploads: dict[str, Path] = {}
        self.measures: dict[str, float] = {}

    def path(self, relative: str) -> Path:
        self.written.append(relative)
        files.make_folder((self.folder / relative).parent)
        return self.folder / relative

    def figure(self, name: str, *, upload: bool) -> Path:
        """The path of a PNG. With `upload` it also goes to W&B, so it should show no real face."""
        path = self.path(f"figures/{name}.png")
        if upload:
            self.uploads[f"figures/{name}"] = path
        return path


def write_set(
    name: str, facts: dict[str, Any], estimates: dict[str, Estimate], outputs: Outputs
) -> None:
    drawn = {rate: value.replicates for rate, value in estimates.items() if value.replicates}
    arrays = {"rates": np.array(list(drawn), dtype=str), "values": np.array(list(drawn.values()))}
    arrays["estimates"] = np.array([estimates[rate].value for rate in drawn])
    files.write_arrays(outputs.path(replicates_file(name)), {"format": REPLICATES_FORMAT, **arrays})
    metrics = read_metrics(outputs.folder)
    metrics["sets"][name] = {
        "notes": {},
        **facts,
        "rates": {
            rate: {
                key: value
                for key, value in estimate._asdict().items()
                if value is not None and key != "replicates"
            }
            for rate, estimate in estimates.items()
        },
        "measures": outputs.measures,
        "files": outputs.written,
    }
    files.write_json(outputs.folder / "metrics.json", metrics)
