"""The diffusion process, as pure functions."""
