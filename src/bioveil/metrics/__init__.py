"""Error rates, in percent and with bootstrap intervals, as plain functions of scores."""

from bioveil.metrics.bootstrap import Estimate
from bioveil.metrics.protocols import EvaluationSet, Pairs
from bioveil.metrics.search import IdentificationRates

__all__ = ["Estimate", "EvaluationSet", "IdentificationRates", "Pairs"]
