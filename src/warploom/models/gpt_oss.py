"""gpt-oss: sinks, a window in every second layer, and experts with biases and a clamped SwiGLU."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from warploom.layers.attention import Attention
from warploom.layers.mlp import ExpertNames, MoE
from warploom.layers.parameter import Scope, StoredTensor
from warploom.models.config import Config
from warploom.models.mistral import Mistral
from warploom.primitives.activations import OAI_ALPHA, OAI_LIMIT
from warploom.runtime.errors import CheckpointError


class GptOss(Mistral, model_type="gpt_oss"):
    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        bias, window = config.hf.attention_bias, config.windows[layer]
        return Attention(at, config.width, config.heads, window=window, qkv_bias=bias, o_bias=bias, sinks=True)

    def mlp(self, at: Scope, config: Config, layer: int) -> MoE:
        config.expect("swiglu_alpha", OAI_ALPHA)
        config.expect("swiglu_limit", OAI_LIMIT)
        spellings = (ExpertNames.fused("mlp", "router"),)
        return MoE(
            at, config.width, config.mlp_width, **config.routing(), spellings=spellings, bias=True, act="swiglu_oai"
        )

    @classmethod
    def arrange(cls, tensors: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
        """Experts' gate and up rows are stored in turns. Unless they are MXFP4, their matrices are also transposed."""
        arranged = {}
        for name, tensor in tensors.items():
            if name.endswith(("experts.gate_up_proj", "experts.down_proj")) and len(tensor.shape) == 3:
                if tensor.encoding is None:
                    tensor = _transposed(tensor)
                elif tensor.encoding.name != "mxfp4":
                    raise CheckpointError(f"{name} is stored as {tensor.encoding.name}, not as floats or MXFP4")
            if name.endswith(("experts.gate_up_proj", "experts.gate_up_proj_bias")) and len(tensor.shape) > 1:
                tensor = _gate_rows_first(tensor)
            arranged[name] = tensor
        return arranged


def _transposed(tensor: StoredTensor) -> StoredTensor:
    experts, columns, rows = tensor.shape
    return StoredTensor((experts, rows, columns), tensor.dtype, lambda: tensor.read().mT)


def _gate_rows_first(tensor: StoredTensor) -> StoredTensor:
    """Of `[experts, rows, ...]`. Packed rows are picked only as they are unpacked."""
    order = (torch.arange(tensor.shape[1]) % 2).argsort(stable=True)
    if (stored := tensor.encoding) is None:
        return StoredTensor(tensor.shape, tensor.dtype, lambda: tensor.read()[:, order])

    def unpack(matrix: Tensor, rows: slice | Tensor, device: torch.device) -> Tensor:
        return stored.unpack(matrix, order[rows], device)

    return tensor._replace(encoding=dataclasses.replace(stored, unpack=unpack, scale=lambda: stored.scale()[:, order]))
