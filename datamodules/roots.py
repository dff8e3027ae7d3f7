# FORWARD
from bioveil.datamodules.formats.paths import data_root, locate

__all__ = ["data_root", "locate"]
