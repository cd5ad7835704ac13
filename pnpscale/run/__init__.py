"""A config made ready to run, and what a run tells its user."""
