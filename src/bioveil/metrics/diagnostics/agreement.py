# FORWARD
from bioveil.metrics.measures import Agreement

__all__ = ["Agreement"]
