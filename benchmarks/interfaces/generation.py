"""The engine's features. An interface takes a `Job`, and gives each request's text, or else its call's arguments.

A job's requests differ only in their seeds, and the prefix cache is off, so each computes its prompt.
"""

import functools
import gc
import io
import itertools
import json
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest import mock

from transformers import LlamaConfig
from typer.main import get_command

from benchmarks import engine, server, stream_client, structured, timer
from benchmarks.side_by_side import chat_models, models
from benchmarks.soak_requests import Reply
from warploom import LLM, InferenceEngine, SamplingParams, cli
from warploom.engine.text.chat_options import ChatOptions

SHAPES = {
    "cuda": {"vocab_size": 100_003, "hidden_size": 1792, "intermediate_size": 4992, "num_hidden_layers": 13},
    "cpu": {"vocab_size": 50_257, "hidden_size": 640, "intermediate_size": 1664, "num_hidden_layers": 7},
}
HEADS = {"cuda": 14, "cpu": 10}
# Requests, and the tokens of each one's question and answer.
SIZES = {"cuda": ((1, 23, 47), (37, 181, 47)), "cpu": ((1, 23, 29), (7, 23, 29))}
CONTEXT, ROUNDS = 1536, 3
_get_command = functools.cache(get_command)

TOOL = {"type": "function", "function": {"name": "add", "description": "Adds one.", "parameters": structured.PERSON}}
PLAIN, TO_THE_END = {"temperature": 0.7, "top_p": 1.0, "ignore_eos": True}, {"max_tokens": 512, "ignore_eos": False}
FEATURES = {
    "plain": {},
    "greedy": {"temperature": 0},
    "top-k, top-p, min-p": {"top_k": 37, "top_p": 0.83, "min_p": 0.03},
    "penalties, bias": {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "logit_bias": {7: 1.5}},
    "logprobs": {"logprobs": 7},
    "prompt_logprobs": {"prompt_logprobs": 3},
    "stop strings": {"stop": ["never this", "nor that"]},
    "regex": {"regex": "[a-z ]{151}", **TO_THE_END},
    "schema": {"json_schema": structured.PERSON, **TO_THE_END},
    "tools": {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "add"}}, **TO_THE_END},
}
OPTIONS = {f"{form} weights": {"quantize": form} for form in ("int8", "int4", "mxfp4", "fp8")}
OPTIONS |= {f"{form} cache": {"kv_dtype": form} for form in ("fp8", "int4")}
OPTIONS["lookup drafts"] = {"draft": "lookup"}


class Job(NamedTuple):
    llm: LLM
    requests: int
    messages: list
    ids: list  # Of the messages.
    settings: dict
    chat_options: dict

    @classmethod
    def of(cls, llm, size, feature):
        requests, question, answer = size
        settings = PLAIN | {"max_tokens": answer} | feature
        chat_options = {name: settings.pop(name) for name in ("tools", "tool_choice") if name in settings}
        messages = [{"role": "user", "content": "x" * question}]
        ids = llm.tokenizer.encode_chat(messages, ChatOptions(**chat_options))
        return cls(llm, requests, messages, ids, settings, chat_options)

    @property
    def params(self):
        return [SamplingParams(seed=seed, **self.settings) for seed in range(self.requests)]


@functools.cache
def checkpoint(device, folder):
    """The path of a random model that can chat. In its folder `shallow` are its first two layers."""
    shape = LlamaConfig(**SHAPES[device], num_attention_heads=HEADS[device], num_key_value_heads=2)
    model, marks = models.Model(f"interfaces-{device}", shape, 0), ["<tool_call>", "</tool_call>"]
    tokenizer = structured.byte_level_tokenizer(shape.vocab_size - 4)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.add_tokens(marks)
    tokenizer.chat_template = chat_models.TEMPLATE
    model.settings.update(eos_token_id=tokenizer.eos_token_id, max_position_embeddings=CONTEXT)
    models.write(model, folder, device)
    for each in (model, model.shallow()):
        tokenizer.save_pretrained(folder / each.checkpoint)
    return folder / model.checkpoint


def load(report, options, **own):
    gc.collect()  # The model before may still hold its memory.
    requests = SIZES[report.device][-1][0]
    limits = {"max_batch": requests, "cache_tokens": requests * CONTEXT, "prefix_cache": False, "draft": None}
    llm = LLM(checkpoint(report.device, options.checkpoints), report.device, **limits | own)
    engine.check_steps(llm)
    return llm


