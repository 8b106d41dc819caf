"""Models in GPTQ, AWQ, compressed-tensors and per-tensor FP8, against transformers on their real values."""

import copy

import pytest
import torch
from safetensors.torch import load_file

import warploom
from tests.models.harness import (
    ABSENT,
    IDS,
    assert_refused,
    assert_same_logits,
    edit_config,
    edit_tensors,
    logits_of,
    named_weights,
)
from tests.models.tiny_quantized import CT, Scheme, draw, save_quantized, tensors_of
from warploom.models.checkpoints import open_checkpoint
from warploom.models.loading import load_decoder, move_decoder
from warploom.quant.formats import E4M3, INT8, INT8_GROUPS, MXFP4, dequantize, format_named

CPU, BF16 = torch.device("cpu"), torch.bfloat16
ACT_ORDER = Scheme("gptq", group=64, symmetric=False, act_order=True)
AWQ = Scheme("awq", group=128, symmetric=False)
EVERY_MATRIX = {"kept": "nothing", "vocab_size": 304}
EXPERTS = {"num_local_experts": 8, "moe_intermediate_size": 128}
UP = "model.layers.1.mlp.up_proj"


def int4(group_size, zero_points=True):
    return format_named("format", "int4", group_size, zero_points)


def decoder_of(folder, quantize=None, device=CPU):
    return move_decoder(load_decoder(open_checkpoint(folder), torch.device(device), torch.float32, quantize), CPU)


def formats_of(block):
    return [each.weight.format for each in (block.attention.qkv, block.attention.o, block.mlp.gate_up, block.mlp.down)]


def decoded_logprobs(llm, prompts):
    """Each prompt with its answer, and the log-probabilities of that."""
    vocabulary = llm.core.runner.decoder.config.vocabulary
    params = warploom.SamplingParams(max_tokens=8, temperature=0, logprobs=vocabulary, repetition_penalty=1)
    for prompt, answer in zip(prompts, llm.generate(prompts, params), strict=True):
        rows = [[row[token] for token in range(vocabulary)] for row in answer.logprobs]
        yield prompt + answer.token_ids[:-1], torch.tensor(rows)


@pytest.mark.parametrize(
    ("scheme", "format"), [
        (Scheme("gptq", group=128), int4(128)),
        (Scheme("gptq_v2", group="channel", symmetric=False), int4(128)),
        (Scheme("gptq", "int8", "channel"), INT8),
        (Scheme("gptq", "int8", 128), INT8_GROUPS),
        (Scheme(CT, "int8", 128, scale_dtype=BF16), INT8_GROUPS),
        (ACT_ORDER, int4(64)),
        (AWQ, int4(128)),
        (Scheme(CT, scale_dtype=BF16, act_order=True), int4(32, zero_points=False)),
        (Scheme(CT, group=64, symmetric=False, scale_dtype=BF16), int4(64)),
        (Scheme(CT, "int8", "tensor", packed=False), INT8),
        (Scheme(CT, "fp8", "channel"), E4M3),
        (Scheme(CT, "fp8", "block"), E4M3),
        (Scheme(CT, "mxfp4"), MXFP4),
        (Scheme("fp8", "fp8", "tensor", scale_dtype=torch.float32), E4M3),
    ], ids=lambda value: str(value) if isinstance(value, Scheme) else ""
)
def test_a_dense_model_is_exact(scheme, format, device, tmp_path):
    assert_same_logits(tmp_path, save_quantized(tmp_path, scheme, **EVERY_MATRIX), device)
    decoder = decoder_of(tmp_path)
    assert {*formats_of(decoder.blocks[1]), decoder.head.weight.format} == {format}
    assert decoder.blocks[1].mlp.down.weight.orders is None
    assert (decoder.blocks[1].mlp.gate_up.weight.orders is not None) == scheme.act_order


