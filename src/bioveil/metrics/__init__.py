"""Error rates, in percent and with bootstrap intervals, as plain functions of scores."""

from bioveil.metrics.bootstrap import Estimate as Estimate
from bioveil.metrics.protocols import EvaluationSet as EvaluationSet
from bioveil.metrics.protocols import Pairs as Pairs
