"""Putting a process and its children on the pool."""
