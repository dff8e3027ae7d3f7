# FORWARD
from bioveil.runs.options import Options, Values  # noqa
