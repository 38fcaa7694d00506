"""A training run. `run` launches it on one rank, `trainer` owns the loop, and `step` has one step's mathematics."""
