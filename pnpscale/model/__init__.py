"""Gated units, and the P¬P operator that they make up."""
