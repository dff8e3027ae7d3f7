# FORWARD
from bioveil.datamodules.layouts import index_faces

__all__ = ["index_faces"]
