# FORWARD
from bioveil.metrics.bootstrap import LEVEL, Difference, holm, over_seeds, paired_difference

__all__ = ["LEVEL", "Difference", "holm", "over_seeds", "paired_difference"]
