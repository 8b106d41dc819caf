"""The backend for latent attention. Decode runs on `paged_attention`; prefill, in the expanded form, stays vLLM's."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf
from vllm.v1.kv_cache_interface import KVCacheSpec

from warploom.integrations.vllm.paged import CACHE_DTYPES, PAGE_SIZES, refusal
from warploom.ops.attention import paged_attention
from warploom.ops.attention.select import LATENT_KEY_DIM
from warploom.runtime.checks import FP8


class WarploomMLAMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.UNIFORM


class WarploomMLAImpl(MLACommonImpl):
    supports_pcp = False

    def __init__(self, **settings: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if settings[name]:
                raise refusal(f"{name} over latents")
        super().__init__(**settings)
        self.supports_quant_query_input = False

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: MLACommonMetadata,
        layer: Any
    ) -> tuple[Tensor, None]:
        """Every request has equally many queries."""
        latents, step = kv_c_and_k_pe_cache[:, :, None], attn_metadata.decode
        cache_scale = layer._k_scale if latents.dtype == FP8 else None
        return paged_attention(
            q if isinstance(q, Tensor) else torch.cat(q, -1), latents, latents[..., :self.kv_lora_rank],
            step.block_table, step.seq_lens, scale=self.scale, k_scale=cache_scale, v_scale=cache_scale
        ), None


class WarploomMLABackend(MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = CACHE_DTYPES

    @staticmethod
    def get_name() -> str:
        return "WARPLOOM_MLA"

    @staticmethod
    def get_impl_cls() -> type[WarploomMLAImpl]:
        return WarploomMLAImpl

    @staticmethod
    def get_builder_cls() -> type[WarploomMLAMetadataBuilder]:
        return WarploomMLAMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: KVCacheSpec | None = None) -> list[MultipleOf]:
        return [*PAGE_SIZES]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [LATENT_KEY_DIM]