def text_of(answer):
    return answer.tool_calls[0].arguments if answer.tool_calls else answer.text


def generate(job):
    return [*map(text_of, job.llm.generate([job.ids] * job.requests, job.params))]


def chat(job, streams=False):
    def ask(params):
        if streams:
            return "".join(map(text_of, job.llm.stream(job.messages, params, **job.chat_options)))
        return text_of(job.llm.chat(job.messages, params, **job.chat_options))

    with ThreadPoolExecutor(job.requests) as threads:
        return [*(threads.map if job.requests > 1 else map)(ask, job.params)]


def command_line(job, command, stdin):
    """What the command prints."""
    loaded = mock.patch.multiple("warploom.cli.text", load=lambda **_: job.llm, warm_up=lambda *_: None)
    streams = {"stdin": io.TextIOWrapper(io.BytesIO(stdin.encode())), "stdout": io.StringIO(), "stderr": io.StringIO()}
    with loaded, mock.patch("warploom.cli.prompt_file.warm_up"), mock.patch.multiple("sys", **streams):
        _get_command(cli.app).main(command, standalone_mode=False)
    return streams["stdout"].getvalue()


def cli_prompt(job, command):
    question = job.messages[0]["content"]
    flags = [f"--{name.replace('_', '-')}={job.settings[name]}" for name in ("max_tokens", "temperature", "top_p")]
    flags += [question, "--ignore-eos"] if command == "generate" else []
    return [command_line(job, [command, "--seed=0", *flags], question)]


def cli_file(job):
    entry = {"messages": job.messages, **job.settings, **job.chat_options}
    lines = "\n".join(json.dumps(entry | {"seed": seed}) for seed in range(job.requests))
    records = map(json.loads, command_line(job, ["generate", "--input", "-"], lines).split("\n")[:-1])
    records = sorted(records, key=lambda record: record["line"])
    return [
        each["tool_calls"][0]["function"]["arguments"] if "tool_calls" in each else each["text"] for each in records
    ]


