# FORWARD
from bioveil.datamodules.formats.image_set import Copies, pixel_digest

__all__ = ["Copies", "pixel_digest"]
