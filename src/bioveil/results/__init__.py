"""What a run stores: its records and embeddings, and their formats. It needs no Lightning."""
