# FORWARD
from bioveil.audit.linkage import Attacker  # noqa
