"""Kernels for vLLM's quantised linear layers. vLLM reads and shards the checkpoint, and rounds FP8 activations."""

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearKernel, Fp8LinearLayerConfig
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.kernels.linear.mixed_precision import MPLinearKernel, MPLinearLayerConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    GroupShape,
    QuantKey,
    kFp8DynamicTokenSym,
    kFp8StaticTensorSym,
)
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types
from vllm.utils.torch_utils import direct_register_custom_op

from warploom.integrations.vllm.log import verdict
from warploom.layers.encoding import Encoding
from warploom.models.checkpoints.quantized import unpacking
from warploom.models.repacking import repacked
from warploom.ops.gemm import linear
from warploom.quant.formats import BLOCK, CHUNK
from warploom.runtime.checks import HALVES

# By type and whether it has zero points: what a group's size must be a multiple of.
_GROUP_UNITS = {
    (scalar_types.uint4b8, False): CHUNK, (scalar_types.uint4, True): CHUNK, (scalar_types.uint8b128, False): BLOCK
}
_WHOLE_ROWS = GroupShape.PER_TENSOR, GroupShape.PER_CHANNEL, GroupShape.PER_TOKEN  # Both of the last mean a row.


def install() -> None:
    """vLLM takes the first kernel that accepts a layer, and its `register_linear_kernel` only appends."""
    direct_register_custom_op("warploom_linear", _linear, fake_impl=_linear_fake)
    for candidates, kernel in (
        (kernels._POSSIBLE_KERNELS, WarploomLinearKernel),
        (kernels._POSSIBLE_FP8_KERNELS, WarploomFp8LinearKernel),
        (kernels._POSSIBLE_FP8_BLOCK_KERNELS, WarploomFp8BlockLinearKernel),
    ):
        candidates[current_platform._enum].insert(0, kernel)


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, x_scale: Tensor | None, w_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    """vLLM traces once and drops the guards, so all that depends on the count of tokens stays inside this operator."""
    out = _linear_fake(x, weight, bias, x_scale, w_scale, dtype)
    # `.data` sheds vLLM's parameter classes, whose calls are never planned. Its CUTLASS kernel has fast_accum too.
    return linear(x, weight.data, bias, x_scale=x_scale, w_scale=w_scale.data, fast_accum=True, out=out)


def _linear_fake(
    x: Tensor, weight: Tensor, bias: Tensor | None, x_scale: Tensor | None, w_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


def _declines(dtype: torch.dtype, rows: int, size_k: int, k_unit: int) -> str | None:
    """What the Hopper kernels need of every layer."""
    if dtype not in HALVES:
        return f"it needs 16-bit activations, not {dtype}"
    if rows % 16 or size_k % k_unit:
        return f"it needs N and K to be multiples of 16 and {k_unit}, not {rows} and {size_k}"
    return None


class WarploomLinearKernel(MPLinearKernel):
    """int4 and int8 weights of GPTQ, AWQ and compressed-tensors. vLLM hands all of them over packed along K."""
    @classmethod
    def get_min_capability(cls) -> int:
        return 90

    @classmethod
    def can_implement(cls, c: MPLinearLayerConfig) -> tuple[bool, str | None]:
        (size_k, rows), unit = c.partition_weight_shape, _GROUP_UNITS.get((c.weight_type, c.zero_points))
        if unit is None:
            reason: str | None = "it needs int4, or int8 with no zero points"
        elif c.group_size != -1 and c.group_size % unit:
            reason = f"it needs groups of a multiple of {unit}, not {c.group_size}"
        elif c.out_type not in (None, c.act_type):
            reason = f"it needs a result in {c.act_type}, not {c.out_type}"
        else:
            reason = _declines(c.act_type, rows, size_k, max(c.group_size, CHUNK))
        return verdict(f"{c.weight_type} linear layers", reason)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        c, (words, scales, zeros) = self.config, self._get_weight_params(layer)
        bits, (size_k, rows) = c.weight_type.size_bits, c.partition_weight_shape
        encoding = Encoding(
            f"int{bits}", unpacking.nibbles if bits == 4 else unpacking.biased_bytes, lambda: _by_row(scales),
            scales.dtype, None if c.group_size == -1 else c.group_size,
            (lambda: unpacking.split_rows(_by_row(zeros), bits)) if c.zero_points else None
        )
        stored, scale = repacked(_by_row(words), (rows, size_k), encoding)
        replace_parameter(layer, self.w_q_name, stored)
        replace_parameter(layer, self.w_s_name, scale)
        self._retire_unused_zp(layer)

    def apply_weights(self, layer: torch.nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        stored, scale, _ = self._get_weight_params(layer)
        return torch.ops.vllm.warploom_linear(x, stored, bias, None, scale, x.dtype)


def _by_row(parameter: Tensor) -> Tensor:
    """With the outputs along the first axis."""
    return parameter.data.T if parameter.output_dim else parameter.data  # type: ignore[attr-defined]


class WarploomFp8LinearKernel(Fp8LinearKernel):
    """FP8 on both sides, with one scale, or one for each token or output."""
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None  # `register` has checked the device.

    @classmethod
    def can_implement(cls, c: Fp8LinearLayerConfig) -> tuple[bool, str | None]:
        if c.weight_quant_key.scale.group_shape not in _WHOLE_ROWS:
            return verdict("FP8 linear layers", "it needs scales for the whole weight or for its rows")
        return verdict("FP8 linear layers", _declines(c.out_dtype, c.weight_shape[0], c.weight_shape[1], 16))

    def input_quant_key(self) -> QuantKey | None:
        """Lets the kernel ahead round x."""
        key = self.config.activation_quant_key
        return key if key in (kFp8StaticTensorSym, kFp8DynamicTokenSym) else None

    def apply_scaled_mm(
        self, *, A: Tensor, B: Tensor, out_dtype: torch.dtype, As: Tensor, Bs: Tensor, bias: Tensor | None,
        output_shape: list
    ) -> Tensor:
        by_token = self.config.activation_quant_key.scale.group_shape.is_per_token()
        x_scale, w_scale = As.view(-1, 1) if by_token else As.view(1), Bs.view(-1, 1) if Bs.numel() > 1 else Bs.view(1)
        return torch.ops.vllm.warploom_linear(A, B.T, bias, x_scale, w_scale, out_dtype).view(output_shape)


class WarploomFp8BlockLinearKernel(Fp8BlockLinearKernel):
    """FP8 on both sides, with a scale for each 128 columns of a token and each 128 x 128 block of the weight."""
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None  # `register` has checked the device.

    @classmethod
    def can_implement(cls, c: Fp8LinearLayerConfig) -> tuple[bool, str | None]:
        of_x, of_weight = c.activation_quant_key.scale, c.weight_quant_key.scale
        if of_x.static or (of_x.group_shape, of_weight.group_shape) != (GroupShape(1, BLOCK), GroupShape(BLOCK, BLOCK)):
            return verdict("blockwise FP8 linear layers", f"it needs blocks of {BLOCK}, and dynamic scales for x")
        return verdict(
            "blockwise FP8 linear layers", _declines(c.out_dtype, c.weight_shape[0], c.weight_shape[1], BLOCK)
        )

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        parameters = self._get_layer_params(layer)
        replace_parameter(layer, parameters.block_scale_attr, parameters.block_scale.data.float())  # Some are E8M0.

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return torch.ops.vllm.warploom_linear(A, B, None, As, Bs, self.config.out_dtype)
