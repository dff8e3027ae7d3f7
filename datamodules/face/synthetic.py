# FORWARD
from bioveil.datamodules.face.drawing import DrawnFaces, SyntheticFaceDataModule  # noqa
from bioveil.drawing import draw_face  # noqa

__all__ = ["DrawnFaces", "SyntheticFaceDataModule", "draw_face"]  # noqa
