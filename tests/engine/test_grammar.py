"""Structured output. The model's weights are random, so only the grammar can make an answer fit."""

import functools
import json
import re
import socket
import sys
from typing import Literal

import llguidance
import pydantic
import pytest

from tests.engine.helpers import (
    EOS,
    IM_END,
    IM_START,
    ctrl_c_at,
    greedy,
    ids_of,
    in_threads,
    pages_held,
    prompt_of,
    sentencepiece_tokenizer,
    spell,
    user,
)
from warploom import LLM, CheckpointError, InputError, SamplingParams
from warploom.engine.grammar import Grammar, Matcher, follow
from warploom.engine.grammar_rules import answer_rule, json_rule


class Pet(pydantic.BaseModel, extra="forbid", strict=True):
    kind: Literal["cat", "dög"]
    legs: int = pydantic.Field(ge=0, le=400)


class Person(pydantic.BaseModel, extra="forbid", strict=True):
    name: str = pydantic.Field(max_length=6)
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)


SCHEMA, PATTERN = Person.model_json_schema(), r"\d{3}/[a-cé]{60,70}(yes|no)"
NO_SPACES = dict.fromkeys(spell(" \n\t"), -100)  # Keeps answers short.


@pytest.fixture(scope="module")
def on_cpu(talker):
    return LLM(talker, "cpu")


def text_of(pieces):
    return "".join(piece.text for piece in pieces)


def test_grammars_share_steps_with_others_through_preemption_and_interrupts(talker, paced, monkeypatch):
    monkeypatch.setattr("warploom.engine.scheduler._will_grow", lambda _: False)
    llm = LLM(talker, paced, cache_tokens=6 * 64, max_context=256, max_batch=4)
    params = [
        SamplingParams(json_schema=SCHEMA, seed=0, logit_bias=NO_SPACES),
        SamplingParams(regex=PATTERN, seed=1, top_p=0.8, min_p=0.1, frequency_penalty=1, logprobs=2),
        greedy(80, ignore_eos=True),
        greedy(256, json_schema=json.dumps(SCHEMA), logit_bias=NO_SPACES, ignore_eos=True),
    ]
    prompts = [prompt_of(length) for length in (70, 60, 50, 90)]
    streams = [*map(llm.stream, prompts, params)]
    pieces = [[next(stream)] for stream in streams]
    for count in range(20, 120, 9):
        with pytest.raises(KeyboardInterrupt), ctrl_c_at(count):
            llm.generate([5], params[1])
    first, matching, plain, last = ([*own, *stream] for own, stream in zip(pieces, streams, strict=True))
    assert llm.core.totals.preemptions
    assert pages_held(llm) == 0
    for answer in (first, last):
        Person.model_validate_json(text_of(answer))
        assert (answer[-1].token_ids, answer[-1].finish_reason) == ([EOS], "stop")
    assert re.fullmatch(PATTERN, text_of(matching))
    drawn = ids_of(matching)
    expected = llm.logits(prompts[1] + drawn).log_softmax(1)[range(59, 59 + len(drawn)), drawn].tolist()
    assert [piece.logprobs[0][piece.token_ids[0]] for piece in matching] == pytest.approx(expected, abs=1e-3)
    logits = llm.logits(prompts[2] + ids_of(plain))[49:-1]
    assert (logits.amax(1) - logits[range(80), ids_of(plain)]).max() < 1e-3


def test_greedy_takes_the_best_token_that_is_allowed(talker, device):
    llm, prompt, allowed = LLM(talker, device), prompt_of(9), spell("abcdefgh")
    drawn = llm.generate(prompt, greedy(30, regex="[a-h]{20}"))[0].token_ids
    logits = llm.logits(prompt + drawn)[8:28, allowed]
    assert drawn == [*(allowed[best] for best in logits.argmax(1)), EOS]


def test_an_interrupt_as_a_token_is_consumed_consumes_it_once(on_cpu):
    matcher, tokens = Matcher(Grammar("start: /ab/", "regex"), 0), spell("a")
    on_cpu.grammars.compile([matcher])
    follow([(matcher, tokens)])
    matcher._consumed = None  # As it is until `follow` returns.
    follow([(matcher, spell("ab"))])
    assert matcher.state.is_accepting()


