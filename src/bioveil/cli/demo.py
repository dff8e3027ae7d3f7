"""Both papers on drawn faces and palms, from nothing to figures."""

import importlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from bioveil import api, files
from bioveil.errors import BioveilError
from bioveil.reports import text
from bioveil.results.records import read_metrics
from bioveil.runs.options import Values

_STUDIED = "hfcf-dlbp-concat"  # which also gets secure matching and the figures
_FACE_ROWS = "arcface", "dctdp-ff", _STUDIED
_FACE_COLUMNS = {
    "1:1 accuracy": "accuracy",
    "rank 1": "original/rank1",
    "rank 1, own key": "own-key/rank1",
    "rank 1, stolen key": "stolen-key/rank1",
}
_MATCHING_COLUMNS = "agreement %", "largest error", "ms a query", "bytes a query"
_PALM_ROWS = "fedavg", "adaptpfl"
_PALM_COLUMNS = {
    "accuracy": "accuracy",
    "macro-F1": "f1",
    "open-set EER, across devices": "open-set/cross-device eer",
}
_PALMS = "import sys; from bioveil.cli import demo; demo._palms(demo.Path(sys.argv[1]))"


def run(out: Path) -> str:
    """Train and evaluate in `out/<row>`, and return the tables to show."""
    # Networks this small gain little from a second thread, so the two papers run side by side.
    threads = torch.get_num_threads()
    half = max(1, threads // 2)
    torch.set_num_threads(half)
    try:
        with _palms_beside(out, half):
            _faces(out)
    finally:
        torch.set_num_threads(threads)

    pages = [(out / row / "report.html").absolute() for row in (*_FACE_ROWS, *_PALM_ROWS)]
    return "\n\n".join(
        [
            "Synthetic faces, unseen in training: percent [95% interval]. Real faces are harder.",
            _rates(out, _FACE_ROWS, _FACE_COLUMNS),
            f"Secure matching on CrypTen against plaintext, with the templates of {_STUDIED}:",
            _matching(_result(out / _STUDIED)["measures"]),
            "Synthetic palms on four simulated devices: percent [95% interval].",
            _rates(out, _PALM_ROWS, _PALM_COLUMNS),
            "\n  ".join([f"Results and figures are in {out.absolute()}:", *map(str, pages)]),
        ]
    )


def _fit(out: Path, configs: list[str], values: Values = ()) -> None:
    api.fit(*configs, out=out, options=values)


def _faces(out: Path) -> None:
    for row in _FACE_ROWS[:-1]:
        _fit(out / row, ["face/demo", f"face/{row}"])
    configs = ["face/demo", f"face/{_STUDIED}", "face/secure", "face/figures"]
    _fit(out / _STUDIED, configs, {"matching.queries": 8, "channels.images": 16})


def _palms(out: Path) -> None:
    """In a process of its own."""
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    # UMAP compiles on its first import, and is then in numba's cache when the faces need it.
    importlib.import_module("umap")
    try:
        _fit(out / "edges", ["edges/demo"])
        _fit(out / "fedavg", ["palm/demo", "palm/fedavg"])
        beside = {"model.edges": out.resolve() / "edges", "drift.baseline": out / "fedavg"}
        briefly = {"model.algorithm.max_passes": 3}
        _fit(out / "adaptpfl", ["palm/demo", "palm/adaptpfl"], beside | briefly)
    except (BioveilError, OSError) as error:
        sys.exit(f"\n{error}")


def _end_with_the_parent() -> None:
    os.read(0, 1)  # a pipe to which nothing is written
    os._exit(1)


@contextmanager
def _palms_beside(out: Path, threads: int) -> Iterator[None]:
    log = out / "palms.log"
    files.write_text(log, "")
    # numba's pool, which UMAP starts, would otherwise reset torch's count.
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"), str(threads))
    print(f"The palms train meanwhile, and their progress is in {log}.", file=sys.stderr)
    with log.open("wb") as file:
        command = sys.executable, "-P", "-c", _PALMS, out
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=file, stderr=file, env=environment
        )
    try:
        yield
        print("\nWaiting for the palms.", file=sys.stderr)
        if process.wait():
            last = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])
            status = process.returncode
            raise BioveilError(f"The palms ended with status {status}; see {log}. {last}")
    finally:
        process.kill()
        process.communicate()


def _result(folder: Path) -> Any:
    return read_metrics(folder)["sets"]["synthetic"]


def _rates(out: Path, rows: tuple[str, ...], columns: dict[str, str]) -> str:
    table = [["", *columns]]
    for row in rows:
        rates = _result(out / row)["rates"]
        table.append([row, *(text.cell(rates[f"synthetic/{rate}"]) for rate in columns.values())])
    return text.fitted(table)


def _matching(measures: dict[str, float]) -> str:
    table = [["", *_MATCHING_COLUMNS]]
    for mode in "fixed-gallery", "paper", "decision":
        values = (measures.get(f"synthetic/secure/{mode}/{column}") for column in _MATCHING_COLUMNS)
        table.append([mode, *("" if value is None else text.number(value) for value in values)])
    return text.fitted(table)
