"""Tools, reasoning and structured output through the `openai` package's helpers, checked by its own types."""

import enum
import http.client
import itertools
import json

import pydantic
import pytest

from tests.engine.call_formats import ARGUMENTS, CASES, CLOCK, WEATHER
from tests.engine.helpers import EOS, script, user
from tests.models.tiny import save_tiny
from tests.server.helpers import HEADERS, NAME, openai
from warploom import LLM, InputError
from warploom.server.settings import Settings

CASE, TOOLS = CASES["hermes"], [WEATHER, CLOCK]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
DRAWN = "<think>\nLet me see.\n</think>\n\nOn it.\n" + CASE.answer
BOTH = [("get_weather", ARGUMENTS), ("now", {})]


class Unit(enum.StrEnum):
    CELSIUS = "celsius"
    KELVIN = "kelvin"


class Reading(pydantic.BaseModel):
    unit: Unit
    value: int = pydantic.Field(ge=0, le=99)


@pytest.fixture(scope="module")
def tokenizer():
    return CASE.tokenizer()


@pytest.fixture(scope="module")
def llm(tmp_path_factory, tokenizer):
    save_tiny(folder := tmp_path_factory.mktemp("agent"), vocab_size=len(tokenizer), max_position_embeddings=2048)
    return LLM(folder, "cpu", tokenizer=tokenizer, max_batch=2)


@pytest.fixture
def endpoint(threaded, llm):
    return threaded(llm=llm)[1]


@pytest.fixture
def draw(tokenizer, monkeypatch):
    return lambda text: script(monkeypatch, [*tokenizer.encode(text, add_special_tokens=False), EOS])


def events_of(endpoint, path, body):
    """The name, if any, and the data of each."""
    blocks = endpoint.send(path, body | {"stream": True}).getresponse().read().decode().split("\n\n")[:-1]
    fields = [dict(line.split(": ", 1) for line in block.splitlines()) for block in blocks]
    return [(each.get("event"), each["data"]) for each in fields]


def test_a_chat_s_loop_of_calls_and_results(endpoint, draw, tokenizer):
    chat, call = endpoint.client.chat.completions, {"model": NAME, "messages": user("Hi"), "tools": TOOLS, "n": 2}
    draw(DRAWN)
    whole = openai.types.chat.ChatCompletion.model_validate(endpoint.ask("/v1/chat/completions", call)[1])
    *events, (_, done) = events_of(endpoint, "/v1/chat/completions", call | {"logprobs": True})
    chunks = [openai.types.chat.ChatCompletionChunk.model_validate_json(data) for _, data in events]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    for choice in (*whole.choices, *state.get_final_completion().choices):
        message = choice.message
        assert (message.reasoning, message.reasoning_content, message.content) == ("Let me see.",) * 2 + ("On it.",)
        assert [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls] == BOTH
        assert choice.finish_reason == "tool_calls"
    assert "".join(entry.token for entry in choice.logprobs.content) == DRAWN
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2 * len("<\nLet me see.\n")

    own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == 0]
    assert (own[0].delta.role, done) == ("assistant", "[DONE]")
    assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + ["tool_calls"]
    parts = [part for each in own for part in each.delta.tool_calls or () if part.index == 0]
    assert len(parts) > 1  # The arguments come in pieces, and only the first has the id and the name.
    assert [bool(part.id or part.function.name) for part in parts] == [True] + [False] * (len(parts) - 1)

    prompts = draw("Sunny.")
    results = [{"role": "tool", "tool_call_id": c.id, "content": "21 °C"} for c in message.tool_calls]
    [choice] = chat.create(model=NAME, messages=[*user("Hi"), message, *results], tools=TOOLS).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("Sunny.", None, "stop")
    shown = f"<think>Let me see.</think>On it.{CASE.answer}<|im_end|><|im_start|>tool\n<tool_response>21 °C"
    assert shown in tokenizer.decode(prompts[0])


