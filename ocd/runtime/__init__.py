"""Processes, devices, compilation, random keys and memory allocation."""
