# FORWARD
from bioveil.audit.sealed import CONTROL, MOST_VICTIMS, SEALED, audit, session

__all__ = ["CONTROL", "MOST_VICTIMS", "SEALED", "audit", "session"]
