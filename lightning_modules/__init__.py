"""Thin LightningModules over the plain-torch packages."""

from bioveil.lightning_modules.adapted import AdaptedRecognizer
from bioveil.lightning_modules.decoupled import DecoupledPalmprint
from bioveil.lightning_modules.edges import EdgeDetector
from bioveil.lightning_modules.face import FaceRecognizer
from bioveil.lightning_modules.federation import Federation
from bioveil.lightning_modules.inversion import Inversion
from bioveil.lightning_modules.palm import PalmModel

__all__ = [
    "AdaptedRecognizer",
    "DecoupledPalmprint",
    "EdgeDetector",
    "FaceRecognizer",
    "Federation",
    "Inversion",
    "PalmModel",
]
