"""Self-evolving networks: utilities, the GateManager, and edits."""
