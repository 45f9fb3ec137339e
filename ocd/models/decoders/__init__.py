"""Decoders that reconstruct their target from the slots, without diffusion."""
