# FORWARD
from bioveil.federated.client import Batch, Images, Part
from bioveil.metrics.palms import JOINED

__all__ = ["JOINED", "Batch", "Images", "Part"]
