"""What a checkpoint decides when the caller does not."""

import json

import pytest
import torch

from tests.cli.conftest import cli  # noqa: F401 (a fixture)
from tests.engine.helpers import save_talker
from warploom import LLM, CheckpointError, InferenceEngine, InputError, SamplingParams
from warploom.engine.params import NEUTRAL

STATED = {"temperature": 0.6, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.5}


def with_generation_config(folder, settings):
    (save_talker(folder) / "generation_config.json").write_text(json.dumps(settings))
    return folder


def text(llm, **settings):
    return llm.generate("Hi", SamplingParams(max_tokens=60, seed=0, **settings))[0].text


@pytest.mark.parametrize(
    ("stated", "meant"), [
        (STATED | {"do_sample": True}, STATED),
        ({"top_k": 3, "top_p": None}, {"top_k": 3}),
        ({"top_k": -1}, {}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
    ]
)
def test_unset_settings_come_from_the_generation_config(tmp_path, talker, stated, meant):
    llm, plain = LLM(with_generation_config(tmp_path, stated), "cpu"), LLM(talker, "cpu")
    assert text(llm) == text(plain, **meant)
    for name, value in NEUTRAL.items():
        assert text(llm, **{name: value}) == text(plain, **meant | {name: value})


def test_the_command_line_takes_them_before_its_own(tmp_path, talker, cli):  # noqa: F811
    model = with_generation_config(tmp_path, {"temperature": 1.3, "top_k": 9})
    command = ("generate", "Hi", "--raw", "--max-tokens=60", "--seed=0", "--device=cpu", "--model")
    llm = LLM(talker, "cpu")
    assert cli(*command, model).out == text(llm, temperature=1.3, top_k=9, top_p=0.9) + "\n"
    assert cli(*command, model, "--top-k=0").out == text(llm, temperature=1.3, top_p=0.9) + "\n"
    assert cli(*command, talker).out == text(llm, temperature=0.7, top_p=0.9) + "\n"


def test_inference_engine_keeps_its_own(tmp_path, talker):
    drawn = []
    for model in (talker, with_generation_config(tmp_path, {"top_k": 1, "temperature": 0})):
        (engine := InferenceEngine()).load(model)
        torch.manual_seed(0)
        drawn.append([engine.next_token([5]), *(engine.next_token(6) for _ in range(20))])
    assert drawn[0] == drawn[1]


def test_a_bad_setting_is_refused_by_name(tmp_path):
    with pytest.raises(CheckpointError, match=r"generation_config\.json: top_p: expected"):
        LLM(with_generation_config(tmp_path, {"top_p": "0.9"}), "cpu")


def test_auto_is_the_checkpoints_dtype(tmp_path):
    llm = LLM(save_talker(tmp_path, dtype=torch.bfloat16), "cpu", "auto", kv_dtype="auto")
    assert llm.dtype == llm.core.runner.limits.kv_dtype == torch.bfloat16


def test_a_folder_has_no_revision(talker):
    with pytest.raises(InputError, match=r"^revision: only a hub model"):
        LLM(talker, revision="main")
