"""The options that send jobs to SLURM or only list them, which several commands share."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bioveil.errors import BioveilError

if TYPE_CHECKING:
    from bioveil.runs.planner import Launch

_CLUSTER: dict[str, tuple[Any, str]] = {
    "nodes": (int, "of each run (default: 1)"),
    "gpus": (int, "of each node, with a rank on each (default: none, and one rank a node)"),
    "cpus": (int, "of each rank (default beside a GPU: one for each worker, from 4 to 8)"),
    "memory": (str, "of each node, as in 64G"),
    "partition": (str, "SLURM's partition"),
    "cpu-partition": (str, "that of the last job, which only collects (default: the cluster's)"),
    "account": (str, "SLURM's account"),
    "time": (str, "the limit, as in 4:00:00, before which a run saves and requeues"),
    "notice": (int, "seconds before that limit (default: 120)"),
    "array-limit": (int, "the most jobs of an array that run at once"),
}
_REPEATED = {
    "prologue": ("COMMAND", "a shell line that each job runs first, such as 'module load cuda'"),
    "sbatch": ("OPTION", "another option of sbatch, such as qos=long"),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    listing = "print the commands, or with --slurm a script that submits them"
    parser.add_argument("--dry-run", action="store_true", help=listing)
    group = parser.add_argument_group("SLURM")
    group.add_argument("--slurm", action="store_true", help="submit the runs as an array job")
    for name, (kind, purpose) in _CLUSTER.items():
        group.add_argument(f"--{name}", type=kind, help=purpose)
    for name, (value, purpose) in _REPEATED.items():
        group.add_argument(
            f"--{name}", action="append", metavar=value, help=f"{purpose}; repeatable"
        )


def launch_of(options: argparse.Namespace, command: Sequence[str]) -> "Launch":
    """`command` is what the user typed, if a last job is to repeat it with --collect."""
    values = {flag: getattr(options, flag.replace("-", "_")) for flag in (*_CLUSTER, *_REPEATED)}
    given = {flag: value for flag, value in values.items() if value is not None}
    collect = getattr(options, "collect", False)
    if given and not options.slurm:
        raise BioveilError(f"--{next(iter(given))} is an option of --slurm.")
    if collect and options.dry_run:
        raise BioveilError("--collect writes the results, and --dry-run nothing. Choose one.")

    from bioveil.runs.jobs import Cluster
    from bioveil.runs.planner import Launch

    asked = {flag.replace("-", "_"): value for flag, value in given.items()}
    return Launch(Cluster(**asked) if options.slurm else None, options.dry_run, collect, command)


def names(text: str) -> list[str]:
    """The value of an option such as `--rows A,B`."""
    return [name.strip() for name in text.split(",") if name.strip()]
