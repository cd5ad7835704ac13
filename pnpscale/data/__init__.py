"""The shard format, the order of samples, and batches."""
