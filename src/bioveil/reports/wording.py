# FORWARD
from bioveil.rates import readable

__all__ = ["readable"]
