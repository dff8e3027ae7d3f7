# FORWARD
from bioveil.nn.palm.decoupled import HED, balanced_edge_loss

__all__ = ["HED", "balanced_edge_loss"]
