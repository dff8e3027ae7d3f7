# FORWARD
from bioveil.callbacks.lifecycle.speed import Progress as progress_for, Speed, Waiting  # noqa
