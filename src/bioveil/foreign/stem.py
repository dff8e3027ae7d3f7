# FORWARD
from bioveil.nn.unet import Stem

__all__ = ["Stem"]
