"""Face sets: the DataModule, its benchmarks, and a drawn stand-in."""
