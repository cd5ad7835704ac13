"""A user's files to audited shards."""
