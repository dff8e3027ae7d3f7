# FORWARD
from bioveil.callbacks.lifecycle.checkpoints import NamedCheckpoint, SafeCheckpointIO, SeedEachEpoch, reseed  # noqa
