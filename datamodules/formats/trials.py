# FORWARD
from bioveil.datamodules.formats.pair_lists import PAIR_NAME

__all__ = ["PAIR_NAME"]
