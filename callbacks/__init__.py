"""An `Evaluation` gathers the embeddings of each set once, and every `Scorer` reads them."""

from bioveil.callbacks.scoring.channels import Channels
from bioveil.callbacks.scoring.drift import Drift
from bioveil.callbacks.scoring.edges import EdgeEvaluation
from bioveil.callbacks.scoring.evaluation import Evaluation, Scorer
from bioveil.callbacks.scoring.identification import Identification
from bioveil.callbacks.scoring.matching import SecureMatching
from bioveil.callbacks.scoring.palm import PalmEvaluation
from bioveil.callbacks.scoring.palm_scorers import ClientsScorer
from bioveil.callbacks.scoring.retrieval import Retrieval
from bioveil.callbacks.scoring.umap import Umap
from bioveil.callbacks.scoring.verification import Groups, Verification
from bioveil.results.records import Outputs

__all__ = [
    "Channels",
    "ClientsScorer",
    "Drift",
    "EdgeEvaluation",
    "Evaluation",
    "Groups",
    "Identification",
    "Outputs",
    "PalmEvaluation",
    "Retrieval",
    "Scorer",
    "SecureMatching",
    "Umap",
    "Verification",
]
