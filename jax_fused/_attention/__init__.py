"""Attention. `api/` turns arguments into a problem, and `backends/` solves it."""
