# FORWARD
from bioveil.metrics.verification import Roc, equal_error_rate, measurable, tar_at_far

__all__ = ["Roc", "equal_error_rate", "measurable", "tar_at_far"]
