# FORWARD
from bioveil.datamodules.formats.image_set import Copies

__all__ = ["Copies"]
