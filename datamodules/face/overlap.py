# FORWARD
from bioveil.datamodules.identities import find_overlap

__all__ = ["find_overlap"]
