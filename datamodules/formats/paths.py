# FORWARD
from bioveil.datamodules.formats.images import Finder, data_root, find, locate, with_slashes  # noqa
from bioveil.names import folded  # noqa

__all__ = ["Finder", "data_root", "find", "locate", "with_slashes", "folded"]  # noqa
