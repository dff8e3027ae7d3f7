"""The networks, the learnable noise and the loss, in plain torch."""

from bioveil.nn.heads import AdaFace, ArcFace, CosFace, Head, PartialFC
from bioveil.nn.iresnet import IResNet
from bioveil.nn.noise import LaplaceNoise

__all__ = ["AdaFace", "ArcFace", "CosFace", "Head", "IResNet", "LaplaceNoise", "PartialFC"]
