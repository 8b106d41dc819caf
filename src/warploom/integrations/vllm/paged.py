"""The attention backend for ordinary heads: one `paged_attention` for a whole step. vLLM's kernel writes the cache."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheSpec

from warploom.integrations.vllm.option import VARIABLE, selected_parts
from warploom.ops.attention import SharedPrefixes, paged_attention
from warploom.ops.attention.select import HEAD_DIMS
from warploom.runtime.checks import FP8
from warploom.runtime.errors import BackendError

CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
PAGE_SIZES = [MultipleOf(16)]


def refusal(feature: str) -> BackendError:
    """For what vLLM shows a backend only after it has chosen one."""
    return BackendError(f"Warploom's attention does not support {feature}: set {VARIABLE}=linear,moe to use vLLM's")


@dataclass
class WarploomMetadata:
    """Its tensors are vLLM's own input buffers, so a CUDA graph follows them."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    cascades: bool
    _prefixes: SharedPrefixes = field(default_factory=SharedPrefixes)
    _layers: set[AttentionImpl] = field(default_factory=set)

    def prefixes_for(self, layer: AttentionImpl) -> SharedPrefixes:
        """A pass finds them once. A layer that comes again starts a new one: a capture, or a draft's next token."""
        if layer in self._layers:
            self._prefixes, self._layers = SharedPrefixes(), set()
        self._layers.add(layer)
        return self._prefixes


class WarploomMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: KVCacheSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._cascades = "cascade" in selected_parts()

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> WarploomMetadata:
        step = common_attn_metadata
        if step.causal is not True:
            raise refusal("steps that are not causal")
        requests = step.num_reqs
        return WarploomMetadata(
            step.num_actual_tokens, step.max_query_len, step.query_start_loc[:requests + 1], step.seq_lens[:requests],
            step.block_table_tensor[:requests], self._cascades and requests > 1
        )

    def update_draft_decode_metadata(self, metadata: WarploomMetadata) -> None:
        """Nothing is derived from the lengths."""


class WarploomImpl(AttentionImpl):
    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None, kv_cache_dtype: str = "auto", logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER, kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None, **others: Any
    ) -> None:
        if alibi_slopes is not None:
            raise refusal("ALiBi")
        if attn_type != AttentionType.DECODER:
            raise refusal(f"{attn_type} attention")
        if unknown := [name for name, value in others.items() if value is not None]:
            raise refusal(", ".join(unknown))
        self.num_heads, self.head_size, self.num_kv_heads, self.scale = num_heads, head_size, num_kv_heads, float(scale)
        self.kv_cache_dtype, self.kv_sharing_target_layer_name = kv_cache_dtype, kv_sharing_target_layer_name
        self.window, self.logits_soft_cap, self.sinks = sliding_window, logits_soft_cap or None, sinks

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        _custom_ops.reshape_and_cache_flash(
            key, value, *self._split(kv_cache), slot_mapping, self.kv_cache_dtype, layer._k_scale, layer._v_scale
        )

    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor,
        attn_metadata: WarploomMetadata | None, output: Tensor, output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise refusal("a quantised output")
        if (step := attn_metadata) is None:  # vLLM is measuring its memory.
            return output.fill_(0)
        is_fp8, tokens = self.kv_cache_dtype.startswith("fp8"), step.num_actual_tokens
        paged_attention(
            query[:tokens], *self._split(kv_cache.view(FP8) if is_fp8 else kv_cache), step.block_table, step.seq_lens,
            cu_seqlens_q=step.query_start_loc, max_seqlen_q=step.max_query_len, scale=self.scale, window=self.window,
            softcap=self.logits_soft_cap, sinks=self.sinks, q_scale=layer._q_scale if query.dtype == FP8 else None,
            k_scale=layer._k_scale if is_fp8 else None, v_scale=layer._v_scale if is_fp8 else None,
            share_prefixes=step.cascades and self.window is None and step.prefixes_for(self), out=output[:tokens]
        )
        return output

    def _split(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """`[pages, kv_heads, page_size, 2 * head_size]` as Warploom's two caches."""
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, -1)
        return keys, values


class WarploomBackend(AttentionBackend):
    """It takes what the Hopper kernels take."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = CACHE_DTYPES
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "WARPLOOM"

    @staticmethod
    def get_impl_cls() -> type[WarploomImpl]:
        return WarploomImpl

    @staticmethod
    def get_builder_cls() -> type[WarploomMetadataBuilder]:
        return WarploomMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: KVCacheSpec | None = None) -> list[MultipleOf]:
        return [*PAGE_SIZES]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [*HEAD_DIMS]

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
