"""Networks that map an image to a grid of features."""
