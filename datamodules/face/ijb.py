# FORWARD
from bioveil.datamodules.formats.ijb import LISTS, TemplateFaces

__all__ = ["LISTS", "TemplateFaces"]
