"""64 requests that decode together: plain, with penalties, and with a JSON Schema on each.

On a GPU: Llama-3.1-8B's shape with random weights, 256 tokens in and 256 out. On the CPU: a tiny shape, to try it out.
The vocabulary is made up, with a real one's mix of words, numbers and punctuation, and the schema's array is too long
to end. Decode is the time of a call for many tokens less that of a call for one. The cases take turns, and the median
counts. It first checks that the answers fit the schema, and that the penalty and the bias act.
"""

import dataclasses
import functools
import json
import random
import re
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks import engine, timer
from benchmarks.report import Report
from benchmarks.shapes import LLAMA_8B, TINY
from warploom.engine import benchmark

STREAMS, END = 64, "<|end|>"
COLOURS, EMAIL = ["red", "green", "blue"], r"^[a-z]{1,12}@[a-z]{1,12}\.com$"
FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 150},
    "email": {"type": "string", "pattern": EMAIL},
    "bio": {"type": "string", "maxLength": 200},
    "tags": {"type": "array", "items": {"enum": COLOURS}, "maxItems": 3},
}
PERSON = {"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False}
CASES = {
    "plain": {},
    "penalties": {"frequency_penalty": 0.5, "presence_penalty": 0.5},
    "schema": {"json_schema": {"type": "array", "items": PERSON, "minItems": 1000}},
}


def byte_level_tokenizer(size):
    """It has no merges: only the bytes of its tokens matter here."""
    rng, spelling = random.Random(0), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    names = dict.fromkeys([END, *sorted(pre_tokenizers.ByteLevel.alphabet())])
    alphabets = {string.ascii_lowercase: 10, "абвгдежзиклмнопрст": 5, string.digits: 3, '"{}[],:.-()\\\n': 4}
    while len(names) < size:
        letters, longest = rng.choices([*alphabets.items()], weights=(65, 20, 3, 12))[0]
        text = rng.choice(("", " ")) + "".join(rng.choices(letters, k=rng.randint(1, longest)))
        names[spelling.pre_tokenize_str(text)[0][0]] = None
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    core.add_special_tokens([END])
    core.pre_tokenizer, core.decoder = spelling, decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END)


def is_person(value):
    return (
        [*value] == [*FIELDS] and len(value["name"]) <= 40 and value["age"] in range(151)
        and re.match(EMAIL, value["email"]) and len(value["bio"]) <= 200 and {*value["tags"]} <= {*COLOURS}
    )


def check_answers(llm, prompts, params):
    for answer in llm.generate(prompts, dataclasses.replace(params, max_tokens=512, json_schema=PERSON)):
        if answer.finish_reason != "stop" or not is_person(json.loads(answer.text)):
            raise SystemExit(f"an answer does not fit its schema: {answer.text!r}")
    # The bias makes these the only choices. The penalty takes more from one with each use than sets them apart.
    settings = {"temperature": 0, "logit_bias": {1: 100, 2: 100}, "frequency_penalty": 2, "max_tokens": 32}
    for answer in llm.generate(prompts, dataclasses.replace(params, **settings)):
        if not 12 <= answer.token_ids.count(1) == 32 - answer.token_ids.count(2) <= 20:
            raise SystemExit(f"the penalty or the bias is wrong: {answer.token_ids}")


def main():
    report = Report("structured", __doc__, "tokens a second", peers=["llguidance"])
    shape, length = (LLAMA_8B, 256) if report.device == "cuda" else (TINY, 32)
    sizes = {"max_batch": STREAMS, "max_context": 1024, "cache_tokens": STREAMS * 1024}
    llm = engine.random_llm(shape, report.device, tokenizer=byte_level_tokenizer(shape.vocab_size), **sizes)
    prompts, params = benchmark.random_requests(llm, STREAMS, length, length)
    check_answers(llm, prompts, params)

    def call(settings):
        if any(len(answer.token_ids) < settings.max_tokens for answer in llm.generate(prompts, settings)):
            raise SystemExit("an answer was cut short")

    calls = {
        (case, tokens): functools.partial(call, dataclasses.replace(params, max_tokens=tokens, **settings))
        for case, settings in CASES.items()
        for tokens in (1, length)
    }
    times = timer.seconds(calls, report.device, rounds=3)
    rates = {case: STREAMS * (length - 1) / (times[case, length] - times[case, 1]) for case in CASES}
    for case, rate in rates.items():
        report.add(case, {"warploom": rate, "share": rate / rates["plain"]})


if __name__ == "__main__":
    main()
