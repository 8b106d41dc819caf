"""A blockwise FP8 matrix product in three steps: see docs/tutorial-fp8-gemm.md."""
