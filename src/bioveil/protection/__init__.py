"""Template protection: keyed transforms of an embedding."""

from bioveil.protection.base import TemplateProtection, draw_key, protect
from bioveil.protection.polynomial import PolyProtect, polyprotect
from bioveil.protection.projection import SignProjection

__all__ = [
    "PolyProtect",
    "SignProjection",
    "TemplateProtection",
    "draw_key",
    "polyprotect",
    "protect",
]
