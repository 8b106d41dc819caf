"""The plugin inside vLLM's own layers, against float64 formulas: on Hopper if there is one, and else on the CPU."""

import importlib.util
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM", allow_module_level=True)
if not torch.cuda.is_available():
    from tests.integrations.vllm import cpu  # noqa: F401

from vllm import envs
from vllm.config import CacheConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory, init_distributed_environment, initialize_model_parallel
from vllm.model_executor.kernels.linear import init_fp8_linear_kernel
from vllm.model_executor.kernels.linear.mixed_precision import MPLinearLayerConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    RoutingMethodType,
    biased_moe_quant_config,
    fp8_w8a8_moe_quant_config,
)
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.oracle.fp8 import select_fp8_moe_backend
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.worker.workspace import init_workspace_manager

from tests.integrations.products import by_block
from tests.models.tiny_quantized import CT, Scheme, config_of, draw, tensors_of
from tests.ops.fp8_cases import to_fp8
from tests.ops.harness import assert_close
from warploom import BackendError
from warploom.integrations.vllm import install
from warploom.integrations.vllm.linear import WarploomFp8BlockLinearKernel, WarploomLinearKernel
from warploom.integrations.vllm.mla import WarploomMLAImpl
from warploom.integrations.vllm.moe import WarploomExperts
from warploom.integrations.vllm.paged import WarploomImpl, WarploomMetadata
from warploom.runtime.checks import FP8

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.hopper] if DEVICE == "cuda" else []
PAGE = 16


@pytest.fixture(scope="module", autouse=True)
def _one_rank(tmp_path_factory):
    install(["attention", "linear", "moe"])
    with set_current_vllm_config(VllmConfig()), pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('rank') / 'store'}", 0, "gloo")
        initialize_model_parallel()
    init_workspace_manager(torch.device(DEVICE))
    yield
    cleanup_dist_env_and_memory()


