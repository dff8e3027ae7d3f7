# FORWARD
from bioveil.results.records import EMBEDDINGS_FORMAT, METRICS_FORMAT, REPLICATES_FORMAT, SCORES_FORMAT, UNREADABLE, Outputs, read_estimates, read_metrics, read_skipped, replicates_file, write_set  # noqa
