"""An `Evaluation` gathers the embeddings of each set once, and every `Scorer` reads them."""

from bioveil.callbacks.scoring.channels import Channels as Channels
from bioveil.callbacks.scoring.evaluation import EdgeEvaluation as EdgeEvaluation
from bioveil.callbacks.scoring.evaluation import Evaluation as Evaluation
from bioveil.callbacks.scoring.evaluation import Scorer as Scorer
from bioveil.callbacks.scoring.identification import Identification as Identification
from bioveil.callbacks.scoring.identification import Retrieval as Retrieval
from bioveil.callbacks.scoring.matching import SecureMatching as SecureMatching
from bioveil.callbacks.scoring.palm import PalmEvaluation as PalmEvaluation
from bioveil.callbacks.scoring.palm_scorers import ClientsScorer as ClientsScorer
from bioveil.callbacks.scoring.palm_scorers import Drift as Drift
from bioveil.callbacks.scoring.umap import Umap as Umap
from bioveil.callbacks.scoring.verification import Groups as Groups
from bioveil.callbacks.scoring.verification import Verification as Verification
from bioveil.results.records import Outputs as Outputs
