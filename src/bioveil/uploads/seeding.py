# FORWARD
from bioveil.uploads.base import seeded, with_views

__all__ = ["seeded", "with_views"]