@pytest.fixture(autouse=True)
def _config():
    with set_current_vllm_config(VllmConfig()), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        yield


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def attend(q, k, v, scale, window=None, cap=None, sinks=None):
    """One request, whose last query is its last key."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    scores = cap * (scores / cap).tanh() if cap else scores
    behind = torch.arange(len(k) - len(q), len(k), device=DEVICE)[:, None] - torch.arange(len(k), device=DEVICE)
    weights = scores.masked_fill((behind < 0) | (behind >= (window or len(k))), -torch.inf).exp()
    total = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, v)


def test_the_compile_cache_tells_the_plugin_from_stock():
    assert envs.compile_factors()["WARPLOOM_VLLM"] == "attention,linear,moe"


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("has_options", [False, True], ids=["cascade", "window_cap_sinks"])
def test_a_padded_step_of_decodes_and_a_chunk(monkeypatch, cache_dtype, has_options):
    monkeypatch.setenv("WARPLOOM_VLLM", "attention,cascade")
    window, cap, sinks = (40, 1.5, randn(8)) if has_options else (None, None, None)
    with torch.device(DEVICE):
        layer = Attention(
            8, 64, 0.2, 2, cache_config=CacheConfig(cache_dtype=cache_dtype), logits_soft_cap=cap,
            per_layer_sliding_window=window, prefix="layers.0", sinks=sinks
        )
    assert type(layer.impl) is WarploomImpl
    cache = torch.full((40, PAGE, 2, 128), torch.nan, device=DEVICE).transpose(1, 2)
    k, v = randn(2, 40 * PAGE, 2, 64)
    if cache_dtype == "fp8":  # Values that FP8 holds exactly.
        cache, k, v = cache.to(FP8).view(torch.uint8), k.to(FP8).bfloat16() / 2, v.to(FP8).bfloat16() * 4
        layer._k_scale.fill_(0.5), layer._v_scale.fill_(4)
    table = ints([[*range(1, 18), 30], [*range(1, 18), 21], [35, 25, 27] + [0] * 15, [0] * 18])
    lengths, offsets = [275, 288, 45, 0], [0, 1, 2, 22, 22]
    slots = [
        (row[:, None] * PAGE + ints([*range(PAGE)])).flatten()[:n].long()
        for row, n in zip(table, lengths, strict=True)
    ]
    used = torch.cat(slots).unique()
    layer.impl.do_kv_cache_update(layer, k[used], v[used], cache, used)

    common = CommonAttentionMetadata(
        ints(offsets), torch.tensor(offsets), ints(lengths), num_reqs=4, num_actual_tokens=24, max_query_len=20,
        max_seq_len=288, block_table_tensor=table, slot_mapping=used
    )
    builder = layer.attn_backend.get_builder_cls()(None, ["layers.0"], VllmConfig(), torch.device(DEVICE))
    q, out = randn(32, 8, 64), randn(32, 8, 64)
    layer.impl.forward(layer, q, None, None, cache, builder.build(0, common), out)
    expected = [
        attend(q[offsets[at]:offsets[at + 1]], k[slots[at]], v[slots[at]], 0.2, window, cap, sinks) for at in range(3)
    ]
    assert_close(out[:22], torch.cat(expected))
    with pytest.raises(BackendError, match="steps that are not causal"):
        builder.build(0, common.replace(causal=False))


def test_each_pass_over_one_metadata_finds_its_own_prefixes():
    step = WarploomMetadata(2, 1, None, None, None, cascades=True)
    first, second, again, after = map(step.prefixes_for, ["a", "b", "a", "b"])
    assert first is second
    assert again is after
    assert again is not first


def test_draft_tokens_over_fp8_latents():
    sizes = {
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "qk_head_dim": 192, "v_head_dim": 128
    }
    unused = [
        "alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name", "q_lora_rank", "kv_b_proj"
    ]
    impl = WarploomMLAImpl(
        num_heads=16, head_size=576, scale=0.05, num_kv_heads=1, kv_cache_dtype="fp8", attn_type="decoder", **sizes,
        **dict.fromkeys(unused)
    )
    cache, q, table, lengths = randn(4, PAGE, 576).to(FP8), randn(6, 16, 576), [[3, 1], [2, 0], [0, 0]], [20, 9, 0]
    step = SimpleNamespace(decode=SimpleNamespace(block_table=ints(table), seq_lens=ints(lengths)))
    layer = SimpleNamespace(_k_scale=ints(0.5, torch.float32))
    out, _ = impl.forward_mqa(q.split([512, 64], 2), cache, step, layer)
    for at in range(2):
        keys = 0.5 * cache.double()[table[at]].flatten(0, 1)[:lengths[at], None]
        assert_close(out[2 * at:2 * at + 2], attend(q[2 * at:2 * at + 2], keys, keys[..., :512], 0.05))


@pytest.mark.parametrize(
    ("selected", "changes"), [
        (None, {"head_size": 96}), (None, {"attn_type": "encoder_only"}), (None, {"use_non_causal": True}),
        (AttentionBackendEnum.TRITON_ATTN, {})
    ], ids=str
)
def test_other_attention_stays_vllm_s(selected, changes):
    config = AttentionSelectorConfig(128, torch.bfloat16, "auto", None)
    assert current_platform.get_attn_backend_cls(None, attn_selector_config=config).startswith("warploom.")
    chosen = current_platform.get_attn_backend_cls(selected, attn_selector_config=config._replace(**changes))
    assert chosen.startswith("vllm.")


@pytest.mark.parametrize(("option", "name"), [({"alibi_slopes": [0.5] * 8}, "ALiBi"), ({"other": 1}, "other")])
def test_what_the_selector_cannot_see_is_refused_by_name(option, name):
    with pytest.raises(BackendError, match=f"does not support {name}: set WARPLOOM_VLLM=linear,moe"):
        Attention(8, 64, 0.2, prefix="layers.0", **option)


SCHEMES = [
    Scheme("gptq"),
    Scheme("gptq", group="channel"),
    Scheme("gptq", "int8", 128),
    Scheme("awq", group=128, symmetric=False),
    Scheme(CT, group=64),
    Scheme(CT, group=256, symmetric=False),
    Scheme(CT, "int8", "channel")
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_integer_weights_keep_their_values(scheme, dtype):
    settings = config_of(scheme)
    config = get_quantization_config(settings["quant_method"]).from_config(settings)
    config.modules_in_block_to_quantize = ["proj"]
    with torch.device(DEVICE):
        layer = MergedColumnParallelLinear(512, [128, 64], params_dtype=dtype, quant_config=config, prefix="proj")
    assert type(getattr(layer, "scheme", layer.quant_method).kernel) is WarploomLinearKernel
    scheme = scheme._replace(scale_dtype=dtype)  # vLLM casts them.
    matrices = [draw(scheme, (rows, 512), seed=rows) for rows in (128, 64)]
    for shard, matrix in enumerate(matrices):
        for name, tensor in tensors_of(scheme, matrix).items():
            if (parameter := getattr(layer, name, None)) is not None:
                parameter.weight_loader(parameter, tensor, shard)
    layer.quant_method.process_weights_after_loading(layer)
    x, bias = randn(2, 5, 512).to(dtype), layer.bias.copy_(randn(192))
    real = torch.cat([matrix.real for matrix in matrices]).to(DEVICE)
    assert_close(layer(x)[0], functional.linear(x.double(), real.double(), bias.double()))


@pytest.mark.parametrize(
    ("changes", "reason"), [
        ({"weight_type": scalar_types.uint8, "zero_points": True}, "int8 with no zero points"),
        ({"weight_type": scalar_types.uint8b128}, "multiple of 128, not 32"),
        ({"partition_weight_shape": (528, 64)}, "multiples of 16 and 32, not 64 and 528"),
        ({"act_type": FP8}, "16-bit activations"),
    ]
)
def test_other_integer_layers_are_declined(changes, reason):
    usual = {
        "full_weight_shape": (1056, 64), "partition_weight_shape": (1056, 64), "weight_type": scalar_types.uint4b8,
        "act_type": torch.bfloat16, "group_size": 32, "zero_points": False
    }
    assert WarploomLinearKernel.can_implement(MPLinearLayerConfig(**usual)) == (True, None)
    accepts, why = WarploomLinearKernel.can_implement(MPLinearLayerConfig(**usual | changes))
    assert not accepts
    assert reason in why


def in_blocks(*shape):
    """FP8 whole numbers, scales for their blocks that are powers of two, and the real values."""
    stored = randn(*shape).round().to(FP8)
    scale = 2.0**-torch.randint(2, 6, (*shape[:-2], shape[-2] // 128, shape[-1] // 128), device=DEVICE).float()
    return stored, scale, by_block(stored, scale).to(DEVICE)


def exact_in_fp8(rows, width):
    """Each 128 columns get a power of two as their scale, and stay as they are."""
    x = randn(rows, width // 128, 128).round()
    x[..., 0] = 7
    return (x * 2.0**-torch.randint(0, 3, (rows, width // 128, 1), device=DEVICE)).flatten(1)


def test_blockwise_fp8_linear():
    keys = quant_utils.kFp8Dynamic128Sym, quant_utils.kFp8Static128BlockSym
    kernel = init_fp8_linear_kernel(*keys, torch.bfloat16, torch.bfloat16, (256, 384))
    assert type(kernel) is WarploomFp8BlockLinearKernel
    layer, (stored, scale, real), x = torch.nn.Module(), in_blocks(256, 384), exact_in_fp8(5, 384)
    layer.weight, layer.weight_scale_inv = stored, torch.nn.Parameter(scale.to(torch.float8_e8m0fnu), False)
    kernel.process_weights_after_loading(layer)
    assert_close(kernel.apply_weights(layer, x), x.double() @ real.T)


def moe_config(activation=MoEActivation.SILU, width=128, **changes):
    return FusedMoEConfig(
        num_experts=6, experts_per_token=2, hidden_dim=width, intermediate_size=128, num_local_experts=3,
        num_logical_experts=6, activation=activation, device=DEVICE, routing_method=RoutingMethodType.Renormalize,
        moe_parallel_config=FusedMoEParallelConfig.make_no_parallel(), in_dtype=torch.bfloat16, **changes
    )


def mixture(x, ids, weights, expert):
    """This rank has the odd experts of six."""
    total = torch.zeros_like(x, dtype=torch.float64)
    for token, slot in ((ids > 0) & (ids % 2 == 1)).nonzero().tolist():
        total[token] += weights[token, slot] * expert(x[token].double(), int(ids[token, slot]) // 2)
    return total


def run_experts(config, quantization, x, w1, w2, ids, weights, on_input=False):
    return make_moe_kernel(quantization, config, WarploomExperts).apply(
        hidden_states=x, w1=w1, w2=w2, topk_weights=weights, topk_ids=ids, activation=config.activation,
        global_num_experts=6, expert_map=ints([-1, 0, -1, 1, -1, 2]), apply_router_weight_on_input=on_input
    )


@pytest.mark.parametrize("on_input", [False, True], ids=["weighted_after", "weighted_before"])
def test_a_shard_of_experts_with_biases(on_input):
    config = moe_config(MoEActivation.GELU_TANH, has_bias=True)
    assert UnquantizedFusedMoEMethod(config).experts_cls is WarploomExperts
    x, w1, w2, b1, b2 = randn(4, 128), randn(3, 256, 128) / 8, randn(3, 128, 128) / 8, randn(3, 256), randn(3, 128)
    ids = ints([[1, 5], [3, -1], [-1, 2], [5, 3]])[:, :2 - on_input]
    weights = ints([[0.5, 0.25]] * 4, torch.float32)[:, :2 - on_input]

    def expert(row, at):
        gate, up = (w1[at].double() @ row + b1[at]).chunk(2)
        return w2[at].double() @ (functional.gelu(gate, approximate="tanh") * up).bfloat16().double() + b2[at]

    expected = mixture(x / 2, ids, 2 * weights, expert) if on_input else mixture(x, ids, weights, expert)
    assert_close(run_experts(config, biased_moe_quant_config(b1, b2), x, w1, w2, ids, weights, on_input), expected)


def test_blockwise_fp8_experts():
    x, (w1, s1, real1), (w2, s2, real2) = exact_in_fp8(3, 256), in_blocks(3, 256, 256), in_blocks(3, 256, 128)
    ids, weights = ints([[1, 5], [3, 0], [5, 3]]), ints([[0.6, 0.4]] * 3, torch.float32)

    def expert(row, at):
        gate, up = (real1[at] @ row).chunk(2)
        activation = functional.silu(gate) * up
        scale = activation.abs().max() / 448
        return real2[at] @ to_fp8(activation / scale).double() * scale

    quantization = fp8_w8a8_moe_quant_config(w1_scale=s1, w2_scale=s2, block_shape=[128, 128])
    actual = run_experts(moe_config(width=256), quantization, x, w1, w2, ids, weights)
    assert_close(actual, mixture(x, ids, weights, expert))


def test_fp8_experts_with_static_scales():
    static = quant_utils.kFp8StaticTensorSym
    assert select_fp8_moe_backend(moe_config(), static, static)[1] is WarploomExperts
    x, w1, w2 = randn(3, 128).round(), randn(3, 256, 128).round().to(FP8), randn(3, 128, 128).to(FP8)
    s1, s2, a1, a2 = (ints(each, torch.float32) for each in ([0.125, 0.0625, 0.25], [0.3, 0.2, 0.1], 0.5, 0.03))
    ids, weights = ints([[1, 5], [3, 0], [5, 3]]), ints([[0.6, 0.4]] * 3, torch.float32)

    def expert(row, at):
        gate, up = (w1[at].double() @ row * s1[at]).chunk(2)
        return w2[at].double() @ to_fp8(functional.silu(gate) * up / a2).double() * a2 * s2[at]

    quantization = fp8_w8a8_moe_quant_config(w1_scale=s1, w2_scale=s2, a1_scale=a1, a2_scale=a2)
    assert_close(run_experts(moe_config(), quantization, x, w1, w2, ids, weights), mixture(x, ids, weights, expert))


@pytest.mark.parametrize(
    ("changes", "keys", "reason"), [
        ({"swiglu_limit": 7.0}, (None, None), "clamped"),
        ({"activation": MoEActivation.SWIGLUOAI}, (None, None), "SWIGLUOAI activation"),
        ({"is_lora_enabled": True}, (None, None), "LoRA"),
        ({}, (quant_utils.kFp8StaticChannelSym, quant_utils.kFp8DynamicTokenSym), "quantization scheme"),
    ]
)
def test_other_experts_are_declined(changes, keys, reason):
    config = moe_config(**changes)
    accepts, why = WarploomExperts.is_supported_config(WarploomExperts, config, *keys, config.activation_format)
    assert not accepts
    assert reason in why
