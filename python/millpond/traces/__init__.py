"""Traces of allocations: reading, replaying and showing them. See docs/traces.md."""
