"""Output files: which may be replaced, how they are written, and what they must not contain."""
