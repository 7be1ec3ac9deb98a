"""Numba on the pool."""
