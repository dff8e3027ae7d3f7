# FORWARD
from bioveil.callbacks.lifecycle.checkpoints import PREEMPTED, Preemption, preemptible  # noqa
