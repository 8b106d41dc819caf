"""config.json: every spelling gives the same model, and what the decoder lacks is refused."""

import json
import math

import pytest
import torch

import warploom
from tests.models.harness import ABSENT, IDS, assert_refused, assert_same_logits, edit_config, greedy
from tests.models.tiny import FAMILY_SETTINGS, SETTINGS, save_tiny
from warploom.models.checkpoints.config_json import decoder_config
from warploom.models.config import Rope
from warploom.models.decoder import families

PLAIN = {"rope_type": "default", "rope_theta": 500.0}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
OLD_STYLE = {"rope_parameters": ABSENT, "rope_theta": 500.0}
YARN = LINEAR | {"rope_type": "yarn"}
LLAMA3 = LINEAR | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = "original_max_position_embeddings"


@pytest.mark.parametrize(
    ("rope", "spelling"), [
        (PLAIN, {}),
        (PLAIN, OLD_STYLE),
        (PLAIN, OLD_STYLE | {"rope_theta": 500, "rope_scaling": None}),
        (PLAIN, {"rope_parameters": {"rope_type": "default"}, "rope_theta": 500.0}),
        (LINEAR, OLD_STYLE | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        (LINEAR, OLD_STYLE | {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        (PLAIN, {"head_dim": ABSENT, "mlp_bias": ABSENT, "architectures": ABSENT}),
        (PLAIN, {"architectures": ["LLaMAForCausalLM"], "pretraining_tp": 2}),
        (PLAIN, {"rope_interleaved": False, "quantization_config": None, "trained_by": "me"}),
    ]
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
        ({"model_type": "gpt2"}, "model_type = 'gpt2'"),
        ({"model_type": ABSENT}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "LlamaForCausalLMEagle3"),
        ({"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "auto_map"),
        ({"auto_map": 5}, "auto_map = 5"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers = 1000000 .* to 1,024"),
        ({"model_type": "qwen2", "architectures": None, "head_dim": 16.0}, "head_dim = 16.0"),
        ({"rope_parameters": YARN | {"beta_fast": "32"}}, "beta_fast = '32'"),
        ({"rope_parameters": YARN | {"attention_factor": math.nan}}, "attention_factor = nan"),
        ({"rope_parameters": LINEAR | {"rope_theta": 1e-37, "factor": 1e-37}}, "finite angles"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config.*'hqq'"),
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
        (OLD_STYLE | {"rope_scaling": {"type": "longrope"}}, "_factor"),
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
    ids=lambda value: value if isinstance(value, str) else ""
)
def test_refused_by_name(settings, named, tmp_path):
    save_tiny(tmp_path)
    edit_config(tmp_path, **settings)
    assert_refused(tmp_path, f"config.json: .*{named}")


@pytest.mark.parametrize("family", families())
@pytest.mark.parametrize("value", [-1, 2.5, math.nan, "x" * 9999, [[]], 10**400], ids=type)
def test_a_setting_of_any_value_is_refused_by_name_and_briefly(family, value):
    settings = SETTINGS | FAMILY_SETTINGS.get(family, {}) | {"model_type": family}
    names = {*settings, "auto_map", "head_dim", "sliding_window", "layer_types", "rope_theta"}
    names -= {"bos_token_id", "eos_token_id", "pad_token_id"}  # Not read here.
    if value == 2.5:
        names -= {name for name in names if name.endswith(("multiplier", "scaling", "theta", "softcapping", "factor"))}
    if value == 10**400:
        names.remove("max_position_embeddings")
    if family in ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"):
        settings |= {"use_sliding_window": True}
    for name in sorted(names):
        with pytest.raises(warploom.CheckpointError, match=name) as caught:
            decoder_config(settings | {name: value})
        assert len(str(caught.value)) < 500


def test_a_classifiers_labels_are_not_read(tmp_path):
    model = save_tiny(tmp_path)
    edit_config(tmp_path, num_labels=10**6, id2label=5)
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize(
    ("stated", "rope", "context"), [
        (64, LINEAR | {"factor": 4.0}, 256),
        (64, LINEAR | {"factor": 4.0, ORIGINAL: 64}, 256),
        (256, LINEAR | {"factor": 4.0, ORIGINAL: 64}, 256),
        (64, YARN | {"factor": 4.0}, 256),
        (256, YARN | {"factor": 4.0, ORIGINAL: 64}, 256),
        (128, LLAMA3 | {"factor": 4.0, ORIGINAL: 64}, 128),
    ]
)
def test_the_context_of_a_scaled_rope(stated, rope, context, tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=stated, rope_parameters=dict(rope))
    assert warploom.LLM(tmp_path, "cpu", max_context=context).max_context == context
    assert_same_logits(tmp_path, model, ids=(IDS * 3)[:context])
    with pytest.raises(warploom.InputError, match=f"at most the model's {context} tokens"):
        warploom.LLM(tmp_path, "cpu", max_context=context + 1)


def test_a_long_table_of_rotations():
    rope = Rope((1.0, 0.001), gain=0.5)
    angles = torch.arange(9000).double()[:, None] * torch.tensor(rope.frequencies, dtype=float)
    expected = 0.5 * torch.cat([angles.cos(), angles.sin()], 1)
    torch.testing.assert_close(rope.table(9000), expected.float(), atol=1e-7, rtol=0)


def test_a_huge_context_is_cut_by_default_and_refused_if_asked_for(tmp_path):
    save_tiny(tmp_path, head_dim=2)
    edit_config(tmp_path, max_position_embeddings=10**30)
    assert warploom.LLM(tmp_path, "cpu").max_context == 2**20
    with pytest.raises(warploom.DeviceError, match=r"KV cache .*max_context.* needed"):
        warploom.LLM(tmp_path, "cpu", max_context=10**15)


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
    assert greedy(warploom.LLM(tmp_path, "cpu"), IDS, 8) == answer[:answer.index(answer[3]) + 1]
