"""Dense layers over FP8 weights round their inputs to FP8 in steps of many tokens."""

import copy
from collections import Counter

import pytest
import torch

import warploom
from tests.engine.helpers import prompt_of
from tests.models.harness import IDS, logits_of
from tests.models.tiny import save_tiny
from tests.models.tiny_fp8 import save_fp8
from tests.models.tiny_quantized import CT, Scheme, save_quantized
from warploom.engine.limits import STEP_POLICIES
from warploom.layers import activation, norm, products
from warploom.layers.activation import MAX_16_BIT_ROWS, prefers_fp8
from warploom.quant.formats import dequantize
from warploom.runtime.checks import FP8
from warploom.runtime.device import Gpu

ALIGNED = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 384, "max_position_embeddings": 512}
RAGGED = ALIGNED | {"hidden_size": 160, "head_dim": 16, "intermediate_size": 192}


def save(kind, folder):
    """Gives transformers' model on the weights' real values, and what to pass as `quantize`."""
    if kind in ("blocks", "ragged blocks"):
        return save_fp8(folder, attention_bias=True, **ALIGNED if kind == "blocks" else RAGGED), None
    if kind in ("channel", "tensor"):
        return save_quantized(folder, Scheme(CT, "fp8", kind), **ALIGNED), None
    model = save_tiny(folder, "qwen2", torch.bfloat16, **ALIGNED).float()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = dequantize(
                *warploom.quantize_weight(module.weight, "int8" if "head" in name else "fp8")
            )
    return model, "fp8"


def fake_quantize(x):
    scaled = [(block, block.abs().amax(-1, keepdim=True) / 448) for block in x.split(128, -1)]
    return torch.cat([(block / scale).to(FP8).float() * scale for block, scale in scaled], -1)


def with_fp8_inputs(model):
    model = copy.deepcopy(model)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, args: fake_quantize(*args))
    return model


def errors(actual, expected):
    """Of each token's logits or log-probabilities."""
    return (actual.cpu() - expected).std(1)


@pytest.fixture
def on_the_cpu_too(monkeypatch):
    """The rule of a GPU, for any device and dtype."""
    monkeypatch.setattr(activation, "prefers_fp8", lambda rows, *_: rows > MAX_16_BIT_ROWS)


@pytest.fixture
def paced(device, request, monkeypatch):
    """A device that pads its steps, replays them and rounds as a GPU does."""
    if device == "cpu":
        request.getfixturevalue("on_the_cpu_too")
    elif torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs sm_89")
    monkeypatch.setitem(STEP_POLICIES, device, STEP_POLICIES["cuda"]._replace(step_tokens=256, max_batch=96))
    return device


@pytest.fixture
def quantizers(monkeypatch):
    """Counts the layers' calls of each operator that makes an FP8 x."""
    calls = Counter()

    def count(module, name):
        operator = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **kwargs: (calls.update([name]), operator(*args, **kwargs))[1])

    count(norm, "rms_norm_fp8"), count(products, "silu_mul_fp8"), count(products, "quantize_fp8")
    return calls


@pytest.mark.parametrize("capability", [86, 89, 90])
def test_the_rule(capability, monkeypatch):
    monkeypatch.setattr(activation, "gpu", lambda _: Gpu(capability, 132))
    cuda, many = torch.device("cuda"), MAX_16_BIT_ROWS + 1
    assert prefers_fp8(many, torch.bfloat16, cuda) == prefers_fp8(many, torch.float16, cuda) == (capability >= 89)
    assert not prefers_fp8(many - 1, torch.bfloat16, cuda)
    assert not prefers_fp8(many, torch.float32, cuda)
    assert not prefers_fp8(many, torch.bfloat16, torch.device("cpu"))


