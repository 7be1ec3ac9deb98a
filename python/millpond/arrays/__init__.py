"""The Array, and exchanging arrays between libraries."""
