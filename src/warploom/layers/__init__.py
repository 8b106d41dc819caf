"""What models are made of. A layer knows its weights, its tensor-parallel split, its fused forms and its cache."""
