"""Exports as ordinary PyTorch modules, without JAX. No other package imports torch."""

from ocd.pytorch.model import Model, load

__all__ = ["Model", "load"]
