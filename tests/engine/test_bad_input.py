"""Bad input gets one line that names the cause, before any work."""

import contextlib
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.helpers import greedy, ids_of, pages_held, prompt_of, script, user
from tests.models.tiny import save_tiny
from warploom import LLM, CheckpointError, DeviceError, InferenceEngine, InputError, SamplingParams, sample

LOOP = []
LOOP.append(LOOP)


@contextlib.contextmanager
def refused(message, kind=InputError):
    with pytest.raises(kind, match=message) as caught:
        yield
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("method", "argument", "message"), [
        ("generate", "", "the prompt is empty"),
        ("generate", [[5], []], "the prompt is empty"),
        ("stream", [], "the prompt is empty"),
        ("logits", [], "the prompt is empty"),
        ("chat", user(""), "the prompt is empty"),
        ("generate", "x" * 300, "too long: it has 301 tokens"),
        ("generate", ["x" * 100_000], "too long: it has 100,000 characters"),
        ("chat", user("x" * 250), "too long"),
        ("logits", [5] * 257, "too long: it has 257 tokens"),
        ("generate", [[5], [5, 260]], "id 260 at index 1 is out of range.* 0 to 259"),
        ("stream", [-1], "id -1 at index 0 is out of range"),
        ("logits", [2**70], "out of range"),
        ("generate", [5, 1.0], "expected a token id at index 1, got 1.0"),
        ("generate", [True], "expected a token id at index 0, got True"),
        ("generate", None, "expected a string or a list of token ids, got a NoneType"),
        ("generate", b"Hi", "expected a string or a list of token ids, got a bytes"),
        ("generate", user("Hi"), "messages go to `chat`"),
        ("generate", [user("Hi")] * 2, "got a list of messages .messages go to `chat`"),
        ("stream", ["a", "b"], "got a list of strings .`generate` takes several"),
        ("chat", [user("Hi")] * 2, "give one conversation"),
        ("generate", "Hi\udcff", "not valid Unicode at character 2"),
        ("logits", "Hi", "expected a list of token ids, got a str"),
        ("chat", "Hi", "messages: expected a list"),
        ("chat", [], "messages: expected a list"),
        ("stream", [{"role": "user"}], r"messages\[0\]: expected a dict whose 'content'"),
        ("chat", [{**user("Hi")[0], "more": LOOP}], "template refuses.*recursion|nested too deeply"),
        ("chat", [{"role": "narrator", "content": "Hi"}], "template refuses.*no narrators"),
    ], ids=lambda value: ascii(value)[:24]
)
def test_a_bad_prompt(talker, monkeypatch, method, argument, message):
    started = script(monkeypatch, [1])
    with refused(message):
        getattr(LLM(talker, "cpu"), method)(argument)
    assert started == []


BAD_SETTINGS = {
    "max_tokens": [0, 1.5, None, True],
    "temperature": [-1, math.nan, math.inf, 1e60, "1", True],
    "top_p": [0, 1.1, 1e-60],
    "top_k": [-1, 2.5],
    "repetition_penalty": [0, 1e-60, 1e60],
    "stop": ["", ["a", ""], [1], 1],
    "seed": [1.5],
    "ignore_eos": ["false"],
    "logprobs": [-1, True],
}


@pytest.mark.parametrize(("name", "value"), [(n, v) for n, vs in BAD_SETTINGS.items() for v in vs])
def test_a_bad_setting(name, value):
    with refused(f"^{name}: expected .*, got "):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(("name", "value"), [("temperature", 1e60), ("top_p", 1e-60), ("repetition_penalty", 1e-60)])
def test_sample_also_refuses_what_float32_cannot_hold(name, value):
    with refused(f"^{name}: expected a number in float32's range"):
        sample(torch.zeros(1, 5), **{name: value})


def test_a_temperature_that_underflows_is_greedy():
    params = SamplingParams(temperature=1e-60)
    assert sample(torch.arange(50.0)[None] / 1000, temperature=params.temperature).item() == 49


def test_settings_of_the_wrong_type(tiny):
    with refused("params: expected SamplingParams, got a dict"):
        LLM(tiny, "cpu").generate([5], {"max_tokens": 1})


