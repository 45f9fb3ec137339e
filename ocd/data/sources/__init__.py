"""One reader for each dataset layout, and the parsers that they share."""
