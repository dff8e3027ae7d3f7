"""The commands behind the results that release 0.1.0 stored, and how tests open such results."""

import csv
import json
import tarfile
from pathlib import Path

import numpy as np
from fakes import SMALL_FACES, SMALL_PALMS, UNTRACKED

ONE_EPOCH = "--trainer.max_epochs=1"
SMALL_BACKBONE = (
    '--model.backbone={"class_path": "own_methods.Perceptron", "init_args": {"hidden": 8}}'
)
TABLE = ["reproduce", "hfcf-table1", "--scale=demo", "--rows=arcface,hfcf-dlbp-concat"]
TABLE += [*SMALL_FACES, ONE_EPOCH]
OWN = ["fit", *UNTRACKED, "--model.encoder=own_methods.Gradients", SMALL_BACKBONE]
SUBCLASS = ["fit", *UNTRACKED, "--model=own_models.Tinted", "--model.gain=0.25", SMALL_BACKBONE]
SUBCLASS += [ONE_EPOCH, "--out=subclass"]
PALMS = ["fit", "-c", "palm/demo", "-c", "palm/fedavg", *SMALL_PALMS, ONE_EPOCH]
PALMS.append("--model.momentum=0")
EDGES = ["fit", "-c", "edges/demo", "--data.images=8", "--trainer.logger=false", ONE_EPOCH]


def unpack(release):
    with tarfile.open(Path(__file__).parents[1] / f"release/{release}.tar.xz") as archive:
        archive.extractall(filter="tar")


def checkpoints():
    return {path: path.read_bytes() for path in Path().rglob("*.ckpt")}


def rates(run, name="synthetic"):
    stored = json.loads(Path(run, "metrics.json").read_text())["sets"][name]["rates"]
    return {rate: estimate["value"] for rate, estimate in stored.items()}


def assert_same_embeddings(run, other, name):
    """To 1e-4, which allows for another processor's rounding and for nothing else."""
    with (
        np.load(Path(run, f"embeddings/{name}.npz")) as first,
        np.load(Path(other, f"embeddings/{name}.npz")) as second,
    ):
        assert first["files"].tolist() == second["files"].tolist()
        np.testing.assert_allclose(first["embeddings"], second["embeddings"], atol=1e-4, rtol=0)


def table_lines(folder):
    """A table.csv, in the columns that both releases had."""
    columns = "row", "column", "value", "low", "high", "paper", "seeds"
    with Path(folder, "table.csv").open() as file:
        return [[line[column] for column in columns] for line in csv.DictReader(file)]
