"""What training minimises, per sample."""
