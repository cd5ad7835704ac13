"""The typed schema behind `configs/`, and the command line that fills it."""
