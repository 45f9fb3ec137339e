"""The one attention function, and its implementations for each platform."""
