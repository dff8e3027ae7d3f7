# FORWARD
from bioveil.callbacks.lifecycle.speed import TrimMemory, keep_freed_memory  # noqa
