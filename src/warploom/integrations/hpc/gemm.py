"""HPC-Ops' grouped products, and its router product.

Group e owns `seqlens[e]` rows from `cu_seqlens[e]` on. Other rows of the result are not written. `tma_desc` and
`task_map_workspace` are ignored.
"""

import torch
from torch import Tensor

from warploom.integrations.hpc import block_scales
from warploom.integrations.hpc.layouts import as_vector
from warploom.ops.gemm import grouped_gemm, linear
from warploom.quant.formats import blocks
from warploom.runtime.checks import FP8, check_tensor
from warploom.runtime.errors import InputError


def group_gemm_pertensor_fp8(
    x: Tensor, weight: Tensor, seqlens: Tensor, cu_seqlens: Tensor, y_scale: Tensor, num_seq_per_group_avg: int = 32,
    output: Tensor | None = None, tma_desc: Tensor | None = None, task_map_workspace: Tensor | None = None
) -> Tensor:
    """`x @ weight[e].T * y_scale[e]` for the rows of each group e."""
    return grouped_gemm(
        x, weight, cu_seqlens, counts=seqlens, w_scale=as_vector(y_scale), expected_rows=num_seq_per_group_avg,
        out=output
    )


group_gemm_fp8 = group_gemm_pertensor_fp8


def group_gemm_blockwise_fp8(
    x: Tensor, weight: Tensor, seqlens: Tensor, cu_seqlens: Tensor, x_scale: Tensor, w_scale: Tensor,
    num_seq_per_group_avg: int = 32, output: Tensor | None = None, tma_desc: Tensor | None = None,
    task_map_workspace: Tensor | None = None
) -> Tensor:
    """With a scale for each 128 columns of a row of x, and each 128 x 128 block of a weight.

    `x_scale` is as `reformat_x_scale` gives it for the same `num_seq_per_group_avg`.
    """
    check_tensor("x", x, ("M", "K"), FP8)
    block_scales.check_groups(seqlens, cu_seqlens, x.device)
    check_tensor("x_scale", x_scale, (blocks(x.shape[1]), "padded M"), torch.float32, x.device)
    tile = block_scales.tile_for(num_seq_per_group_avg)
    return grouped_gemm(
        x, weight, cu_seqlens, counts=seqlens,
        x_scale=block_scales.unpad_row_scales(x_scale, seqlens, cu_seqlens, tile, x.shape[0]),
        w_scale=block_scales.unpad_weight_scales("w_scale", w_scale, "weight", weight),
        expected_rows=num_seq_per_group_avg, out=output
    )


def reformat_x_scale(
    x_scale: Tensor, seqlens: Tensor, cu_seqlens: Tensor, num_seq_per_group_avg: int, output: Tensor | None = None
) -> Tensor:
    """`[M, K / 128]` to the layout that `group_gemm_blockwise_fp8` reads with the same hint.

    A new result has enough columns for any sizes of the groups, which is more than M.
    """
    check_tensor("x_scale", x_scale, ("M", "K / 128"), torch.float32)
    block_scales.check_groups(seqlens, cu_seqlens, x_scale.device)
    (rows, depth), tile = x_scale.shape, block_scales.tile_for(num_seq_per_group_avg)
    if output is None:
        output = x_scale.new_empty((depth, (rows // tile + seqlens.shape[0]) * tile))
    check_tensor("output", output, (depth, "padded M"), torch.float32, x_scale.device)
    return block_scales.pad_row_scales(x_scale, seqlens, cu_seqlens, tile, output)


def gemm_bf16xfp32(
    x: Tensor, w_high: Tensor, w_low: Tensor, scale: Tensor | float, use_fp32_output: bool = False,
    use_splitk: bool = True, split_flag: Tensor | None = None
) -> Tensor:
    """`x @ (w_high + scale * w_low).T`. `use_splitk` and `split_flag` are ignored."""
    check_tensor("x", x, ("M", "K"), torch.bfloat16)
    check_tensor("w_high", w_high, ("N", x.shape[1]), torch.bfloat16, x.device)
    check_tensor("w_low", w_low, w_high.shape, torch.bfloat16, x.device)
    if not (scale.numel() == 1 if isinstance(scale, Tensor) else isinstance(scale, int | float)):
        raise InputError(f"scale: expected one value, got {scale!r}")
    if x.is_cpu:  # A second product costs it less than adding the halves into a float32 weight.
        shape = (x.shape[0], w_high.shape[0])
        high, low = (linear(x, half, out=x.new_empty(shape, dtype=torch.float32)) for half in (w_high, w_low))
        product = low.mul_(scale).add_(high)
    else:
        product = linear(x, w_low.float().mul_(scale).add_(w_high))
    return product if use_fp32_output else product.to(x.dtype)


def get_gemm_bf16xfp32_workspace(max_weight_hidden_size: int, max_tokens: int = 131072) -> Tensor:
    """An empty `split_flag`: `gemm_bf16xfp32` needs none."""
    return torch.empty(0, dtype=torch.int32)
