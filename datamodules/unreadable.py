# FORWARD
from bioveil.datamodules.dataloaders import record_skipped

__all__ = ["record_skipped"]
