"""Writes a model for PyTorch."""
