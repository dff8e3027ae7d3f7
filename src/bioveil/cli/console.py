"""What the libraries may say on a command's console."""

import importlib
import logging
import sys


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def quieten_lightning() -> None:
    """Drop its hardware roll call and tips. Warnings and progress bars stay."""
    for name in "lightning.pytorch", "lightning.fabric":
        importlib.import_module(name)  # which sets the level
        logging.getLogger(name).setLevel(logging.WARNING)
