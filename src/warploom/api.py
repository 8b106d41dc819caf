"""The public names. `warploom` itself exports them."""

from warploom.engine.inference_engine import InferenceEngine
from warploom.engine.llm import LLM
from warploom.engine.outputs import Completion
from warploom.engine.params import SamplingParams
from warploom.engine.parsing.tools import ToolCall
from warploom.ops.all_reduce_rms_norm import all_reduce_rms_norm
from warploom.ops.all_reduce_rms_norm.peers import PeerBuffers
from warploom.ops.attention import attention, paged_attention
from warploom.ops.attention.pick_blocks import pick_blocks
from warploom.ops.delta_rule import gated_delta_rule
from warploom.ops.gemm import grouped_gemm, linear
from warploom.ops.moe import fused_moe
from warploom.ops.moe.route import route
from warploom.ops.rope_store_kv import rope_store_kv
from warploom.ops.rowwise import embed, merge_attention, quantize_fp8, rms_norm, silu_mul
from warploom.ops.sample import sample
from warploom.ops.sparse_attention import SparseMask, sparse_attention
from warploom.quant import QuantizedWeight, quantize_weight
from warploom.runtime.backends import backend
from warploom.runtime.errors import BackendError, CheckpointError, DeviceError, InputError, RankError, WarploomError

__all__ = [
    "LLM",
    "BackendError",
    "CheckpointError",
    "Completion",
    "DeviceError",
    "InferenceEngine",
    "InputError",
    "PeerBuffers",
    "QuantizedWeight",
    "RankError",
    "SamplingParams",
    "SparseMask",
    "ToolCall",
    "WarploomError",
    "all_reduce_rms_norm",
    "attention",
    "backend",
    "embed",
    "fused_moe",
    "gated_delta_rule",
    "grouped_gemm",
    "linear",
    "merge_attention",
    "paged_attention",
    "pick_blocks",
    "quantize_fp8",
    "quantize_weight",
    "rms_norm",
    "rope_store_kv",
    "route",
    "sample",
    "silu_mul",
    "sparse_attention",
]
