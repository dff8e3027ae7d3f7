"""From photographs to aligned faces and palm ROIs."""

from bioveil.alignment import FaceAligner
from bioveil.hands import PalmCutter

__all__ = ["FaceAligner", "PalmCutter"]
