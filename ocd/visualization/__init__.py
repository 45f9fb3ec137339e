"""Overlays and image grids."""
