"""The libraries of `bioveil[sites]`, which are imported only where they are used."""

import importlib
import importlib.util
import logging
import os

from bioveil.errors import BioveilError


def require(module: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise BioveilError(f"{purpose} needs an extra: pip install 'bioveil[sites]'")


def require_flower(purpose: str) -> None:
    """Call it before importing from flwr, which reads these variables then."""
    require("flwr", purpose)
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    importlib.import_module("flwr")  # which sets the level
    logging.getLogger("flwr").setLevel(logging.CRITICAL)


def patch(owner: object, name: str, value: object) -> None:
    """Replace a name of Flower's. Setting one that it no longer reads would fail in silence."""
    if not hasattr(owner, name):
        raise BioveilError(
            f"This version of Flower has no {name}, which bioveil must replace. Install the one "
            "that it was tested with: pip install 'bioveil[sites]'"
        )
    setattr(owner, name, value)