@pytest.mark.parametrize(
    ("name", "value"), [
        ("device", "tpu"),
        ("device", "cuda:x"),
        ("dtype", "int8"),
        ("tokenizer", 5),
        ("max_context", 1),
        ("max_context", 4097),
        ("quantize", "int3"),
        ("kv_dtype", "int8"),
        ("max_batch", 0),
        ("cache_tokens", 1.5),
    ]
)
def test_a_bad_option(tiny, name, value):
    with refused(f"^{name}: expected .*, got "):
        LLM(tiny, **{name: value})


def test_options_that_do_not_go_together(tiny):
    with refused("^cache_tokens: expected at least max_context's 200, got 100"):
        LLM(tiny, max_context=200, cache_tokens=100)
    with refused("^dtype: expected bfloat16 or float16 beside an FP8 cache"):
        LLM(tiny, kv_dtype="fp8")
    with refused("^params: expected one for each of 2, got 1"):
        LLM(tiny).generate([[5], [6]], [greedy(1)])


def test_no_cuda(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert LLM(tiny).device.type == "cpu"
    for ask in (lambda device: LLM(tiny, device), InferenceEngine, InferenceEngine().to):
        with refused("'cuda' is not available.*Use device 'cpu'", DeviceError):
            ask("cuda")


def test_a_cache_too_large_for_memory(tmp_path, device, monkeypatch):
    save_tiny(tmp_path, max_position_embeddings=2**40)
    with refused("not enough memory.*KV cache.*max_context", DeviceError):
        LLM(tmp_path, device, max_context=2**40)
    monkeypatch.setattr("warploom.runtime.device.free_memory", lambda _: 2**20)
    assert LLM(tmp_path, device).max_context == 1408  # 80% of it, at 576 bytes a token.


def test_nan_is_reported_and_does_not_reach_the_next_request(tmp_path, paced):
    model = save_tiny(tmp_path)
    expected = LLM(tmp_path, paced).generate([5, 6], greedy(4))
    model.model.embed_tokens.weight[7] = math.nan
    model.save_pretrained(tmp_path)
    llm = LLM(tmp_path, paced)
    bystander = llm.stream([5, 6], greedy(4))
    first = next(bystander)
    for run in (llm.generate, llm.logits):
        with refused("output is NaN", CheckpointError):
            run([7] * 20)
    assert ids_of([first, *bystander]) == expected[0].token_ids
    assert pages_held(llm) == 0
    assert llm.generate([5, 6], greedy(4)) == expected


@pytest.mark.parametrize("quantize", [None, "int8", "int4", "fp8"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_one_nan_in_any_weight_is_reported(tmp_path, device, family, quantize):
    save_tiny(tmp_path, family, torch.bfloat16, num_hidden_layers=1)
    clean = load_file(file := tmp_path / "model.safetensors")
    clean = {name: tensor.clone() for name, tensor in clean.items()}
    prompts = [[5], prompt_of(70)]
    for name in [name for name in clean if "embed" not in name and ".experts." not in name]:
        damaged = clean[name].clone()
        damaged.view(-1)[-3] = math.nan
        save_file(clean | {name: damaged}, file)
        llm = LLM(tmp_path, device, quantize=quantize, max_batch=1)
        for prompt in prompts:
            with refused("output is NaN", CheckpointError):
                llm.generate(prompt, SamplingParams(max_tokens=3, logprobs=2, repetition_penalty=2))
        with refused("output is NaN", CheckpointError):
            llm.logits([5, 6])


def test_an_infinite_logit_is_reported(tmp_path, paced):
    model = save_tiny(tmp_path)
    model.lm_head.weight[7:9, 0] = torch.tensor([math.inf, -math.inf])
    model.save_pretrained(tmp_path)
    with refused("NaN or infinite", CheckpointError):
        LLM(tmp_path, paced).generate([5, 6], greedy(4))
    (engine := InferenceEngine(paced)).load(tmp_path)
    with refused("NaN or infinite", CheckpointError):
        engine.next_token([5, 6])


@pytest.mark.parametrize("batch", [1, 2])
def test_under_warploom_check_every_step_is_checked(tiny, paced, batch, monkeypatch):
    monkeypatch.setenv("WARPLOOM_CHECK", "1")
    llm = LLM(tiny, paced)
    streams = [llm.stream([5, 6], greedy(40)) for _ in range(batch)]
    for stream in streams * 5:
        next(stream)
    llm.core.scheduler.request_slots.pages[:] = llm.core.runner.limits.pages
    with refused("^(slots|page_table): expected values from"):
        ids_of(streams[0])
