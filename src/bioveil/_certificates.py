# FORWARD
from bioveil._links import check_name, require_private, tls_context
from bioveil._links import read_certificate as read
from bioveil._links import write_certificate as write

__all__ = ["check_name", "read", "require_private", "tls_context", "write"]
