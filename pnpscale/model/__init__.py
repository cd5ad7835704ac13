"""Gated units, the P¬P operator, and the saved bundle."""
