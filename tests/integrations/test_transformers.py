"""transformers' models on Warploom's attention and experts, against their eager selves."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, CompileConfig

import warploom
from tests.models.tiny import EXPERTS, SETTINGS
from warploom.integrations.transformers import attention_forward, mask, register

SMALL = SETTINGS | {"head_dim": 16, "initializer_range": 0.15, "pad_token_id": 0}
WINDOW = {"sliding_window": 4}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {},
    "mistral": WINDOW,
    "mixtral": EXPERTS,
    "gemma2": ALTERNATING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gpt_oss": ALTERNATING | EXPERTS,  # It has sinks.
}
PADDINGS = {
    "none": [[1] * 9, [1] * 9],
    "left": [[1] * 9, [0] * 6 + [1] * 3],
    "right": [[1] * 2 + [0] * 7, [1] * 8 + [0]],
    "inside": [[1] * 9, [0, 1, 1, 1, 0, 0, 1, 1, 1]],
}


def pair(kind, device="cpu", auto=AutoModelForCausalLM, experts="eager", **settings):
    """One model twice: on Warploom, and eager."""
    register()
    settings = SMALL | MODELS.get(kind, {}) | settings
    ours, eager = (
        auto.from_config(
            AutoConfig.for_model(kind, **settings), attn_implementation=attention, experts_implementation=experts
        ).to(device).eval() for attention, experts in (("warploom", experts), ("eager", "eager"))
    )
    ours.load_state_dict(eager.state_dict())
    return ours, eager


def batch(padding, device="cpu"):
    is_token = torch.tensor(PADDINGS[padding], device=device)
    return {"input_ids": torch.randint_like(is_token, 1, 300), "attention_mask": is_token}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_logits_of_real_tokens(device, kind, padding, monkeypatch):
    monkeypatch.setattr(mask, "_PAIRS_AT_ONCE", 72)  # Four queries at a time.
    (ours, eager), inputs = pair(kind, device), batch(padding, device)
    logits, is_token = ours(**inputs).logits, inputs["attention_mask"].bool()
    assert logits.isfinite().all()
    assert_close(logits[is_token], eager(**inputs).logits[is_token])


@pytest.mark.parametrize(
    ("kind", "padding", "cache"), [
        ("llama", "inside", "dynamic"),
        ("llama", "none", "static"),
        ("mistral", "left", "dynamic"),
        ("mistral", "left", "static"),
        ("mixtral", "left", "dynamic"),
        ("gemma2", "none", "static"),
        ("gpt_oss", "left", "dynamic"),
    ]
)
def test_generate(device, kind, padding, cache):
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    options |= {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    models = pair(kind, device, experts="warploom" if kind == "mixtral" else "eager")
    inputs = batch(padding, device)
    ours, eager = (model.generate(**inputs, **options) for model in models)
    assert torch.equal(ours.sequences, eager.sequences)
    assert_close(ours.logits, eager.logits)


@pytest.mark.parametrize("padding", ["none", "inside"])
def test_an_encoder_sees_both_ways(device, padding):
    (ours, eager), inputs = pair("bert", device, AutoModel), batch(padding, device)
    assert_close(ours(**inputs).last_hidden_state, eager(**inputs).last_hidden_state)


@pytest.mark.parametrize("options", [{}, {"is_causal": False}])
def test_a_layer_without_a_mask_under_autocast(device, options):
    layer = pair("llama", device)[0].model.layers[0].self_attn
    q, k, v = torch.randn(3, 1, 2, 16, 5, device=device).mT
    with torch.autocast(device, torch.bfloat16):
        out, _ = attention_forward(layer, q, k, v.bfloat16(), None, **options)
    exact = (x.bfloat16().float() for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=not options)
    torch.testing.assert_close(out, expected.transpose(1, 2).bfloat16(), rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize(
    ("kind", "options", "message"), [
        ("mistral", batch("inside"), "cannot honour this mask"),
        ("llama", {"position_ids": torch.arange(9)[None] % 5}, "cannot honour this mask"),
        ("llama", {"attention_mask": torch.zeros(2, 1, 9, 9)}, "ready-made attention_mask"),
        ("llama", {"output_attentions": True}, "does not take output_attentions"),
        ("llama", {"position_bias": torch.zeros(1)}, "does not take position_bias"),
    ]
)
def test_what_cannot_be_honoured_is_an_error(kind, options, message):
    inputs = {"input_ids": torch.ones(2, 9, dtype=torch.int64), "use_cache": False} | options
    with pytest.raises(warploom.InputError, match=message):
        pair(kind)[0](**inputs)


def test_dropout_is_an_error_only_in_training():
    model, inputs = pair("llama", attention_dropout=0.1)[0], batch("none")
    model(**inputs)
    with pytest.raises(warploom.InputError, match="does not take dropout"):
        model.train()(**inputs)


@pytest.mark.parametrize("option", ["attn_implementation", "experts_implementation"])
def test_a_gradient_is_an_error_if_it_has_to_pass_through(option):
    experts = "warploom" if option == "experts_implementation" else "eager"
    model, inputs = pair("mixtral", experts=experts)[0], batch("none")
    with pytest.raises(warploom.InputError, match=f'{option}="warploom" has no backward pass'):
        model(**inputs).logits.sum().backward()
    model.zero_grad()
    model.model.requires_grad_(False)
    model(**inputs).logits.sum().backward()
    assert model.lm_head.weight.grad.any()


@pytest.mark.parametrize(
    ("kind", "settings", "message"), [
        ("gpt_oss", {}, "GptOssExperts, which has biases, transposed .* a gate of its own"),
        ("mixtral", {"hidden_act": "gelu"}, "which has an activation other than SiLU"),
    ]
)
def test_other_experts_are_refused(kind, settings, message):
    with pytest.raises(warploom.InputError, match=message):
        pair(kind, experts="warploom", **settings)[0](**batch("none"))


@pytest.mark.parametrize("padding", ["none", "left"])
def test_all_steps_over_a_static_cache_are_one_graph(device, padding):
    graphs, inputs = [], batch(padding, device)
    ours, eager = pair("mixtral", device, experts="warploom", num_hidden_layers=1)
    config = CompileConfig(True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None)
    config._compile_all_devices = True
    torch.compiler.reset()
    tokens = ours.generate(**inputs, max_new_tokens=4, cache_implementation="static", compile_config=config)
    assert torch.equal(tokens, eager.generate(**inputs, max_new_tokens=4))
    assert len(graphs) == 1