def test_many_matchers_follow_side_by_side_and_one_fails_alone(on_cpu):
    texts = ["a"] * 20 + ["", "ab", "c"]
    matchers = [Matcher(Grammar("start: /ab/", "regex"), 0) for _ in texts]
    on_cpu.grammars.compile(matchers)
    follow([*zip(matchers, map(spell, texts), strict=True)])
    assert [matcher.error is not None for matcher in matchers] == [text == "c" for text in texts]
    follow([(matcher, spell("ab")) for matcher in matchers[:-1]])
    assert all(matcher.state.is_accepting() for matcher in matchers[:-1])


def test_any_json_in_threads(on_cpu):
    closing = NO_SPACES | dict.fromkeys([*spell('"]}'), EOS], 4)
    each = [
        SamplingParams(json_schema=schema, seed=seed, logit_bias=closing)
        for seed, schema in enumerate([{}, True, "{}", "true"])
    ]
    for answer in in_threads(lambda params: on_cpu.chat(user("Hi"), params), each):
        json.loads(answer.text)


def test_white_space_is_bounded(on_cpu):
    params = greedy(200, json_schema={"type": "array", "maxItems": 0}, logit_bias=dict.fromkeys(spell(" \n"), 50))
    assert json.loads(on_cpu.generate("Hi", params)[0].text) == []


def test_with_stop_strings_and_limits(on_cpu):
    eager = {"logit_bias": {EOS: 100}}
    each = [greedy(9, regex="abcdef", stop="de"), greedy(2, regex="abcdef"), greedy(9, regex="a+", **eager)]
    each += [greedy(9, regex="a+", min_tokens=4, **eager), greedy(9, regex="ab", min_tokens=5)]
    assert [(answer.text, answer.finish_reason) for answer in on_cpu.generate(["Hi"] * 5, each)] == [
        ("abc", "stop"), ("ab", "length"), ("a", "stop"), ("aaaa", "stop"), ("ab", "stop")
    ]


def test_a_grammar_of_the_caller_s_own_has_free_text_special_tokens_and_schemas(on_cpu):
    params = SamplingParams(regex="no", seed=0, logit_bias=NO_SPACES | {IM_START: 3})
    lark = f"start: /(.|\\n)+/ <[{IM_START}]> pet <[{IM_END}]> answer\n"
    lark += f"pet: {json_rule(Pet.model_json_schema())}\nanswer: {answer_rule(params)}"
    (answer,) = on_cpu.run([on_cpu.prepare("Hi", params, Grammar(lark, "tools"))])
    drawn = answer.whole().token_ids
    start, end = drawn.index(IM_START), drawn.index(IM_END)
    Pet.model_validate_json(b"".join(on_cpu.tokenizer.spell(token).within for token in drawn[start + 1:end]))
    assert drawn[end + 1:] == [*spell("no"), EOS]
    assert [on_cpu.grammars.is_special(token) for token in (IM_END, *spell("a"))] == [True, False]


def test_a_tokenizer_with_byte_fallback_and_more_tokens_than_the_model(tiny):
    llm = LLM(tiny, "cpu", tokenizer=sentencepiece_tokenizer())
    assert llm.generate([5, 240], greedy(20, regex="é 1"))[0].text.endswith("é 1")


def test_a_grammar_that_fails_ends_only_its_request(talker, paced):
    llm = LLM(talker, paced)
    endless = {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"$ref": "#/$defs/a"}}}
    good = llm.stream("Hi", greedy(30, regex="a{20}"))
    first = next(good)
    with pytest.raises(InputError, match=r"^json_schema: the grammar failed: no token can come next"):
        llm.generate("Hi", greedy(30, json_schema=endless))
    assert text_of([first, *good]) == "a" * 20
    assert pages_held(llm) == 0


