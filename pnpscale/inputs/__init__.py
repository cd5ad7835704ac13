"""What a model takes. No other package tells one kind of input from another."""
