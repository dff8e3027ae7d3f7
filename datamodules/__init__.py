"""LightningDataModules, and the data set layouts that they read."""

from bioveil.datamodules.augmentation import FaceAugmentation, PalmAugmentation
from bioveil.datamodules.edges import BSDSDataModule, SyntheticEdgeDataModule
from bioveil.datamodules.face.datamodule import FaceDataModule
from bioveil.datamodules.face.synthetic import SyntheticFaceDataModule
from bioveil.datamodules.palm.datamodule import PalmDataModule
from bioveil.datamodules.palm.synthetic import SyntheticPalmDataModule

__all__ = [
    "BSDSDataModule",
    "FaceAugmentation",
    "FaceDataModule",
    "PalmAugmentation",
    "PalmDataModule",
    "SyntheticEdgeDataModule",
    "SyntheticFaceDataModule",
    "SyntheticPalmDataModule",
]
