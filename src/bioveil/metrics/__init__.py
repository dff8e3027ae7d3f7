"""Error rates, in percent and with bootstrap intervals, as plain functions of scores."""

from bioveil.metrics.bootstrap import Estimate
from bioveil.metrics.protocols import EvaluationSet, Pairs

__all__ = ["Estimate", "EvaluationSet", "Pairs"]
