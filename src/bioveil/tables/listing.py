# FORWARD
from bioveil.tables.comparison import listing

__all__ = ["listing"]
