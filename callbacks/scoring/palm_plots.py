# FORWARD
from bioveil.callbacks.scoring.figures import learning, roc, validation_rate

__all__ = ["learning", "roc", "validation_rate"]
