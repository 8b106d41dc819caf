"""Grammars, the finer sampling settings, tools and reasoning, as the commands take and show them."""

import json

from tests.engine.call_formats import CASES, CLOCK
from tests.engine.helpers import EOS, script, spell, user
from tests.models.tiny import save_tiny


def test_the_options_reach_the_sampler(cli, model):
    def answer(*options):
        return cli("generate", "Hi", "--model", model, "--device=cpu", "--max-tokens=6", *options).out.strip()

    a, b = spell("ab")
    biased = f"--logit-bias={a}=100", f"--logit-bias={b}=60"
    assert answer(*biased, "--min-p=0.5", "--presence-penalty=1", "--frequency-penalty=1") == "aaaaaa"
    assert answer(*biased, f"--stop-token-ids={a}", "--min-tokens=2") == "bb"
    assert answer("--regex=(xy){2}") == "xyxy"
    assert answer('--json-schema={"const": 123}') == "123"
    assert "--logit-bias: expected ID=BIAS" in cli("generate", "Hi", "--logit-bias=a").err


def test_reasoning_goes_to_stderr_and_a_file_s_results_have_calls(cli, tmp_path, monkeypatch):
    tokenizer = CASES["hermes"].tokenizer()
    save_tiny(tmp_path, vocab_size=len(tokenizer), max_position_embeddings=1024)
    tokenizer.save_pretrained(tmp_path)
    call = '<tool_call>{"name": "now"}</tool_call>'
    script(monkeypatch, [*tokenizer.encode(f"Hmm.</think>{call}", add_special_tokens=False), EOS])
    options = "--model", tmp_path, "--device=cpu", "--reasoning-effort=low"
    _, out, err = cli("generate", "Hi", *options)
    assert (out, "Hmm.\n" in err) == (f"{call}\n", True)

    lines = [
        {"messages": user("Hi"), "tools": [CLOCK], "logit_bias": {"5": 1}},
        {"prompt": [5, 6, 7], "max_tokens": 0, "prompt_logprobs": 0},
        {"prompt": "Hi", "tools": [CLOCK]},
    ]
    out = cli("generate", "--input=-", *options, stdin="\n".join(map(json.dumps, lines)).encode()).out
    called, scored, refused = sorted(map(json.loads, out.splitlines()), key=lambda result: result["line"])
    assert (called["reasoning"], called["text"], called["finish_reason"]) == ("Hmm.", "", "tool_calls")
    assert called["tool_calls"][0]["function"] == {"name": "now", "arguments": "{}"}
    assert [score and [*score] for score in scored["prompt_logprobs"]] == [None, ["6"], ["7"]]
    assert refused["error"] == 'tools: needs "messages"'
