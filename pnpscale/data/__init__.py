"""Files → samples → shards → batches."""
