# FORWARD
from bioveil.tables.definition import Definition  # noqa