def test_a_responses_loop_of_calls_and_results(endpoint, draw, tokenizer):
    responses, call = endpoint.client.responses, {"model": NAME, "input": "Hi", "tools": FLAT_TOOLS}
    draw(DRAWN)
    whole = openai.types.responses.Response.model_validate(endpoint.ask("/v1/responses", call)[1])
    with responses.stream(**call) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text,
                response.status) == ("Let me see.", "On it.", "completed")
        assert [(each.name, json.loads(each.arguments)) for each in calls] == BOTH

    names, data = zip(*events_of(endpoint, "/v1/responses", call), strict=True)
    events = [*map(pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_json, data)]
    assert [(event.sequence_number, event.type) for event in events] == [*enumerate(names)]

    def item(text, has_part=True):
        inner = [f"{text}.delta", f"{text}.done"]
        return [
            "output_item.added", *(["content_part.added", *inner, "content_part.done"] if has_part else inner),
            "output_item.done"
        ]

    order = [*item("reasoning_text"), *item("output_text"), *item("function_call_arguments", has_part=False) * 2]
    assert [name for name, _ in itertools.groupby(names)
            ] == [f"response.{n}" for n in ("created", "in_progress", *order, "completed")]
    pieces = [event.delta for event in events if event.type.endswith("delta") and event.output_index == 2]
    assert json.loads("".join(pieces)) == ARGUMENTS

    prompts = draw("Sunny.")
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "21 °C"} for each in calls]
    items = [{"role": "developer", "content": "Be kind."}, *user("Hi"), *streamed.output, *results]
    assert responses.create(**call | {"input": items}, instructions="Be brief.").output_text == "Sunny."
    shown = "system\nBe brief.\n\nBe kind.<|im_end|><|im_start|>user\nHi<|im_end|><|im_start|>assistant\n"
    assert f"{shown}<think>Let me see.</think>On it.{CASE.answer}<|im_end|>" in tokenizer.decode(prompts[0])
    cut = responses.create(**call, max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "Sun")


def test_the_helpers_parse_what_random_weights_write(endpoint):
    chat, responses = endpoint.client.chat.completions, endpoint.client.responses
    asked = {"model": NAME, "messages": user("Hi"), "reasoning_effort": "none"}
    message = chat.parse(**asked, response_format=Reading).choices[0].message
    assert isinstance(message.parsed, Reading)
    asked |= {"messages": [*user("Hi"), message, *user("Again")], "tools": [openai.pydantic_function_tool(Reading)]}
    with chat.stream(**asked, tool_choice="required", parallel_tool_calls=False) as stream:
        [done] = [event for event in stream if event.type == "tool_calls.function.arguments.done"]
    assert isinstance(done.parsed_arguments, Reading)

    asked = {"model": NAME, "input": "Hi", "reasoning": {"effort": "none"}}
    assert isinstance(responses.parse(**asked, text_format=Reading).output_parsed, Reading)
    choice = {"type": "function", "name": "Reading"}
    [call] = responses.parse(**asked, tools=[openai.pydantic_function_tool(Reading)], tool_choice=choice).output
    assert isinstance(call.parsed_arguments, Reading)


def test_a_grammar_that_fails_ends_its_stream_with_an_error(endpoint, draw):
    draw('{"a": oops}')
    *_, (name,
         data) = events_of(endpoint, "/v1/responses", {"input": "Hi", "text": {"format": {"type": "json_object"}}})
    event = openai.types.responses.ResponseFailedEvent.model_validate_json(data)
    assert (name, "the grammar failed" in event.response.error.message) == ("response.failed", True)
    assert endpoint.client.responses.create(model=NAME, input="Hi").output_text == '{"a": oops}'


def test_a_browser_is_let_in_only_from_an_allowed_origin(threaded, endpoint, llm):
    def preflight(server, origin):
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        server.callback(connection.close)
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        connection.request("OPTIONS", "/v1/chat/completions", headers={"Origin": origin, **asked})
        return connection.getresponse().getheader("Access-Control-Allow-Origin")

    page = "http://localhost:3000"
    allowing = threaded(llm=llm, origins=(page,))[1]
    assert [preflight(endpoint, page), preflight(allowing, page), preflight(allowing, f"{page}0")] == [None, page, None]
    for headers, status in ((HEADERS, 200), ({}, 401)):  # The key is still needed, and the page may read why.
        response = allowing.send("/v1/models", None, headers | {"Origin": page}).getresponse()
        assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (status, page)
    with pytest.raises(InputError, match="--allow-origin: expected"):
        Settings(NAME, origins=(f"{page}/",))
