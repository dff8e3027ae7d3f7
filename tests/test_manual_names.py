"""Every Python name, flag, config key and packaged config that the manual shows exists."""

import argparse
import contextlib
import inspect
import io
import pkgutil
import re
from pathlib import Path

import pytest
import yaml

from bioveil import federated, nn, protection, uploads
from bioveil.cli.main import _parser, main

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
FLAG = re.compile(r"(?<![\w#-])--([a-z][\w.-]*\w)")
CONFIG = re.compile(r"(?:-c |`|\")((?:face|palm|edges)/[a-z][\w-]*)(?=[`\"\s])")
# Between them, these have every model, DataModule and scorer.
CONFIGS = [
    ["face/demo", "face/secure", "face/figures"],
    ["face/paper", "--groups=Groups"],
    ["face/adapted"],
    ["palm/demo", "palm/adaptpfl"],
    ["palm/demo", "palm/decoupled"],
    ["palm/demo", "palm/compcode"],
    ["palm/paper"],
    ["edges/demo"],
    ["edges/paper"],
]
OF_THE_RUN_COMMANDS = {
    "config",
    "print_config",
    "model.help",
    "data.help",
    "slurm",
    "set",
    "OPTION",
}
OF_OTHER_PROGRAMS = {"count", "signal", "ntasks", "ntasks-per-node"}
OF_NAMED_SETS = "data.benchmarks", "data.groups"

by_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def flags_of(parser):
    for action in parser._actions:
        yield from (flag.lstrip("-") for flag in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags_of(command)


def keys_of(config, above=""):
    for name, value in config.items():
        key = above if name == "init_args" else f"{above}.{name}".lstrip(".")
        yield key
        if isinstance(value, dict):
            yield from keys_of(value, key)


@pytest.fixture(scope="module")
def options():
    known = {*flags_of(_parser()), *OF_THE_RUN_COMMANDS}
    for names in CONFIGS:
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
            main(
                [
                    "fit",
                    *(name if "=" in name else f"--config={name}" for name in names),
                    "--print_config",
                ]
            )
        known.update(keys_of(yaml.safe_load(printed.getvalue())))
    return known


def arguments_of_classes(text):
    """Those of the classes that an option can name: ours, and those that the page defines."""
    arguments = set(re.findall(r"\w+", " ".join(re.findall(r"def __init__\((.*)\)", text))))
    arguments.update(re.findall(r"^    (\w+): \w+ = ", text, re.M))  # a dataclass's fields
    for package in federated, nn, protection, uploads:
        for _, kind in inspect.getmembers(package, inspect.isclass):
            if kind.__module__.startswith(package.__name__):
                arguments.update(inspect.signature(kind).parameters)
    return arguments


@by_page
def test_python_names_exist(page):
    text = page.read_text()
    names = set(re.findall(r"(?<![\w/.-])bioveil(?:\.[A-Za-z_]\w*)+", text))
    for module, imported in re.findall(r"from (bioveil[\w.]*) import (.+)", text):
        names.update(f"{module}.{name.strip()}" for name in imported.split(","))
    for name in names - {"bioveil.git"}:
        assert pkgutil.resolve_name(name) is not None, name


@by_page
def test_flags_and_config_keys_exist(page, options):
    text = page.read_text()
    ours = [line for line in text.splitlines() if not re.match(r"(pip|wandb|sbatch) ", line)]
    below_a_class = arguments_of_classes(text)
    unknown = set()
    for flag in set(FLAG.findall("\n".join(ours))) - options - OF_OTHER_PROGRAMS:
        option, _, argument = flag.replace(".init_args", "").rpartition(".")
        takes_a_class = option in options and "." in option
        if not ((takes_a_class and argument in below_a_class) or option in OF_NAMED_SETS):
            unknown.add(flag)
    assert unknown == set()


@by_page
def test_packaged_configs_exist(page):
    for name in CONFIG.findall(page.read_text()):
        assert (CHECKOUT / f"configs/{name}.yaml").is_file(), name
