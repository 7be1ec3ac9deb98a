"""cuda.core on the pool."""
