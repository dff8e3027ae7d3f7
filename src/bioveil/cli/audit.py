"""The options of `audit`."""

import argparse
from typing import Any


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "audit", help="attack a run's own protection, and report what leaks"
    )
    parser.set_defaults(action=_run)
    parser.add_argument(
        "run", metavar="RUN", help="a face or palm run, or with --calibrate any model"
    )
    holds = "the folder that holds data sets by name (default: the run's)"
    parser.add_argument("--data", "--data.root", metavar="DIR", help=holds)
    judge = (
        "the recogniser that matches reconstructions (default: the unprotected row, trained here)"
    )
    parser.add_argument("--judge", metavar="MODEL", help=judge)
    attacker = "the attacker's own recogniser (default: the run's teacher, or else the run's model)"
    parser.add_argument("--attacker", metavar="MODEL", help=attacker)
    network = "a timm network for a feature distance, such as resnet18.a1_in1k, which is downloaded"
    parser.add_argument("--perceptual", metavar="NAME", help=network)
    parser.add_argument("--calibrate", metavar="DIR", help="labelled faces of other people")
    parser.add_argument("--set", metavar="NAME", help="the victims' benchmark (default: the first)")
    parser.add_argument("--only", type=str.lower, choices=("upload", "templates"), help="for faces")
    classes = "A,B,…: your own Attack classes, beside the built-in ones"
    parser.add_argument("--attacks", type=lambda text: text.replace(",", " ").split(), help=classes)
    add_effort(parser)


def add_effort(parser: Any) -> None:
    parser.add_argument("--victims", type=int, metavar="N", help="the most people (default: 500)")
    steps = "of the U-Net's training; the other attacks take a share (default: 1000)"
    parser.add_argument("--steps", type=int, metavar="N", help=steps)
    parser.add_argument("--fmr", type=float, help="the false-match rate (default: 0.01)")


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those options, and the audit's effort, as far as they were given."""
    values = {name: getattr(options, name) for name in (*names, "victims", "steps", "fmr")}
    return {name: value for name, value in values.items() if value is not None}


def _run(options: argparse.Namespace) -> None:
    from bioveil import api
    from bioveil.reports.run_report import summary

    names = "judge", "attacker", "perceptual", "data", "set", "only", "attacks", "calibrate"
    audited = api.audit(options.run, **given(options, *names))
    print(f"\n{summary(audited.path)}\nAn attack that fails is no proof of privacy.")
