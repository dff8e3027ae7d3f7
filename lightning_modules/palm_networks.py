# FORWARD
from bioveil.lightning_modules.palm import HEADS, palm_networks  # noqa

__all__ = ["HEADS", "palm_networks"]
