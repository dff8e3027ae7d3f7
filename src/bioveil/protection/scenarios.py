# FORWARD
from bioveil.protection.base import ProtectedGallery, strangers

__all__ = ["ProtectedGallery", "strangers"]