@pytest.mark.parametrize(
    ("scheme", "family", "settings"), [
        (ACT_ORDER, "llama", {"mlp_bias": True}),
        (ACT_ORDER, "qwen3_moe", EXPERTS | EVERY_MATRIX),
        (Scheme(CT, act_order=True, scale_dtype=BF16), "granitemoeshared", {}),
        (AWQ, "mixtral", {}),
        (Scheme(CT, "int8", "channel"), "qwen3_moe", EXPERTS),
        (Scheme("gptq", "int8", 128, act_order=True), "qwen3_moe", EXPERTS | {"hidden_size": 256}),
        (Scheme(CT, "int8", 128, act_order=True), "llama", {"hidden_size": 256}),
    ], ids=lambda value: "" if isinstance(value, dict) else str(value)
)
def test_decoding_alone_and_in_a_batch(scheme, family, settings, device, tmp_path):
    model = save_quantized(tmp_path, scheme, family, **settings)
    llm = warploom.LLM(tmp_path, device, prefix_cache=False)
    for prompts in ([IDS[:20]], [IDS[:3], IDS[5:30], IDS[40:49]]):
        for ids, logprobs in decoded_logprobs(llm, prompts):
            torch.testing.assert_close(logprobs, logits_of(model, ids)[-8:].log_softmax(1), atol=5e-5, rtol=0)


@pytest.mark.parametrize(("scheme", "dtype"), [(ACT_ORDER, BF16), (AWQ, torch.float16)], ids=str)
def test_16_bits_lose_no_more_than_in_transformers(scheme, dtype, device, tmp_path):
    model = save_quantized(tmp_path, scheme, hidden_size=256, head_dim=64)
    floats = {
        name: t.to(dtype)
        for name, t in load_file(tmp_path / "model.safetensors").items() if t.dtype == torch.float32
    }
    edit_tensors(tmp_path, floats)
    model.load_state_dict(floats, strict=False)
    llm, narrow = warploom.LLM(tmp_path, device, prefix_cache=False), copy.deepcopy(model).to(dtype)
    assert llm.dtype == dtype
    for batch in (1, 3):
        *_, (ids, logprobs) = decoded_logprobs(llm, [IDS[:20]] * batch)
        exact, rounded = (logits_of(each, ids)[-8:] for each in (model, narrow))
        assert (logprobs - exact).std(1).mean() <= 1.5 * (rounded - exact).std(1).mean()


def test_the_gemv_of_one_token_takes_the_act_order(monkeypatch, tmp_path):
    """The GPU's path, with its fused norm, on the reference backend."""
    model = save_quantized(tmp_path, ACT_ORDER, **EVERY_MATRIX)
    llm = warploom.LLM(tmp_path, "cpu")
    monkeypatch.setattr("warploom.layers.activation.runs_as_gemv", lambda x: len(x) == 1)
    with warploom.backend("reference"):
        torch.testing.assert_close(llm.logits(IDS[:1]), logits_of(model, IDS[:1]), atol=5e-5, rtol=0)


@pytest.mark.parametrize("scheme", [Scheme(CT, "fp8", "channel"), Scheme("fp8", "fp8", "tensor")], ids=str)
def test_fp8_experts_keep_their_values(scheme, device, tmp_path):
    """Their products round x to FP8, so logits would say less."""
    save_quantized(tmp_path, scheme, "mixtral")
    kept, real = (decoder_of(folder, None, device).blocks[1].mlp for folder in (tmp_path, tmp_path / "real"))
    for ours, expected in ((kept.gate_up, real.gate_up), (kept.down, real.down)):
        assert ours.format is E4M3
        assert torch.equal(ours.value.float() * ours.scale, expected.value)


def test_experts_may_be_packed_as_one_tensor(device, tmp_path):
    scheme, stored, real = Scheme(CT, symmetric=False), {}, {}
    model = save_quantized(tmp_path, scheme, "granitemoe", num_hidden_layers=1)
    for name, shape in (("input_linear", (512, 128)), ("output_linear", (128, 256))):
        module, experts = f"model.layers.0.block_sparse_moe.{name}", [draw(scheme, shape, seed) for seed in range(6)]
        each = [tensors_of(scheme, expert) for expert in experts]
        stored |= {f"{module}.{end}": torch.stack([tensors[end] for tensors in each]) for end in each[0]}
        stored |= {f"{module}.weight_shape": torch.tensor([6, *shape]), f"{module}.weight": ABSENT}
        real[f"{module}.weight"] = torch.stack([expert.real for expert in experts])
    edit_tensors(tmp_path, stored)
    edit_tensors(tmp_path / "real", real)
    assert_same_logits(tmp_path, type(model).from_pretrained(tmp_path / "real"), device)
    assert decoder_of(tmp_path).blocks[0].mlp.down.format is int4(32)


