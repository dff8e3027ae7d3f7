# FORWARD
from bioveil.datamodules.formats.insightface import RecordFaces, writing

__all__ = ["RecordFaces", "writing"]
