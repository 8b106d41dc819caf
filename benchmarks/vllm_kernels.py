"""The kernels that vLLM 0.36 ships, as peers. Each imports vLLM when it is called, and so raises if that is missing.

A dense one takes weights, and gives `Contender.functions` and a function that makes one of `Contender.copies`.
Weights of 4 bits come as `codes [N, K]` from 0 to 15, and bfloat16 `scale [N, K / 128]`: `(code - 8) * scale`.
"""

import functools

import torch

NAMES = ("Marlin", "Machete", "Humming", "CUTLASS", "vLLM", "FLA", "FlashInfer", "FlashMLA", "FA3", "FA3 cascade")
PACKAGES = ("vllm", "humming-kernels", "flashinfer-python")
GROUP_SIZE = 128


def _words(codes):
    """int32 `[N, K / 8]`. The first weight has the lowest bits."""
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)


def _marlin_words(codes):
    """What `gptq_marlin_repack` gives. vLLM ships that kernel as PTX alone, which an older driver refuses.

    In a tile of 16 x 64, each thread has four words, one for each 16 columns, in the order of `mma`'s fragments.
    """
    columns, depth = codes.shape
    tiles = codes.view(columns // 64, 4, 2, 8, depth // 16, 2, 4, 2).permute(4, 0, 3, 6, 1, 7, 2, 5)
    return _words(tiles.reshape(depth // 16, -1))


def marlin(codes, scale):
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    (columns, depth), locks = codes.shape, torch.zeros(1024, dtype=torch.int32, device=codes.device)
    packed = _marlin_words(codes)
    # It reads the scales of each 64 columns as a transposed 8 x 8 matrix.
    scales = scale.T.reshape(-1, 8, 8).mT.reshape(-1, columns).contiguous()

    def call(x, packed, scales):
        return ops.marlin_gemm(
            x, None, packed, None, scales, None, None, locks, scalar_types.uint4b8, len(x), columns, depth,
            use_fp32_reduce=True
        )

    return [call], lambda: (packed.clone(), scales.clone())


def machete(codes, scale):
    """With the schedule that vLLM would choose, and with each one that it has."""
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    kind, words, scales = scalar_types.uint4b8, _words(codes), scale.T.contiguous()
    try:
        schedules = ops.machete_supported_schedules(scale.dtype, kind, scale.dtype)
    except Exception as error:
        print(f"Machete has only its default schedule: {error!r:.300}")
        schedules = []

    def call(x, packed, scales, schedule):
        return ops.machete_mm(x, packed, kind, b_group_scales=scales, b_group_size=GROUP_SIZE, schedule=schedule)

    calls = [functools.partial(call, schedule=schedule) for schedule in (None, *schedules)]
    return calls, lambda: (ops.machete_prepack_B(words.T, scale.dtype, kind, scale.dtype), scales.clone())


def humming(codes, scale):
    from humming.layer import HummingLayer

    (columns, depth), tensors = codes.shape, {"weight": _words(codes), "weight_scale": scale}

    def make():
        config = {"dtype": "int4", "group_size": GROUP_SIZE}
        layer = HummingLayer(shape_n=columns, shape_k=depth, weight_config=config, torch_dtype=scale.dtype)
        layer.to(codes.device).load_from_tensors(tensors)
        layer.transform()
        return (layer,)

    return [lambda x, layer: layer(x)], make


def cutlass(weight, scale):
    """FP8 `weight [N, K]` with `scale [N, 1]`, for an FP8 x with a scale for each row."""
    from vllm import _custom_ops as ops

    def call(x, x_scale, weight, scale):
        return ops.cutlass_scaled_mm(x, weight.T, x_scale, scale.T, torch.bfloat16)

    return [call], lambda: (weight.clone(), scale.clone())


def experts(gate_up, down, gate_up_scale=None, down_scale=None):
    """Its Triton kernel, as a function of x and the routing. Scales are those of FP8 blocks."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    config, quant_config = VllmConfig(), None
    if gate_up_scale is not None:
        quant_config = fp8_w8a8_moe_quant_config(gate_up_scale, down_scale, block_shape=[128, 128])

    def call(x, topk_ids, topk_weights):
        with set_current_vllm_config(config):
            return fused_experts(x, gate_up, down, topk_weights, topk_ids, quant_config=quant_config)

    return call


def flash_mla(q, table, lengths):
    """As a function of the cache. q is `[requests, queries, heads, 576]`. Its first call plans."""
    import vllm._flashmla_C  # noqa: F401
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_with_kvcache, get_mla_metadata

    plan = get_mla_metadata()[0]
    return lambda cache: flash_mla_with_kvcache(q, cache, table, lengths, 512, plan, causal=True)[0].flatten(0, 1)


def fa3_latents(q, table, lengths):
    """The same by FlashAttention-3, which takes the two parts of q and k apart."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    (batch, queries, heads, dim), q, longest = q.shape, q.flatten(0, 1), int(lengths.max())
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * queries
    plan = get_scheduler_metadata(
        batch, queries, longest, heads, 1, dim - 512, lengths, q.dtype, headdim_v=512, cu_seqlens_q=offsets,
        page_size=64, causal=True
    )
    return lambda cache: flash_attn_varlen_func(
        q[..., 512:], cache[..., 512:], cache[..., :512], queries, offsets, longest, seqused_k=lengths, q_v=q[
            ..., :512], softmax_scale=dim**-0.5, causal=True, block_table=table, scheduler_metadata=plan, fa_version=3
    )


def _fa3(q, queries, table, lengths, **options):
    """Attention of requests with so many queries each, over pages."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    offsets, longest = torch.arange(len(table) + 1, dtype=torch.int32, device=q.device) * queries, int(lengths.max())
    return lambda k, v: flash_attn_varlen_func(
        q, k, v, queries, offsets, longest, seqused_k=lengths, block_table=table, fa_version=3, **options
    )


def fa3_decode(q, table, lengths):
    return _fa3(q, 1, table, lengths, causal=True)


def fa3_cascade(common, page_size, q, table, lengths):
    """All requests' first `common` keys in one call, and their others in a second."""
    from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

    first, rest = (each.contiguous() for each in table.tensor_split([common // page_size], 1))
    prefix = _fa3(q, len(q), first[:1], lengths.new_full((1,), common), return_softmax_lse=True)
    suffix = _fa3(q, 1, rest, lengths - common, causal=True, return_softmax_lse=True)

    def attend(k, v):
        merge_attn_states(out := torch.empty_like(q), *prefix(k, v), *suffix(k, v))
        return out

    return attend
