# FORWARD
from bioveil.callbacks.scoring.palm_plots import learning, roc, validation_rate  # noqa
__all__ = ["learning", "roc", "validation_rate"]  # noqa
