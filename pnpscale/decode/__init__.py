"""Bytes to pixels, masks and tables."""
