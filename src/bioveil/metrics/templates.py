# FORWARD
from bioveil.metrics.verification import TEMPLATE_FARS as FARS
from bioveil.metrics.verification import TemplateRoc
from bioveil.metrics.verification import pool_templates as pool
from bioveil.metrics.verification import template_cosines as pair_cosines

__all__ = ["FARS", "TemplateRoc", "pair_cosines", "pool"]
