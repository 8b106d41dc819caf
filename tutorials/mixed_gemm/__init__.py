"""A GEMM of int4 weights and bfloat16 activations in four steps: see docs/tutorial-mixed-gemm.md."""
