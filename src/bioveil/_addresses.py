# FORWARD
from bioveil._links import LOOPBACK, is_loopback, parse_address

__all__ = ["LOOPBACK", "is_loopback", "parse_address"]
