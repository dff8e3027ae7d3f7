# FORWARD
from bioveil.callbacks.scoring.evaluation import restore

__all__ = ["restore"]