@pytest.mark.usefixtures("on_the_cpu_too")
@pytest.mark.parametrize("kind", ["quantize", "blocks", "ragged blocks", "channel", "tensor"])
def test_layers_round_as_transformers_does_with_rounded_inputs(kind, quantizers, tmp_path):
    """In float32. A value that falls on the other side of a tie moves the tokens after it, so the median is judged."""
    model, quantize = save(kind, tmp_path)
    llm, few = warploom.LLM(tmp_path, "cpu", "float32", quantize=quantize), IDS[:MAX_16_BIT_ROWS]
    torch.testing.assert_close(llm.logits(few), logits_of(model, few), atol=5e-5, rtol=0)
    assert not quantizers

    ids = prompt_of(MAX_16_BIT_ROWS + 1)
    expected = logits_of(with_fp8_inputs(model), ids)
    assert errors(llm.logits(ids), expected).median() <= errors(logits_of(model, ids), expected).median() / 10
    assert quantizers == {"rms_norm_fp8": 4, "silu_mul_fp8": 2, "quantize_fp8": 2}


@pytest.mark.usefixtures("on_the_cpu_too")
def test_a_mixture_s_router_and_other_formats_keep_their_x(quantizers, tmp_path):
    save_tiny(tmp_path, "granitemoeshared", num_hidden_layers=1)
    ids = prompt_of(MAX_16_BIT_ROWS + 1)
    warploom.LLM(tmp_path, "cpu", quantize="int8").logits(ids)
    assert not quantizers
    warploom.LLM(tmp_path, "cpu", quantize="fp8").logits(ids)
    assert quantizers == {"rms_norm_fp8": 1, "silu_mul_fp8": 1, "quantize_fp8": 2}  # Output projection, shared expert.


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["quantize", "blocks", "ragged blocks", "tensor"])
def test_the_engine_loses_what_rounding_costs(kind, dtype, paced, tmp_path):
    """Against float32 on the weights' real values. Few rows lose only what 16 bits do, and many what FP8 inputs do."""
    model, quantize = save(kind, tmp_path)
    llm = warploom.LLM(tmp_path, paced, dtype, quantize=quantize)
    narrow, rounded = copy.deepcopy(model).to(llm.dtype), with_fp8_inputs(model)
    params = warploom.SamplingParams(max_tokens=6, temperature=0, logprobs=300)

    def assert_loses_as(peer, prompts):
        answers, ours, theirs = llm.generate(prompts, params), [], []
        for prompt, answer in zip(prompts[-4:], answers[-4:], strict=True):
            decoded = torch.tensor([[row[token] for token in range(300)] for row in answer.logprobs])
            exact, lossy = (logits_of(each, prompt + answer.token_ids)[len(prompt) - 1:-1] for each in (model, peer))
            ours.append(errors(decoded, exact)), theirs.append(errors(lossy, exact))
        assert torch.cat(ours).mean() <= 1.5 * torch.cat(theirs).mean() < exact.std() / 5

    assert_loses_as(narrow, [prompt_of(20)])
    assert_loses_as(narrow, [prompt_of(5, seed) for seed in range(3)])
    for _ in range(2):  # In chunks, and then from the prefix cache.
        assert_loses_as(rounded, [prompt_of(330), prompt_of(100, 1)])
    assert_loses_as(rounded, [prompt_of(2, seed) for seed in range(MAX_16_BIT_ROWS + 6)])

    ids = prompt_of(200)
    exact = logits_of(model, ids)
    assert 0.7 < errors(llm.logits(ids), exact).mean() / errors(logits_of(rounded, ids), exact).mean() < 1.5


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("kind", ["quantize", "blocks"])
def test_no_length_of_a_prompt_compiles_after_loading(kind, paced, monkeypatch, tmp_path):
    triton, compiled = pytest.importorskip("triton"), []
    monkeypatch.setattr("warploom.runtime.gpu_kernel.precompiles", True)
    llm = warploom.LLM(tmp_path, paced, "bfloat16", quantize=save(kind, tmp_path)[1])
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **k: compiled.append(k["src"].name))
    for length in (3, MAX_16_BIT_ROWS, MAX_16_BIT_ROWS + 1, 200, 400):
        llm.generate(prompt_of(length, length), warploom.SamplingParams(max_tokens=1))
    assert not compiled
