"""From options to results: `spec.resolve`, then `build` and `training`, into a `run.Run`.

`planner` turns many specs into `jobs`, which run here or go to `slurm`.
"""
