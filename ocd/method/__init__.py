"""A method: its encoder, latent space, denoiser and loss, and their construction."""
