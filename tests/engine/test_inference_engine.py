"""XingLing's interface."""

import inspect
import itertools

import numpy as np
import pytest
import torch

from tests.engine.helpers import best_ids, ctrl_c_at, prompt_of
from tests.models.tiny import save_xingling
from warploom import LLM, CheckpointError, InferenceEngine, InputError

PROMPT = prompt_of(60)


@pytest.fixture(scope="module")
def xingling(tmp_path_factory):
    folder = tmp_path_factory.mktemp("xingling")
    save_xingling(folder, exported=True)
    return folder


def loaded(path, device):
    engine = InferenceEngine(device)
    engine.load(path)
    return engine


@pytest.fixture
def engine(xingling, device):
    return loaded(xingling, device)


def run(engine, prompt=PROMPT, count=12, between=lambda: None, **settings):
    torch.manual_seed(1)
    drawn = [engine.next_token(prompt, **settings)]
    while len(drawn) < count:
        between()
        drawn.append(engine.next_token(drawn[-1], **settings))
    return drawn


def test_the_defaults_are_xinglings():
    engine = InferenceEngine()
    assert engine.device() == "cpu"
    assert (engine.im_start_id, engine.im_end_id, engine.nl_id) == (151644, 151645, 198)
    assert (engine.role_id_user, engine.role_id_assistant) == (872, 77091)
    engine.im_end_id = 5
    assert (engine.im_end_id, InferenceEngine().im_end_id) == (5, 151645)
    parameters = list(inspect.signature(engine.next_token).parameters.values())[1:4]
    defaults = [(parameter.name, parameter.default) for parameter in parameters]
    assert defaults == [("temperature", 0.7), ("top_p", 0.9), ("repetition_penalty", 1.1)]


def test_the_penalty_covers_only_what_was_drawn_since_the_last_list(engine, xingling, device):
    llm, prompt = LLM(xingling, device), prompt_of(300)
    for _ in range(2):
        drawn = run(engine, prompt, temperature=0, repetition_penalty=3)
        assert drawn == best_ids(llm, prompt, drawn, 3)
    assert drawn != best_ids(llm, prompt, drawn, 3, penalised=prompt)
    assert drawn != best_ids(llm, prompt, drawn)


def test_the_penalty_may_change_between_steps(engine, xingling, device):
    drawn = run(engine, count=8, temperature=0, repetition_penalty=1)
    last = engine.next_token(drawn[-1], temperature=0, repetition_penalty=5)
    assert last == best_ids(LLM(xingling, device), PROMPT, [*drawn, last], 5)[-1]


def test_any_id_may_be_fed_in_any_form(engine, xingling, device):
    settings = {"temperature": 0, "repetition_penalty": 1}
    drawn = [
        engine.next_token(5, **settings),  # With no list before it, one id starts a sequence.
        engine.next_token(token=6, **settings),
        engine.next_token(np.int64(7), **settings),
        engine.next_token(torch.tensor(8), **settings),
    ]
    assert drawn == LLM(xingling, device).logits([5, 6, 7, 8]).argmax(1).tolist()
    assert engine.next_token(input_ids=np.array([5, 6, 7]), **settings) == drawn[2]
    assert {type(token) for token in drawn} == {int}


def test_draws_follow_torchs_seed_from_either_format(engine, tmp_path, device):
    save_xingling(tmp_path / "model.pth")
    assert run(engine) == run(loaded(tmp_path / "model.pth", device))
    assert len({engine.next_token(PROMPT, temperature=5) for _ in range(10)}) > 1


def test_top_p_reaches_past_the_best_1024(tmp_path, device):
    save_xingling(tmp_path, exported=True, vocabulary=4096)
    engine, logits = loaded(tmp_path, device), LLM(tmp_path, device).logits([5])[0]
    drawn = [engine.next_token([5], temperature=1e4, top_p=0.5) for _ in range(40)]
    assert 1024 < max(int((logits > logits[token]).sum()) for token in drawn) <= 2048


def test_the_end_of_the_context(engine):
    with pytest.raises(InputError, match=r"too long: it has 769 tokens.* 768"):
        engine.next_token(prompt_of(769))
    expected = run(engine)
    for length, count in ((768, 1), (767, 2)):
        run(engine, prompt_of(length), count)
        with pytest.raises(InputError, match="context of 768 tokens is full"):
            engine.next_token(5)
    assert run(engine) == expected


@pytest.mark.parametrize(
    ("call", "message"), [
        (lambda engine: engine.next_token([]), "the prompt is empty"),
        (lambda engine: engine.next_token(300), "id 300 .*out of range"),
        (lambda engine: engine.next_token([5, -1]), "id -1 .*out of range"),
        (lambda engine: engine.next_token("Hi"), "expected a list of token ids"),
        (lambda engine: engine.next_token(), "either input_ids or token"),
        (lambda engine: engine.next_token([5], token=5), "either input_ids or token"),
        (lambda engine: engine.next_token([5], top_p=2), "top_p: expected"),
        (lambda engine: engine.to("tpu"), "device: expected"),
        (lambda engine: engine.load(__file__), "expected a model's folder"),
    ]
)
def test_a_refused_call_changes_nothing(engine, call, message):
    def refuse():
        with pytest.raises((InputError, CheckpointError), match=message):
            call(engine)

    assert run(engine, between=refuse) == run(engine)


@pytest.mark.parametrize("given", [9, [9, 10, 11]], ids=["step", "list"])
def test_ctrl_c_anywhere_changes_nothing(engine, given):
    settings = {"temperature": 0, "repetition_penalty": 3}
    expected = run(engine, count=8, **settings)
    for count in itertools.count(1):
        drawn = run(engine, count=5, **settings)  # The next token starts a page.
        try:
            with ctrl_c_at(count):
                engine.next_token(given, **settings)
            break
        except KeyboardInterrupt:
            drawn += [engine.next_token(token, **settings) for token in expected[4:-1]]
            assert drawn == expected
    assert count > 10


def test_load_comes_first_and_forgets_the_sequence(xingling, device):
    engine = InferenceEngine()
    assert engine.to(device).device() == device
    with pytest.raises(InputError, match="call load"):
        engine.next_token([5])
    engine.load(xingling)
    expected = run(engine, 5)
    engine.load(xingling)
    assert run(engine, 5) == expected


@pytest.mark.parametrize(
    "route", [
        ["cpu"],
        pytest.param(["cuda", "cuda", "cpu"], marks=pytest.mark.gpu),
    ], ids="-".join
)
def test_to_in_mid_generation(xingling, route):
    engine, stops = loaded(xingling, "cpu"), itertools.cycle(route)
    expected = run(engine, count=8)

    def move():
        assert engine.to(stop := next(stops)).device() == stop

    assert run(engine, count=8, between=move) == expected


def test_a_move_rebuilds_the_cache(engine):
    def move():
        target, engine._device = engine.device(), torch.device("meta")  # As if it were elsewhere.
        engine.to(target)

    assert run(engine, between=move) == run(engine)
