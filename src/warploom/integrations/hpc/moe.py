"""HPC-Ops' fused mixture of experts.

Ids are global. With E experts in the weights, this rank owns `rank_ep * E` and the E - 1 after it. Other ids add
nothing, and nothing is communicated.

HPC-Ops rounds gate and up to bfloat16, which moves some activations to another FP8 value. `fused_moe` keeps them in
float32, so these calls run the stages one by one instead.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.integrations.hpc.block_scales import tile_for, unpad_weight_scales
from warploom.integrations.hpc.layouts import as_vector
from warploom.integrations.hpc.rowwise import act_mul_and_blockwise_quant, act_mul_and_quant
from warploom.ops.gemm import grouped_gemm
from warploom.quant.formats import blocks
from warploom.runtime.checks import FP8, INDICES, check_range, check_tensor, whole_number


def fuse_moe(
    x: Tensor, gate_up_weight: Tensor, down_weight: Tensor, gate_up_scale: Tensor, down_scale: Tensor,
    act_and_mul_scale: Tensor, topk_ids: Tensor, topk_scale: Tensor, rank_ep: int, num_expert_total: int,
    use_bf16_mul: bool = True, shared_output: Tensor | None = None, output: Tensor | None = None
) -> Tensor:
    """With one scale an expert, which includes that of the product's input.

    The activation is stored as `fp8(a * act_and_mul_scale[0])`. `use_bf16_mul` rounds `silu(gate)` and a to bfloat16.
    """
    tokens, positions, product = _route(x, gate_up_weight, down_weight, topk_ids, rank_ep, num_expert_total)
    gate_up_scale, down_scale, multiplier = as_vector(gate_up_scale), as_vector(down_scale
                                                                                ), as_vector(act_and_mul_scale)
    for name, scale in (("gate_up_scale", gate_up_scale), ("down_scale", down_scale)):
        check_tensor(name, scale, gate_up_weight.shape[:1], torch.float32, x.device)
    check_tensor("act_and_mul_scale", multiplier, ("scales",), torch.float32, x.device)
    gate_up = product(x[tokens], gate_up_weight, w_scale=gate_up_scale)
    rows = product(act_mul_and_quant(gate_up, multiplier[:1], use_bf16_mul), down_weight, w_scale=down_scale)
    return _into(output, reduce(rows, positions, topk_scale, shared_output))


def fuse_moe_blockwise(
    x: Tensor, x_scale: Tensor, gate_up_weight: Tensor, gate_up_weight_scale: Tensor, down_weight: Tensor,
    down_weight_scale: Tensor, topk_ids: Tensor, topk_scale: Tensor, rank_ep: int, num_expert_total: int,
    shared_output: Tensor | None = None, output: Tensor | None = None
) -> Tensor:
    """With `x_scale [T, H / 128]`, and a scale for each 128 x 128 block of a weight."""
    tokens, positions, product = _route(x, gate_up_weight, down_weight, topk_ids, rank_ep, num_expert_total)
    check_tensor("x_scale", x_scale, (x.shape[0], blocks(x.shape[1])), torch.float32, x.device)
    first = unpad_weight_scales("gate_up_weight_scale", gate_up_weight_scale, "gate_up_weight", gate_up_weight)
    second = unpad_weight_scales("down_weight_scale", down_weight_scale, "down_weight", down_weight)
    gate_up = product(x[tokens], gate_up_weight, x_scale=x_scale[tokens], w_scale=first)
    activation, scale = act_mul_and_blockwise_quant(gate_up)
    rows = product(activation, down_weight, x_scale=scale, w_scale=second)
    return _into(output, reduce(rows, positions, topk_scale, shared_output))


fuse_moe_pertensor_fp8, fuse_moe_blockwise_fp8 = fuse_moe, fuse_moe_blockwise


def reduce(x: Tensor, topk_pos: Tensor, topk_scale: Tensor, shared_output: Tensor | None = None) -> Tensor:
    """For each token, the float32 sum of `topk_scale * x[topk_pos]`, plus `shared_output`.

    A position of -1 adds nothing.
    """
    check_tensor("x", x, ("rows", "H"), torch.bfloat16)
    check_tensor("topk_pos", topk_pos, ("T", "k"), INDICES, x.device)
    check_tensor("topk_scale", topk_scale, topk_pos.shape, torch.float32, x.device)
    total = x.new_zeros((topk_pos.shape[0], x.shape[1]), dtype=torch.float32)
    if shared_output is not None:
        check_tensor("shared_output", shared_output, total.shape, x.dtype, x.device)
    if x.is_cpu and not torch.compiler.is_compiling():
        check_range("topk_pos", topk_pos, -1, x.shape[0] - 1)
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
    tokens, positions, cu_seqlens = _sort(topk_ids, num_expert, rank_ep)
    seqlens = cu_seqlens.diff()
    tiles = (seqlens + (tile - 1)) // tile
    return (
        x[tokens], x.new_empty((len(tokens), intermediate_size),
                               dtype=torch.bfloat16), positions, seqlens, cu_seqlens, tiles,
        pad(tiles.cumsum(0, dtype=torch.int32), (1, 0)), *x.new_zeros((2, 2 * num_expert, 128), dtype=torch.int8)
    )


def _sort(topk_ids: Tensor, num_expert: int, rank_ep: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sorted row's token, `topk_pos` and `cu_seqlens`."""
    local = topk_ids - rank_ep * num_expert
    is_local = (local >= 0) & (local < num_expert)
    experts, order = local.where(is_local, num_expert).flatten().sort(stable=True)
    bounds = torch.arange(num_expert + 1, dtype=experts.dtype, device=topk_ids.device)
    cu_seqlens = torch.searchsorted(experts, bounds, out_int32=True)
    return order // topk_ids.shape[1], order.argsort().int().view(topk_ids.shape).where(is_local, -1), cu_seqlens


def _route(x: Tensor, gate_up_weight: Tensor, down_weight: Tensor, topk_ids: Tensor, rank_ep: int,
           total: int) -> tuple[Tensor, Tensor, Callable[..., Tensor]]:
    """Each sorted row's token, `topk_pos`, and the grouped product over those rows."""
    check_tensor("x", x, ("T", "H"), FP8)
    check_tensor("gate_up_weight", gate_up_weight, ("E", "2 * I", x.shape[1]), FP8, x.device)
    experts, height, width = gate_up_weight.shape
    check_tensor("down_weight", down_weight, (experts, width, height // 2), FP8, x.device)
    check_tensor("topk_ids", topk_ids, (x.shape[0], "k"), INDICES, x.device)
    rank_ep, total = whole_number("rank_ep", rank_ep, 0), whole_number("num_expert_total", total, 0)
    tokens, positions, offsets = _sort(topk_ids, experts, rank_ep)
    expected_rows = topk_ids.numel() / max(total, (rank_ep + 1) * experts, 1)
    return tokens, positions, functools.partial(grouped_gemm, offsets=offsets, expected_rows=expected_rows)


def _into(output: Tensor | None, result: Tensor) -> Tensor:
    if output is None:
        return result
    check_tensor("output", output, result.shape, result.dtype, result.device)
    return output.copy_(result)
