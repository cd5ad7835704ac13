"""A file for each layout in which cases and labels come."""
