# FORWARD
from bioveil.datamodules.formats.images import data_root, locate

__all__ = ["data_root", "locate"]
