"""Networks that denoise latents, conditioned on slots."""
