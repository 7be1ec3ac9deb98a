"""The pool's statistics, limits and reports."""
