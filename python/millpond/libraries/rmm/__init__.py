"""RMM on the pool."""
