"""HPC-Ops' fused mixture of experts.

Ids are global. With E experts in the weights, this rank owns `rank_ep * E` and the E - 1 after it. Other ids add
nothing, and nothing is communicated. As in HPC-Ops, gate and up are rounded to bfloat16.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.integrations.hpc.block_scales import tile_for, unpad_weight_scales
from warploom.integrations.hpc.layouts import as_vector
from warploom.ops.moe import fused_moe
from warploom.runtime.backends import allows
from warploom.runtime.checks import FP8, INDICES, ONE_VALUE, check_range, check_tensor, whole_number


def fuse_moe(
    x: Tensor, gate_up_weight: Tensor, down_weight: Tensor, gate_up_scale: Tensor, down_scale: Tensor,
    act_and_mul_scale: Tensor, topk_ids: Tensor, topk_scale: Tensor, rank_ep: int, num_expert_total: int,
    use_bf16_mul: bool = True, shared_output: Tensor | None = None, output: Tensor | None = None
) -> Tensor:
    """With one scale an expert, which includes that of the product's input.

    The activation is stored as `fp8(a * act_and_mul_scale[0])`. `use_bf16_mul` rounds `silu(gate)` and a to bfloat16.
    """
    shard = _shard(x, gate_up_weight, rank_ep, num_expert_total)
    gate_up_scale, down_scale = as_vector(gate_up_scale), as_vector(down_scale)
    check_tensor("down_scale", down_scale, gate_up_weight.shape[:1], torch.float32, x.device)
    multiplier = as_vector(act_and_mul_scale)[:1]
    check_tensor("act_and_mul_scale", multiplier, ONE_VALUE, torch.float32, x.device)
    # `fused_moe` undoes the activation's scale itself, so that comes out of `down_scale`.
    return fused_moe(
        x, gate_up_weight, down_weight, topk_ids, topk_scale, gate_up_scale=gate_up_scale,
        down_scale=down_scale * multiplier, act_scale=multiplier.reciprocal(), shared_output=shared_output, out=output,
        activation="silu_bf16_mul" if use_bf16_mul else "silu_bf16", **shard
    )


def fuse_moe_blockwise(
    x: Tensor, x_scale: Tensor, gate_up_weight: Tensor, gate_up_weight_scale: Tensor, down_weight: Tensor,
    down_weight_scale: Tensor, topk_ids: Tensor, topk_scale: Tensor, rank_ep: int, num_expert_total: int,
    shared_output: Tensor | None = None, output: Tensor | None = None
) -> Tensor:
    """With `x_scale [T, H / 128]`, and a scale for each 128 x 128 block of a weight."""
    shard = _shard(x, gate_up_weight, rank_ep, num_expert_total)
    first = unpad_weight_scales("gate_up_weight_scale", gate_up_weight_scale, "gate_up_weight", gate_up_weight)
    second = unpad_weight_scales("down_weight_scale", down_weight_scale, "down_weight", down_weight)
    return fused_moe(
        x, gate_up_weight, down_weight, topk_ids, topk_scale, x_scale=x_scale, gate_up_scale=first, down_scale=second,
        activation="silu_bf16", shared_output=shared_output, out=output, **shard
    )


fuse_moe_pertensor_fp8, fuse_moe_blockwise_fp8 = fuse_moe, fuse_moe_blockwise


def reduce(x: Tensor, topk_pos: Tensor, topk_scale: Tensor, shared_output: Tensor | None = None) -> Tensor:
    """For each token, the float32 sum of `topk_scale * x[topk_pos]`, plus `shared_output`.

    A position of -1 adds nothing.
    """
    check_tensor("x", x, ("rows", "H"), torch.bfloat16)
    check_tensor("topk_pos", topk_pos, ("T", "k"), INDICES, x.device)
    check_tensor("topk_scale", topk_scale, topk_pos.shape, torch.float32, x.device)
    shape = (topk_pos.shape[0], x.shape[1])
    if shared_output is not None:
        check_tensor("shared_output", shared_output, shape, x.dtype, x.device)
    if x.is_cpu and not torch.compiler.is_compiling():
        check_range("topk_pos", topk_pos, -1, x.shape[0] - 1)
        needs_gradient = any(each is not None and each.requires_grad for each in (x, topk_scale, shared_output))
        if allows("cpu", x.device, x.dtype) and not needs_gradient:
            from warploom.ops.moe.cpu import combine  # Imports Numba.

            combine(x.contiguous(), topk_pos.contiguous(), topk_scale, shared_output, None, out := x.new_empty(shape))
            return out
    total = x.new_zeros(shape, dtype=torch.float32)
    for slot in range(topk_pos.shape[1] if x.shape[0] else 0):
        row = topk_pos[:, slot]
        total += (x[row] * topk_scale[:, slot, None]).where(row[:, None] >= 0, 0.0)
    return (total if shared_output is None else total + shared_output).to(x.dtype)


def count_and_gather(
    x: Tensor, topk_ids: Tensor, num_expert: int, rank_ep: int, intermediate_size: int, num_seq_per_group_avg: int
) -> tuple[Tensor, ...]:
    """Sorts the tokens by this rank's experts, as the grouped products take them.

    Returns:
        The rows `[T * k, H]`, undefined after the last group; an empty bfloat16
        `[T * k, intermediate_size]` for their product; `topk_pos [T, k]` for `reduce`, with -1 for other ranks' ids;
        `seqlens`; `cu_seqlens`; each group's tiles; their offsets; and two stand-ins for `tma_desc`.
    """
    check_tensor("x", x, ("T", "H"), FP8)
    check_tensor("topk_ids", topk_ids, (x.shape[0], "k"), INDICES, x.device)
    for name, count in (("num_expert", num_expert), ("rank_ep", rank_ep), ("intermediate_size", intermediate_size)):
        whole_number(name, count, 0)
    tile = tile_for(num_seq_per_group_avg)
    local = topk_ids - rank_ep * num_expert
    is_local = (local >= 0) & (local < num_expert)
    experts, order = local.where(is_local, num_expert).flatten().sort(stable=True)
    bounds = torch.arange(num_expert + 1, dtype=experts.dtype, device=x.device)
    cu_seqlens = torch.searchsorted(experts, bounds, out_int32=True)
    seqlens = cu_seqlens.diff()
    tiles = (seqlens + (tile - 1)) // tile
    return (
        x[order // topk_ids.shape[1]], x.new_empty((order.shape[0], intermediate_size), dtype=torch.bfloat16),
        order.argsort().int().view(topk_ids.shape).where(is_local, -1), seqlens, cu_seqlens, tiles,
        pad(tiles.cumsum(0, dtype=torch.int32), (1, 0)), *x.new_zeros((2, 2 * num_expert, 128), dtype=torch.int8)
    )


def _shard(x: Tensor, gate_up_weight: Tensor, rank_ep: int, total: int) -> dict[str, Any]:
    check_tensor("x", x, ("T", "H"), FP8)
    check_tensor("gate_up_weight", gate_up_weight, ("E", "2 * I", x.shape[1]), FP8, x.device)
    rank_ep, total = whole_number("rank_ep", rank_ep, 0), whole_number("num_expert_total", total, 0)
    experts = gate_up_weight.shape[0]
    return {"first_expert": rank_ep * experts, "num_experts": max(total, (rank_ep + 1) * experts)}
