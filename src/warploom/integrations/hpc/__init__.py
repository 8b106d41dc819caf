"""The calls of Tencent's HPC-Ops, on Warploom's operators: `from warploom.integrations import hpc`.

Names, argument order and layouts are theirs. Arguments that only steer their kernels are accepted and ignored. Only the
Stem calls wait for the device.
"""
# ruff: noqa: F401

from typing import NoReturn

from warploom.integrations.hpc.attention import (
    QuantType,
    assign_attention_decode_task,
    attention_decode_bf16,
    attention_decode_fp8,
    attention_prefill_bf16,
    attention_with_kvcache_blocksparse_prefill_fp8,
    attention_with_kvcache_prefill_bf16,
    attention_with_kvcache_prefill_fp8,
    get_attention_decode_task_workspace,
)
from warploom.integrations.hpc.gemm import (
    gemm_bf16xfp32,
    get_gemm_bf16xfp32_workspace,
    group_gemm_blockwise_fp8,
    group_gemm_fp8,
    group_gemm_pertensor_fp8,
    reformat_x_scale,
)
from warploom.integrations.hpc.moe import (
    count_and_gather,
    fuse_moe,
    fuse_moe_blockwise,
    fuse_moe_blockwise_fp8,
    fuse_moe_pertensor_fp8,
    reduce,
)
from warploom.integrations.hpc.rope import rope_norm_store_kv, rope_norm_store_kv_fp8
from warploom.integrations.hpc.rowwise import (
    act_mul_and_quant,
    fused_rmsnorm_with_scale,
    masked_act_mul_and_blockwise_quant,
    masked_act_mul_and_quant,
    scaled_fp8_quant,
)
from warploom.integrations.hpc.sampler import SoftmaxPolicy, fused_sampler
from warploom.integrations.hpc.stem import (
    stem_oam_gemm,
    stem_oam_prep_paged_kv,
    stem_oam_prep_varlen_q,
    stem_paged_kv,
    stem_tpd,
)

__all__ = [name for name, value in [*globals().items()] if getattr(value, "__module__", "").startswith(__name__)]


def __getattr__(name: str) -> NoReturn:
    # An AttributeError, since callers probe for newer calls with `hasattr`.
    raise AttributeError(f"hpc.{name} is not offered by Warploom's adapter for HPC-Ops")
