"""Using a trained model: embeddings, an encrypted gallery, and the deployment split."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bioveil.deployment.embedder import Embedder
from bioveil.deployment.gallery import Gallery
from bioveil.deployment.search import Match

if TYPE_CHECKING:
    from bioveil.deployment.exporting import ClientHalf, export

__all__ = ["ClientHalf", "Embedder", "Gallery", "Match", "export"]


def __getattr__(name: str) -> Any:
    """Exporting needs Lightning, for which a gallery's commands should not wait."""
    if name not in ("ClientHalf", "export"):
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.exporting"), name)
