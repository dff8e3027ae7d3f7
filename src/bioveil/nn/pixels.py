# FORWARD
from bioveil.tensors import check_range as warn_of_range

__all__ = ["warn_of_range"]
