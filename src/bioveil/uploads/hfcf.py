# FORWARD
from bioveil.uploads.methods import build_encoder

__all__ = ["build_encoder"]
