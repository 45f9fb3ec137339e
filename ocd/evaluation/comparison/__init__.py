"""Compares runs from the files that they stored. Nothing here imports JAX or a run's own code."""
