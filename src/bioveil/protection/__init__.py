"""Template protection: keyed transforms of an embedding."""

from bioveil.protection.base import TemplateProtection, draw_key, protect
from bioveil.protection.schemes import PolyProtect, SignProjection, polyprotect

__all__ = [
    "PolyProtect",
    "SignProjection",
    "TemplateProtection",
    "draw_key",
    "polyprotect",
    "protect",
]
