"""vLLM's experts on `fused_moe`. vLLM routes the tokens, rounds them to FP8, and adds the shared expert."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    QuantKey,
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
    kFp8StaticTensorSym,
)
from vllm.platforms import current_platform

from warploom.integrations.vllm.log import verdict
from warploom.integrations.vllm.option import VARIABLE
from warploom.ops.moe import fused_moe
from warploom.runtime.checks import HALVES
from warploom.runtime.errors import BackendError

_ACTIVATIONS = {MoEActivation.SILU: "silu", MoEActivation.GELU_TANH: "gelu_tanh"}
# Of the weights and the activations. Under any other, `fused_moe` would scale the activation unlike vLLM.
_SCHEMES = [(None, None), (kFp8Static128BlockSym, kFp8Dynamic128Sym), (kFp8StaticTensorSym, kFp8StaticTensorSym)]


def install() -> None:
    """vLLM asks the platform for FP8 experts, but not for unquantised ones."""
    others = current_platform.get_moe_backends()
    current_platform.get_moe_backends = lambda: {"warploom": WarploomExperts} | others
    CustomOp.register_oot(WarploomFusedMoEMethod, name=UnquantizedFusedMoEMethod.__name__)


class WarploomFusedMoEMethod(UnquantizedFusedMoEMethod):
    unquantized_backend: UnquantizedMoeBackend

    def __init__(self, moe: FusedMoEConfig) -> None:
        super().__init__(moe)
        if moe.moe_backend != "auto":
            verdict("unquantised experts", f"{moe.moe_backend} was selected")
        elif self.unquantized_backend != UnquantizedMoeBackend.NONE:  # That layer is only read, to be quantised.
            if WarploomExperts.is_supported_config(WarploomExperts, moe, None, None, moe.activation_format)[0]:
                # Triton's layout is the checkpoint's: gate rows first, and no padding.
                self.unquantized_backend, self.experts_cls = UnquantizedMoeBackend.TRITON, WarploomExperts


class WarploomExperts(FusedMoEExpertsModular):
    @staticmethod
    def is_supported_config(
        cls: type, moe_config: FusedMoEConfig, weight_key: QuantKey | None, activation_key: QuantKey | None,
        activation_format: FusedMoEActivationFormat
    ) -> tuple[bool, str | None]:
        c = moe_config
        _, reason = FusedMoEExpertsModular.is_supported_config(cls, c, weight_key, activation_key, activation_format)
        if any(value is not None for value in (c.swiglu_limit, c.swiglu_alpha, c.swiglu_beta)):
            reason = "it has no clamped or shifted SwiGLU"
        elif c.in_dtype not in HALVES:
            reason = f"it needs 16-bit activations, not {c.in_dtype}"
        elif c.hidden_dim % 16 or c.intermediate_size_per_partition % 16:
            reason = f"it needs widths of multiples of 16, not {c.hidden_dim} and {c.intermediate_size_per_partition}"
        return verdict("unquantised experts" if weight_key is None else "FP8 experts", reason)

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        return True  # `register` has checked it.

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def _supports_expert_bias() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(weight_key: QuantKey | None, activation_key: QuantKey | None) -> bool:
        return (weight_key, activation_key) in _SCHEMES

    @staticmethod
    def _supports_activation(activation: MoEActivation) -> bool:
        return activation in _ACTIVATIONS

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: FusedMoEParallelConfig) -> bool:
        return not moe_parallel_config.use_all2all_kernels

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceNoOP:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def apply(
        self, output: Tensor, hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor,
        activation: MoEActivation, global_num_experts: int, expert_map: Tensor | None, a1q_scale: Tensor | None,
        a2_scale: Tensor | None, apply_router_weight_on_input: bool, **_workspaces: Any
    ) -> None:
        if self.post_gemm2_hook is not None or self.activation_config.clamp_limit is not None:
            raise BackendError(
                "Warploom's experts support neither a hook after the second GEMM nor a clamped SwiGLU: "
                f"set {VARIABLE}=attention,linear to use vLLM's"
            )
        if expert_map is not None:
            topk_ids = expert_map[topk_ids].where(topk_ids >= 0, -1)
        if apply_router_weight_on_input:  # vLLM has done so.
            topk_weights = torch.ones_like(topk_weights)
        scales = a1q_scale, self.w1_scale, self.w2_scale, a2_scale
        x_scale, gate_up_scale, down_scale, act_scale = (
            each if each is None or self.block_shape else each.view(-1) for each in scales
        )
        fused_moe(
            hidden_states, w1, w2, topk_ids, topk_weights, x_scale=x_scale, gate_up_scale=gate_up_scale,
            down_scale=down_scale, act_scale=act_scale, activation=_ACTIVATIONS[activation], gate_up_bias=self.w1_bias,
            down_bias=self.w2_bias, num_experts=max(global_num_experts, len(w1)), out=output
        )
