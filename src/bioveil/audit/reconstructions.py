# FORWARD
from bioveil.audit.judge import MEAN  # noqa
