"""Self-sizing models that answer P, not-P or undecided."""
