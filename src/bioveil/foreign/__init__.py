"""Face models that were trained elsewhere: their files, the pixels they take, and training."""
