"""Launches the kernels that `select` chooses for a `Call`."""

import itertools

import triton.language as tl

from warploom.ops.attention import (
    cascade,
    cascade_plan,
    rotation,
    select,
    sm90_cascade,
    sm90_decode,
    sm90_mla,
    sm90_prefill,
    triton,
)
from warploom.ops.attention.call import MASK_BLOCK, NO_WINDOW, Call
from warploom.ops.attention.cascade_merge import Shared, allocate_shared
from warploom.ops.attention.sm90_common import traits_of
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.integers import next_power_of_2
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import dtypes_of, gpu_kernel, run_config


def attention(call: Call, sm90: bool) -> None:
    def launch(choice: tuple[select.Config, select.Cascade | None]) -> None:
        config, tiles = choice
        own = rotation.rotated_call(call) if call.is_int4 else call
        shared = _attend_to_shared_pages(own, tiles) if tiles else None
        if isinstance(config, select.Triton):
            triton.launch(own, config, shared)
        elif isinstance(config, select.Sm90Mla):
            sm90_mla.launch(own, config)
        else:
            if config.decode:
                sm90_decode.launch(own, config.decode, config.longest_decode, shared=shared)
            if config.longest_decode < NO_WINDOW and call.is_int4:
                triton.launch(own, select.triton_prefill(call), shortest=config.longest_decode + 1)
            elif config.longest_decode < NO_WINDOW:
                sm90_prefill.launch(own, config.longest_decode + 1)
        if call.is_int4:
            rotation.rotate(own.out, call.out)

    if not call.out.numel():
        return
    sms = gpu(call.q.device).multiprocessors
    shares, may_share = select.select_cascade(call, sms, sm90), select.cascade_tiles(call, sms, sm90)
    has_triton = not sm90 or select.is_expanded(call) or call.is_int4 or may_share
    heads = has_triton and (call.q.shape[2], call.v.shape[2:], call.causal, call.is_latent)
    dtypes = dtypes_of(*call[:12], call.lse, call.prefixes)
    key = __name__, call.q.device, sm90, heads, traits_of(call), dtypes, bool(call.softcap), call.k.stride()[1:]
    others = itertools.product(select.variants(call, sm90), {None, may_share})
    run_config(launch, (select.select(call, sms, sm90, shares), shares), others, key)
    _mark_uncovered(call)


def _attend_to_shared_pages(call: Call, config: select.Cascade) -> Shared:
    plan = cascade_plan.make_plan(call, config)
    shared = allocate_shared(call, config, plan)
    (sm90_cascade if config.is_sm90 else cascade).launch(call, config, plan, shared)
    return shared


def _mark_uncovered(call: Call) -> None:
    """Gives NaN to each request that outgrows its block mask, where only the device knows lengths.

    A call cannot raise without waiting for the device, and any number would look like a result.
    """
    has_lengths = any(x is not None for x in (call.cu_seqlens_q, call.kv_lens))
    if call.block_mask is None or not has_lengths:
        return
    _, q_length, q_heads, value_dim = call.out.shape
    queries, keys = (min(blocks * MASK_BLOCK, 2**31 - 1) for blocks in call.block_mask.shape[2:])
    _fill_uncovered(
        (call.batch, q_heads), call.out,
        call.out.stride()[:3], call.lse, call.cu_seqlens_q, call.cu_seqlens_k, call.kv_lens, q_length, queries, keys,
        VALUE_DIM=value_dim, BLOCK_DV=next_power_of_2(value_dim), num_warps=1
    )


@gpu_kernel(
    "out", "strides", "lse", "cu_seqlens_q", "cu_seqlens_k", "kv_lens", "q_length", "covered_queries", "covered_keys"
)
def _fill_uncovered(
    out: tl.tensor, strides: tl.tuple, lse: tl.tensor | None, cu_seqlens_q: tl.tensor | None,
    cu_seqlens_k: tl.tensor | None, kv_lens: tl.tensor | None, q_length: tl.tensor, covered_queries: tl.tensor,
    covered_keys: tl.tensor, VALUE_DIM: tl.constexpr, BLOCK_DV: tl.constexpr
) -> None:
    request, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    pdl_sync(LAUNCH_EARLY=False)
    if cu_seqlens_q is None:
        batch, first, end = request, request * 0, q_length.to(tl.int64)
    else:
        batch, first = request * 0, tl.load(cu_seqlens_q + request).to(tl.int64)
        end = tl.load(cu_seqlens_q + request + 1).to(tl.int64)
    if kv_lens is None:
        keys = tl.load(cu_seqlens_k + request + 1) - tl.load(cu_seqlens_k + request)
    else:
        keys = tl.load(kv_lens + request)
    if (end - first > covered_queries) | (keys > covered_keys):
        feature = tl.arange(0, BLOCK_DV)
        nan = tl.full([BLOCK_DV], float("nan"), tl.float32).to(out.dtype.element_ty)
        for token in range(first, end):
            row = out + batch * strides[0] + token * strides[1] + head * strides[2]
            tl.store(row + feature, nan, feature < VALUE_DIM)
            if lse is not None:
                tl.store(lse + (batch * q_length + token) * tl.num_programs(1) + head, float("nan"))
