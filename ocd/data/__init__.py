"""Datasets, views of their images, the loader and the cache of frozen outputs."""
