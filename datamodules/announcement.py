# FORWARD
from bioveil.datamodules.dataloaders import announce

__all__ = ["announce"]
