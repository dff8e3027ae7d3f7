"""The commands on what is trained already: evaluate, compare, runs and report."""

import argparse
from pathlib import Path
from typing import Any

from bioveil.cli.cluster import names
from bioveil.errors import BioveilError
from bioveil.runs.options import run_overrides


def add_commands(commands: Any) -> None:
    purpose = "score a run, a checkpoint or someone else's model on benchmarks"
    evaluate = commands.add_parser(
        "evaluate", help=purpose, description=purpose, allow_abbrev=False
    )
    evaluate.epilog = "It takes the scorers', --data and --trainer options of `fit` too."
    evaluate.set_defaults(action=_evaluate, passes_on=True)
    evaluate.add_argument(
        "model",
        metavar="MODEL",
        help="a run, a model's file, hf://OWNER/REPO/FILE, or a class path",
    )
    holds = "a benchmark, or the folder that holds them by name (default: $BIOVEIL_DATA)"
    evaluate.add_argument("--data", "--data.root", metavar="DIR", help=holds)
    evaluate.add_argument("--benchmarks", type=names, default=[], help="A,B,… (default: all found)")
    others = "labelled faces of other people, for validation, a sweep or an audit"
    evaluate.add_argument("--calibrate", metavar="DIR", help=others)
    evaluate.add_argument("--label-column", metavar="NAME", help="a list's column of people")
    evaluate.add_argument("--out", metavar="DIR", help="default: runs/<model>-<hash>")

    purpose = "write a table of finished runs, each tested against the first"
    compare = commands.add_parser("compare", help=purpose, description=purpose)
    compare.set_defaults(action=_compare)
    compare.add_argument("runs", nargs="+", metavar="RUN")
    compare.add_argument("--table", help="a table or its file, whose columns to show")
    compare.add_argument(
        "--out", default="runs/comparison", metavar="DIR", help="default: %(default)s"
    )

    purpose = "list a folder's runs, with their state, main rate and the options that differ"
    runs = commands.add_parser("runs", help=purpose, description=purpose)
    runs.set_defaults(action=_runs)
    runs.add_argument("folder", nargs="?", default="runs", metavar="DIR", help="default: runs")

    purpose = "write a run's report again"
    report = commands.add_parser("report", help=purpose, description=purpose)
    report.set_defaults(action=_report)
    report.add_argument("run", metavar="RUN")
    report.add_argument(
        "--no-people",
        action="store_true",
        help="also write it as report-no-people.html",
    )


def _runs(options: argparse.Namespace) -> None:
    from bioveil.tables.listing import listing

    print(listing(Path(options.folder).expanduser()))


def _require_runs(*paths: str) -> None:
    """As `Run.open` does, but before torch is imported."""
    for path in paths:
        if not Path(path, "run.json").expanduser().is_file():
            raise BioveilError(f"{path} is not a run folder: it has no run.json.")


def _report(options: argparse.Namespace) -> None:
    _require_runs(options.run)

    from bioveil import files
    from bioveil.reports.run_report import page, write_report
    from bioveil.runs.run import Run

    run = Run.open(options.run).path
    for record in run.glob("audits/*/run.json"):
        write_report(record.parent)
    write_report(run)
    path = run / ("report-no-people.html" if options.no_people else "report.html")
    if options.no_people:
        files.write_text(path, page(run))
    print(f"Wrote {path}.")


def _evaluate(options: argparse.Namespace) -> None:
    added = run_overrides(options.rest)
    if options.label_column:
        added |= {"data.label_column": options.label_column}

    from bioveil import api
    from bioveil.reports.run_report import summary

    given = {name: getattr(options, name) for name in ("data", "benchmarks", "calibrate", "out")}
    run = api.evaluate(options.model, **given, options=added.values)
    print(f"\n{summary(run.path)}")


def _compare(options: argparse.Namespace) -> None:
    _require_runs(*options.runs)

    from bioveil import api

    api.compare(*options.runs, table=options.table, out=options.out, show=print)
