"""Batched prediction and image generation with trained parameters."""
