"""Anything that turns images into embeddings: a run's checkpoint, or someone else's model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bioveil.recognizers.base import Recognizer
from bioveil.recognizers.loader import load_recognizer

if TYPE_CHECKING:
    from bioveil.recognizers.compcode import CompCode
    from bioveil.recognizers.untrained import Pretrained, Untrained

__all__ = ["CompCode", "Pretrained", "Recognizer", "Untrained", "load_recognizer"]
# These bring in Lightning or numba, which a client with an ONNX model should not wait for.
_ON_DEMAND = {"CompCode": "compcode", "Pretrained": "untrained", "Untrained": "untrained"}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)
