# FORWARD
from bioveil.results.embeddings import find_embeddings, fingerprint, read_scored, read_validation, write_embeddings  # noqa
