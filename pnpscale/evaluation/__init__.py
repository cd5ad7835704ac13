"""A model on held-out cases: across the ranks of a run, or in one process for `evaluate` and `calibrate`."""
