"""CuPy on the pool."""
