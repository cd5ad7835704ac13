"""What a person reads: progress, summaries and pages."""
