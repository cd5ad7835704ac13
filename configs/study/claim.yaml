# Vary capacity, optimization and data one at a time, and give a verdict.
kind: claim
