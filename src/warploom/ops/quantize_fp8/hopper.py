"""`quantize_fp8` on Hopper is the portable kernel. `fused_moe` needs it under that name too."""

from warploom.ops.quantize_fp8.portable import run

__all__ = ["run"]
