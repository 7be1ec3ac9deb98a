"""PyTorch on the pool."""
