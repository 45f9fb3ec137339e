"""Flax networks. They do no I/O and know nothing of configs or sharding."""
