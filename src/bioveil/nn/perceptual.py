# FORWARD
from bioveil.nn.pretrained import FeatureDistance

__all__ = ["FeatureDistance"]
