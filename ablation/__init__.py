"""Scripts that run the studies from a checkout."""