class Client:
    """Posts to a route. `seconds` has each call's time, without the start of the client's process."""
    def __init__(self, port, route, **extra):
        self.port, self.route, self.extra, self.seconds = port, route, extra, []

    def __call__(self, job):
        body = job.settings | job.chat_options | self.extra
        if schema := body.pop("json_schema", None):
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        if self.route == "completions":
            body["prompt"] = job.ids
        elif self.route == "responses":
            body |= {"input": job.messages, "max_output_tokens": body.pop("max_tokens")}
        else:
            body["messages"] = job.messages
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]} if "logprobs" in body else {}
        seeds = range(job.requests // body.get("n", 1))
        posts = [[stream_client.Post(f"/v1/{self.route}", body | {"seed": seed})] for seed in seeds]
        replies = [reply for (reply,) in stream_client.post_all(self.port, posts, timeout=60)]
        self.seconds.append(max(reads[-1][0] for _, reads in replies))
        replies = [Reply.of(reads) for _, reads in replies]
        if self.route == "responses":
            return [reply.last()["output"][0]["content"][0]["text"] for reply in replies]
        choices = (reply.choice(index) for reply in replies for index in range(body.get("n", 1)))
        return [calls[0][1] if calls else text for text, calls, _ in choices]


def check_texts(name, job, texts, expected):
    """Other batches round otherwise, so in 16 bits some answers part ways."""
    if regex := job.settings.get("regex"):
        is_right = all(re.fullmatch(regex, text) for text in texts)
    elif job.chat_options or "json_schema" in job.settings:
        is_right = all(structured.is_person(json.loads(text)) for text in texts)
    else:
        is_right = statistics.mean(a.strip()[:8] == b.strip()[:8] for a, b in zip(texts, expected, strict=True)) >= 0.5
    if not is_right or len(texts) != job.requests:
        raise SystemExit(f"{name} is wrong: expected answers such as {expected[0]!r:.80}, got {texts[0]!r:.80}")


def shares(job, interfaces, plain_llm=None):
    answers = job.llm.generate([job.ids] * job.requests, job.params)
    for name, length in (("logprobs", len(answers[0].token_ids)), ("prompt_logprobs", len(job.ids))):
        if name in job.settings and len(getattr(answers[0], name)) != length:
            raise SystemExit(f"{name} is wrong: expected one for each of {length} tokens")
    for name, interface in interfaces.items():
        check_texts(name, job, interface(job), [*map(text_of, answers)])
    params = [SamplingParams(max_tokens=len(each.token_ids), seed=0, **PLAIN) for each in answers]

    def plain():
        return [each.text for each in (plain_llm or job.llm).generate([[*job.ids]] * job.requests, params)]

    calls = {name: partial(interface, job) for name, interface in interfaces.items()}
    times = timer.seconds(calls | {"plain": plain}, job.llm.device.type, ROUNDS)
    for name, interface in interfaces.items():
        if isinstance(interface, Client):
            times[name] = statistics.median(interface.seconds[-ROUNDS:])
    return {name: times["plain"] / times[name] for name in interfaces} | {"plain ms": 1e3 * times["plain"]}


def feature_rows(llm, interfaces):
    """`interfaces` gives those that take a feature, from its name and the count of requests."""
    structured.check_penalty(structured.ours(llm), [engine.PROMPT])
    llm.core.capture_graphs()
    gc.freeze()  # As `warploom serve` does.
    for (name, feature), size in itertools.product(FEATURES.items(), SIZES[llm.device.type]):
        yield f"{name}, batch {size[0]}", partial(shares, Job.of(llm, size, feature), interfaces(name, size[0]))
    gc.unfreeze()


def llm_rows(report, options):
    interfaces = {"generate": generate, "chat": chat, "stream": partial(chat, streams=True)}
    return feature_rows(load(report, options), lambda *_: interfaces)


def cli_rows(report, options):
    def interfaces(feature, requests):
        commands = ("generate", "chat") if (feature, requests) == ("plain", 1) else ()
        return {"--input": cli_file} | {command: partial(cli_prompt, command=command) for command in commands}

    return feature_rows(load(report, options), interfaces)


def server_rows(report, options):
    def interfaces(feature, requests):
        route, streams = "chat/completions", feature != "prompt_logprobs"
        clients = {"whole": Client(port, route if feature == "tools" else "completions")}
        clients |= {"chat stream": Client(port, route, **stream_client.STREAMING)} if streams else {}
        others = {"chat, n": Client(port, route, n=requests), "responses": Client(port, "responses")}
        return clients | (others if feature == "plain" else {})

    with server.serving(llm := load(report, options)) as port:
        yield from feature_rows(llm, interfaces)


def option_rows(report, options):
    def measure(name, size):
        if name not in loaded:
            loaded.clear()
            loaded[name] = load(report, options, **cases[name])
        job = Job.of(loaded[name], size, {})
        if not {"quantize", "kv_dtype"} & {*cases[name]}:
            check_texts(name, job, generate(job), generate(job._replace(llm=plain)))
        return shares(job, {"generate": generate}, plain)

    plain, loaded = load(report, options), {}
    cases = OPTIONS | {"draft model": {"draft": checkpoint(report.device, options.checkpoints) / "shallow"}}
    for name, size in itertools.product(cases, SIZES[report.device]):
        yield f"{name}, batch {size[0]}", partial(measure, name, size)


def inference_engine_rows(report, options):
    def next_tokens(job, **settings):
        ids = [stepper.next_token([*job.ids], **settings)]
        for _ in range(job.settings["max_tokens"] - 1):
            ids.append(stepper.next_token(ids[-1], **settings))
        return ids

    def measure(job):
        """Its draws take no seed, so it is checked with greedy ones."""
        ids = next_tokens(job, temperature=0, repetition_penalty=1)
        if ids[:2] != (expected := llm.generate(job.ids, job.params)[0].token_ids)[:2]:
            raise SystemExit(f"next_token is wrong: expected {expected[:8]}, got {ids[:8]}")
        params = SamplingParams(max_tokens=job.settings["max_tokens"], **PLAIN)
        calls = {"next_token": partial(next_tokens, job), "plain": lambda: llm.generate([*job.ids], params)}
        times = timer.seconds(calls, report.device, ROUNDS)
        return {"next_token": times["plain"] / times["next_token"], "plain ms": 1e3 * times["plain"]}

    llm, stepper = load(report, options), InferenceEngine(report.device)
    stepper.load(checkpoint(report.device, options.checkpoints))
    for size in ((1, 23, 47), (1, 1009, 211)):
        job = Job.of(llm, size, FEATURES["greedy"])
        yield f"{len(job.ids)} tokens in, {size[2]} out", partial(measure, job)


PARTS = {
    "llm": llm_rows, "options": option_rows, "inference_engine": inference_engine_rows, "cli": cli_rows,
    "server": server_rows
}
