"""The decoder, and the loaders that fill it from a checkpoint; the graph transformer."""
