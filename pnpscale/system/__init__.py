"""Storage, ranks, cores and devices."""
