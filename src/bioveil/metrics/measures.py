# FORWARD
from bioveil.metrics.search import Agreement

__all__ = ["Agreement"]
