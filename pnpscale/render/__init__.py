"""Templates, figures, pictures and text."""
