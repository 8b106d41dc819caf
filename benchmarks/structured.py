"""64 requests that decode together: plain, with penalties, and with a JSON Schema on each. Beside vLLM, if installed.

On a GPU: Llama-3.1-8B's shape with random weights, 256 tokens in and 256 out, at a temperature of 0.7. On the CPU: a
tiny shape, to try it out. The vocabulary is made up, with a real one's mix of words, numbers and punctuation, and the
schema's array is too long to end. Decode is the time of a call for many tokens less that of a call for one. The cases
take turns, and the median counts. It first checks that the answers fit the schema, and that our penalty and bias act.
"""

import functools
import importlib.util
import json
import random
import re
import string
import tempfile

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks import engine, timer
from benchmarks.report import Report
from benchmarks.shapes import LLAMA_8B, TINY
from warploom import SamplingParams
from warploom.engine import benchmark

STREAMS, CONTEXT, END = 64, 1024, "<|end|>"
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
    "schema": {"json_schema": {"type": "array", "items": PERSON, "minItems": 100}},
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


def ours(llm):
    """A function from prompts and settings to each answer's ids."""
    def generate(prompts, **settings):
        return [answer.token_ids for answer in llm.generate(prompts, SamplingParams(**settings))]

    return generate


def theirs(shape, tokenizer):
    """The same by vLLM, with its default choice of a grammar library, and with no text to make."""
    import vllm
    from vllm.sampling_params import StructuredOutputsParams

    with tempfile.TemporaryDirectory() as folder:
        settings = {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "eos_token_id": tokenizer.eos_token_id}
        type(shape)(**shape.to_diff_dict() | settings).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        llm = vllm.LLM(
            folder, load_format="dummy", max_model_len=CONTEXT, max_num_seqs=STREAMS, enable_prefix_caching=False,
            gpu_memory_utilization=0.02, kv_cache_memory_bytes=10 * 2**30,
            compilation_config={"cudagraph_capture_sizes": [1, STREAMS]}
        )
        llm.generate("a", vllm.SamplingParams(structured_outputs=StructuredOutputsParams(json=PERSON)))  # Reads it.

    def generate(prompts, json_schema=None, **settings):
        grammar = json_schema and StructuredOutputsParams(json=json_schema)
        params = vllm.SamplingParams(structured_outputs=grammar, detokenize=False, **settings)
        answers = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        return [[*answer.outputs[0].token_ids] for answer in answers]

    return generate


def check_answers(name, generate, prompts, tokenizer):
    """vLLM allows any amount of white space, in which random weights may use up an answer.

    It also lets some bytes through that are not UTF-8, and those decode to more characters than it counted.
    """
    answers = generate(prompts, max_tokens=512, json_schema=PERSON)
    whole = [ids[:-1] for ids in answers if ids[-1] == tokenizer.eos_token_id]
    if len(whole) < (len(answers) if name == "warploom" else 1):
        raise SystemExit(f"{name}: only {len(whole)} answers reached the end of their schema")
    for text in tokenizer.batch_decode(whole):
        if not is_person(json.loads(text if name == "warploom" else text.replace("\N{REPLACEMENT CHARACTER}", ""))):
            raise SystemExit(f"{name}: an answer does not fit its schema: {text!r}")


def check_penalty(generate, prompts):
    """The bias makes these the only choices. The penalty takes more from one with each use than sets them apart."""
    for ids in generate(prompts, temperature=0, logit_bias={1: 100, 2: 100}, frequency_penalty=2, max_tokens=32):
        if not 12 <= ids.count(1) == 32 - ids.count(2) <= 20:
            raise SystemExit(f"the penalty or the bias is wrong: {ids}")


def rates(generate, prompts, device):
    """Tokens a second, by case."""
    def call(tokens, settings):
        if any(len(ids) < tokens for ids in generate(prompts, max_tokens=tokens, temperature=0.7, **settings)):
            raise SystemExit("an answer was cut short")

    length = len(prompts[0])
    calls = {
        (case, tokens): functools.partial(call, tokens, settings | {"ignore_eos": "json_schema" not in settings})
        for case, settings in CASES.items()
        for tokens in (1, length)
    }
    times = timer.seconds(calls, device, rounds=3)
    return {case: STREAMS * (length - 1) / (times[case, length] - times[case, 1]) for case in CASES}


def main():
    report = Report("structured", __doc__, "tokens a second", peers=["llguidance", "vllm", "xgrammar"])
    shape, length = (LLAMA_8B, 256) if report.device == "cuda" else (TINY, 32)
    tokenizer, sizes = byte_level_tokenizer(shape.vocab_size), {"max_batch": STREAMS, "max_context": CONTEXT}
    llm = engine.random_llm(shape, report.device, tokenizer=tokenizer, cache_tokens=STREAMS * CONTEXT, **sizes)
    prompts, engines = benchmark.random_requests(llm, STREAMS, length, length)[0], {"warploom": lambda: ours(llm)}
    check_penalty(ours(llm), prompts)
    if report.device == "cuda" and importlib.util.find_spec("vllm"):
        engines["vllm"] = lambda: theirs(shape, tokenizer)
    for name, start in engines.items():
        check_answers(name, generate := start(), prompts, tokenizer)
        for case, rate in (found := rates(generate, prompts, report.device)).items():
            report.add(case, {name: rate, f"{name} share": rate / found["plain"]})


if __name__ == "__main__":
    main()