@pytest.mark.parametrize(
    ("scheme", "options", "formats"), [
        (ACT_ORDER, {"kept": "lm_head|k_proj|gate_proj"}, [None, int4(64), None, int4(64)]),
        (ACT_ORDER, {"others": {"k_proj": ACT_ORDER._replace(group=32)}}, [None, *[int4(64)] * 3]),
        (
            Scheme("gptq", group=128), {
                "others": {"v_proj": Scheme("gptq", symmetric=False), "down_proj": Scheme("gptq", "int8", "channel")}
            }, [int4(32), int4(128), int4(128), INT8]
        ),
        (
            Scheme(CT, act_order=True), {
                "others": {"q_proj": Scheme(CT, "mxfp4"), "(gate|up)_proj": Scheme(CT, "fp8", "block")}
            }, [None, int4(32), E4M3, int4(32)]
        ),
        (Scheme(CT, group=96), {"intermediate_size": 200}, [int4(32)] * 4),
        (
            Scheme(CT, "int8", 256), {
                "hidden_size": 512, "intermediate_size": 300, "others": {"k_proj": Scheme(CT, "int8", "channel")}
            }, [INT8_GROUPS] * 4
        ),
    ], ids=["unquantised modules", "other orders", "dynamic", "config groups", "ragged groups", "int8"]
)
def test_modules_may_differ(scheme, options, formats, device, tmp_path):
    assert_same_logits(tmp_path, save_quantized(tmp_path, scheme, **options), device)
    assert formats_of(decoder_of(tmp_path).blocks[0]) == formats


@pytest.mark.parametrize("scheme", [ACT_ORDER, AWQ, Scheme(CT, "fp8", "block")], ids=str)
def test_pieces_do_not_show(scheme, device, monkeypatch, tmp_path):
    save_quantized(tmp_path, scheme, intermediate_size=384, **EVERY_MATRIX)
    whole = named_weights(decoder_of(tmp_path))
    for name in ("_CPU_PIECE", "_GPU_PIECE"):
        monkeypatch.setattr(f"warploom.models.repacking.{name}", 1)
    for name, tensor in named_weights(decoder_of(tmp_path, None, device)).items():
        assert torch.equal(tensor.view(torch.uint8), whole[name].view(torch.uint8)), name


def test_quantize_rounds_again_only_to_another_format(tmp_path):
    save_quantized(tmp_path, ACT_ORDER, "mixtral", **EVERY_MATRIX | {"kept": r"\.gate\."})
    for ours, expected in (
        (decoder_of(tmp_path, "int4"), decoder_of(tmp_path)),
        (decoder_of(tmp_path, "int8"), decoder_of(tmp_path / "real", "int8")),
    ):
        torch.testing.assert_close(named_weights(ours), named_weights(expected), atol=0, rtol=0)


def test_sorted_columns_keep_their_values(tmp_path):
    real = save_quantized(tmp_path, ACT_ORDER).model.layers[0].self_attn.o_proj.weight
    o = decoder_of(tmp_path).blocks[0].attention.o.weight
    assert torch.equal(dequantize(o.value, o.scale), real[:, o.orders[0]])


def test_what_changes_no_weight_is_ignored(tmp_path):
    model = save_quantized(tmp_path, Scheme("gptq"))
    scales = dict.fromkeys([f"{UP}.input_scale", "model.layers.0.self_attn.k_scale"])
    edit_tensors(tmp_path, {f"{UP}.bias": torch.zeros(256)} | {name: torch.ones(1) for name in scales})
    edit_config(tmp_path, tie_word_embeddings=True)  # The stored head differs.
    assert_same_logits(tmp_path, model)
    edit_tensors(tmp_path, {f"{UP}.bias": torch.ones(256)})
    assert_refused(tmp_path, f"holds the tensor {UP}.bias")


@pytest.mark.parametrize(
    ("changes", "message"), [
        ({"intermediate_size": 128}, r"gate_proj.weight: expected shape \[128, 128\], got \[256, 128\]"),
        ({"quantization_config": None}, "is stored as I32, but no quantization_config"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 64}}, "scales: expected shape"),
    ]
)
def test_a_config_for_other_weights(changes, message, tmp_path):
    save_quantized(tmp_path, ACT_ORDER)
    edit_config(tmp_path, **changes)
    assert_refused(tmp_path, message)
