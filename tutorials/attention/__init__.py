"""Causal attention in four steps: see docs/tutorial-attention.md."""
