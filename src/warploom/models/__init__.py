"""Model families, a file each, and the readers of their checkpoints."""
