# FORWARD
from bioveil.recognizers.base import Foreign, Model, load_recognizer, source_of

__all__ = ["Foreign", "Model", "load_recognizer", "source_of"]
