# FORWARD
from bioveil.audit.uploads import *  # noqa
