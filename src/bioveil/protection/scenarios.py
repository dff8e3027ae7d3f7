# FORWARD
from bioveil.protection import ProtectedGallery

__all__ = ["ProtectedGallery"]