def test_a_request_that_outgrows_its_lexer_spoils_no_other_with_that_grammar(on_cpu, monkeypatch):
    monkeypatch.setattr(llguidance, "LLParserLimits", functools.partial(llguidance.LLParserLimits, max_lexer_states=60))
    short, long = (greedy(200, regex="a{9}|b{150}", logit_bias={spell(letter)[0]: 100}) for letter in "ab")
    with pytest.raises(InputError, match=r"^regex: the grammar failed"):
        on_cpu.generate("Hi", long)
    assert on_cpu.generate("Hi", short)[0].text == "a" * 9


def nested(depth, inner):
    return {"items": nested(depth - 1, inner)} if depth else inner


def chained(count, depth):
    links = {str(at): nested(depth, {"$ref": f"#/$defs/{at + 1}"}) for at in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): {}}}


def holding_itself():
    schema = {}
    schema["items"] = schema
    return schema


@pytest.mark.parametrize(
    ("settings", "cause"), [
        ({"json_schema": "{"}, "json_schema: not valid JSON"),
        ({"json_schema": {"const": {1}}}, "json_schema: not valid JSON: it holds a set"),
        ({"json_schema": {"const": "\ud800"}}, "json_schema: not valid JSON"),
        ({"json_schema": "[]"}, "json_schema: expected a JSON object or true, got a list"),
        ({"json_schema": Pet}, "json_schema: expected a dict or JSON text"),
        ({"json_schema": False}, "json_schema: no value fits"),
        ({"json_schema": {"enum": []}}, "json_schema: .*Unsatisfiable"),
        ({"json_schema": {"$ref": "#"}}, "json_schema: no token can come next"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "json_schema: .*uniqueItems"),
        ({"json_schema": {"const": "a" * 2**18}}, "json_schema: too large"),
        ({"json_schema": " " * 2**19}, "json_schema: too large"),
        ({"json_schema": {"properties": dict.fromkeys(map(str, range(1001)), True)}}, "json_schema: too large: 'prop"),
        ({"json_schema": {"pattern": "a?" * 3000}}, "json_schema: pattern: too large"),
        ({"json_schema": nested(64, {})}, "json_schema: too deep"),
        ({"json_schema": "[" * 100_000}, "json_schema: too deep"),
        ({"json_schema": holding_itself()}, "json_schema: too deep"),
        ({"json_schema": chained(900, 9)}, "json_schema: too deep: its 901 different"),
        ({"regex": "(?=a)b"}, "regex: invalid regex: look-around"),
        ({"regex": "a\\"}, "regex: it ends in a backslash"),
        ({"regex": "\ud800"}, "regex: not valid Unicode"),
        ({"regex": "a" * 5000}, "regex: too large"),
        ({"regex": re.compile("a")}, "regex: expected a string"),
        ({"regex": "a", "json_schema": {}}, "regex: expected None"),
    ]
)
def test_bad_grammars_are_refused_by_name_before_any_work(on_cpu, settings, cause):
    with pytest.raises(InputError, match=f"^{cause}"):
        on_cpu.stream("Hi", SamplingParams(**settings))


def test_the_deepest_schema_that_passes_fits_a_thread_s_stack(on_cpu):
    in_threads(lambda schema: on_cpu.generate("Hi", greedy(2, json_schema=schema)), [chained(499, 0), chained(24, 59)])


def test_a_reference_is_never_fetched(on_cpu, tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for address in (f"http://127.0.0.1:{server.getsockname()[1]}/", (tmp_path / "schema.json").as_uri()):
            with pytest.raises(InputError, match=f"^json_schema: .*{re.escape(address)}.*does not fetch"):
                on_cpu.stream("Hi", SamplingParams(json_schema={"$ref": address}))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_model_needs_a_tokenizer_for_it(tiny):
    with pytest.raises(CheckpointError, match="tokenizer"):
        LLM(tiny, "cpu").generate([5], greedy(2, regex="a"))


def test_other_requests_do_not_need_the_library(talker, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert len(LLM(talker, "cpu").generate("Hi", greedy(3, min_tokens=3, presence_penalty=1))[0].token_ids) == 3
