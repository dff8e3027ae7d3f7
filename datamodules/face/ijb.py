# FORWARD
from bioveil.datamodules.layouts import LISTS, TemplateFaces

__all__ = ["LISTS", "TemplateFaces"]
