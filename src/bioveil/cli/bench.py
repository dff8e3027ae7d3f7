"""`bioveil bench`."""

import argparse
import logging
import multiprocessing
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from bioveil.errors import BioveilError

BENCH_FORMAT = 1
# Each one's module in `bioveil.bench`.
_BENCHMARKS = {
    "encoder": "encoders",
    "memory": "encoders",
    "noise": "encoders",
    "step": "training",
    "identification": "scoring",
    "ijb": "scoring",
    "federation": "training",
    "scaling": "scaling",
    "matching": "matching",
    "startup": "commands",
    "demo": "commands",
}
_DEVICE = "default: cpu, which ijb, matching and startup always use"


def add_command(commands: Any) -> None:
    parser = commands.add_parser("bench", help="time the fast paths beside their baselines")
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"default: {' '.join(_BENCHMARKS)}"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help=_DEVICE)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the timings here")
    parser.set_defaults(action=_run)


def _run(options: argparse.Namespace) -> None:
    unknown = [name for name in options.names if name not in _BENCHMARKS]
    if unknown:
        raise BioveilError(f"Unknown benchmark {unknown[0]}. Choose from {', '.join(_BENCHMARKS)}.")
    from bioveil import files
    from bioveil.reports.text import as_text
    from bioveil.results.environment import environment, why_no_gpu

    results: dict[str, Any] = {}
    record = {"format": BENCH_FORMAT, **environment(), "device": options.device}
    record["benchmarks"], hardware = results, record["hardware"]
    if options.device == "cuda" and not hardware["gpus"]:
        raise BioveilError(f"--device cuda needs a GPU, and torch sees none. {why_no_gpu()}")
    gpu = f"{hardware['gpus'][0]} and " if options.device == "cuda" else ""
    print(f"On {gpu}{hardware['cpu']}, {hardware['threads']} threads, with synthetic inputs")
    context = multiprocessing.get_context("spawn")
    for name in options.names or _BENCHMARKS:
        print(f"\n{name}", flush=True)
        # A process each, so that none inherits another's allocator or memory.
        with ProcessPoolExecutor(1, context) as pool:
            results[name] = lines = pool.submit(_measure, name, options.device).result()
        cells = [[_cell(value) for value in line.values()] for line in lines]
        print(as_text([list(lines[0]), *cells]))
        if options.json:
            files.write_json(options.json, record)


def _measure(name: str, device: str) -> Any:
    import torch

    logging.disable(logging.INFO)  # Lightning's hardware roll call
    torch.manual_seed(0)
    return pkgutil.resolve_name(f"bioveil.bench.{_BENCHMARKS[name]}:{name}")(torch.device(device))


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < value < 0.01 else f"{value:.2f}"
    return "-" if value is None else str(value)
