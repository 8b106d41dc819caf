"""config.json: every spelling gives the same model, and what the decoder lacks is refused."""

import json

import pytest

import warploom
from tests.models.harness import (
    ABSENT,
    IDS,
    assert_refused,
    assert_same_logits,
    edit_config,
    greedy,
)
from tests.models.tiny import save_tiny

PLAIN = {"rope_type": "default", "rope_theta": 500.0}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
OLD_STYLE = {"rope_parameters": ABSENT, "rope_theta": 500.0}


@pytest.mark.parametrize(
    ("rope", "spelling"),
    [
        (PLAIN, {}),
        (PLAIN, OLD_STYLE),
        (PLAIN, OLD_STYLE | {"rope_theta": 500, "rope_scaling": None}),
        (PLAIN, {"rope_parameters": {"rope_type": "default"}, "rope_theta": 500.0}),
        (LINEAR, OLD_STYLE | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        (LINEAR, OLD_STYLE | {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        (PLAIN, {"head_dim": ABSENT, "mlp_bias": ABSENT, "architectures": ABSENT}),
        (PLAIN, {"architectures": ["LLaMAForCausalLM"], "pretraining_tp": 2}),
        (PLAIN, {"rope_interleaved": False, "quantization_config": None, "trained_by": "me"}),
    ],
)
def test_spellings_of_one_model(rope, spelling, tmp_path):
    model = save_tiny(tmp_path, rope_parameters=dict(rope))
    edit_config(tmp_path, **spelling)
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n")])
def test_files_saved_on_windows(encoding, newline, tmp_path):
    model = save_tiny(tmp_path)
    for path in (tmp_path / "config.json", tmp_path / "generation_config.json"):
        path.write_text(path.read_text(), encoding, newline=newline)
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gemma2"}, "model_type = 'gemma2'"),
        ({"model_type": ABSENT}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "LlamaForCausalLMEagle3"),
        ({"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "auto_map"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config.*'gptq'"),
        ({"residual_multiplier": 0.5}, "residual_multiplier"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"head_dim": 512}, "head_dim"),
        ({"head_dim": 15}, "head_dim"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"sliding_window": 9}, "sliding_window"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 0}, "sliding_window"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": LINEAR | {"rope_type": "dynamic"}}, "'dynamic'"),
        (OLD_STYLE | {"rope_scaling": {"type": "longrope"}}, "'longrope'"),
        (OLD_STYLE | {"rope_scaling": {"factor": 2.0}}, "rope_scaling"),
        ({"rope_parameters": {"full_attention": PLAIN}}, "rope_parameters"),
        ({"rope_parameters": PLAIN | {"rope_type": "llama3"}}, "low_freq_factor"),
        ({"rope_parameters": LINEAR | {"factor": 0.0}}, "factor = 0"),
        (OLD_STYLE | {"rope_theta": -1.0}, "rope_theta"),
        (OLD_STYLE | {"rope_theta": None}, "rope_theta"),
        # transformers would drop `rope_parameters` whole, and turn by its default theta.
        (
            {"rope_parameters": PLAIN, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
            "rope_scaling.*rope_parameters",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_by_name(settings, named, tmp_path):
    save_tiny(tmp_path)
    edit_config(tmp_path, **settings)
    assert_refused(tmp_path, f"config.json: .*{named}")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("content", [b"", b'{"model_type": "lla', b"[]", b"\x80"])
def test_damaged_json(name, content, tmp_path):
    save_tiny(tmp_path)
    (tmp_path / name).write_bytes(content)
    assert_refused(tmp_path, f"{name}.* JSON")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_a_stop_id_in_either_file_counts(name, tmp_path):
    save_tiny(tmp_path, eos_token_id=1)
    answer = greedy(warploom.LLM(tmp_path, "cpu"), IDS, 8)
    assert len(answer) == 8
    settings = json.loads((tmp_path / name).read_text())
    (tmp_path / name).write_text(json.dumps(settings | {"eos_token_id": [1, answer[3]]}))
    assert greedy(warploom.LLM(tmp_path, "cpu"), IDS, 8) == answer[: answer.index(answer[3]) + 1]
