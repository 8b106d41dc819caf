"""Released models on the CPU through `LLM`, against llama.cpp, at 16, 8 and 4 bits.

Needs a native build: `pip install --no-binary llama-cpp-python llama-cpp-python sentencepiece`. The first run also
needs `--converter`, which is `vendor/llama.cpp/convert_hf_to_gguf.py` in that package's source archive.

By default the model is SmolLM2-135M. Prefill is a request for one token after a prompt of 256. Decode is the time of a
request for 129 less that. Ours is whole `generate` calls. llama.cpp only evaluates given tokens, and counts with
its best of flash attention on and off, and of F16 and BF16, separately for prefill and decode.

Batches of 4 and 16 requests decode for 32 steps after their prompts, which are not timed. llama.cpp
also counts with the better of one KV cache for all requests and one for each.

With `--model`, larger models decode one request in that way, for 16 steps after 32 tokens, into `llama_cpp_models`.
Their 16 bits are BF16, as released.
"""

import argparse
import functools
import gc
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import warploom
from benchmarks import timer
from benchmarks.gguf_files import Sequences, gguf_file, llama_logits, open_llama
from benchmarks.quantization import SMOLLM2, loss, passages
from benchmarks.report import Report, check
from benchmarks.side_by_side.warploom_engine import Batch
from benchmarks.side_by_side.worker import step_seconds

PROMPT, STEPS, BATCH_STEPS = 256, 128, 32
SHORT_PROMPT, SHORT_STEPS = 32, 16
WIDTHS = {16: (None, "BF16"), 8: ("int8", "Q8_0"), 4: ("int4", "Q4_0")}  # Our format, and theirs.


class Model(NamedTuple):
    name: str  # On the hub.
    limits: dict  # By bits, the KL divergence from float32 past which a contender counts as wrong.
    tries_f16: bool = False  # Beside BF16.


SMALLEST = Model(SMOLLM2, {16: 0.01, 8: 0.02, 4: 0.6}, tries_f16=True)
# Rounding the weights costs each model its own amount: in 8 and 4 bits, granite loses up to 0.04 and 1.1 in either
# engine, and SmolLM3 0.017 and 0.9.
MODELS = {
    "granite": Model("ibm-granite/granite-4.0-350m", {16: 0.01, 8: 0.06, 4: 1.6}),
    "olmo": Model("allenai/OLMo-2-0425-1B-Instruct", SMALLEST.limits),
    "smollm3": Model("HuggingFaceTB/SmolLM3-3B", {16: 0.01, 8: 0.03, 4: 1.4}),
}


def ours(llm, ids):
    def request(steps):
        params = warploom.SamplingParams(max_tokens=1 + steps, temperature=0, repetition_penalty=1, ignore_eos=True)
        llm.generate([ids[:PROMPT]], params)

    return request


def theirs(llama, ids):
    def request(steps):
        llama.reset()
        llama.eval(ids[:PROMPT])
        for token in ids[PROMPT:PROMPT + steps]:
            llama.eval([token])

    return request


def their_batch(sequences, texts, length):
    """The seconds of a step. Each text has been evaluated up to `length`, and then has the tokens to evaluate."""
    sequences.rewind(length)
    start = time.perf_counter()
    for at in range(length, len(texts[0])):
        sequences.evaluate({sequence: ids[at:at + 1] for sequence, ids in enumerate(texts)}, at)
    return (time.perf_counter() - start) / (len(texts[0]) - length)


def check_our_batch(llm, prompts):
    """Each request's best tokens after a step of the whole batch, against one pass over its text alone."""
    params = warploom.SamplingParams(max_tokens=2 + len(prompts), temperature=0, logprobs=4, ignore_eos=True)
    answers = llm.generate(prompts, params)
    for prompt, answer in zip(prompts, answers, strict=True):
        expected, best = llm.logits(prompt + answer.token_ids[:-1])[-1].softmax(0), answer.logprobs[-1]
        check("a batch", torch.tensor([*best.values()]).exp(), expected[[*best]], 0.25)


def batched_decode(llm, llamas, texts, length, exact, limit, rounds):
    """Tokens a second, by contender, after prompts of this length. `exact` has the logits after each whole text."""
    prompts, steps = [ids[:length] for ids in texts], len(texts[0]) - length
    check_our_batch(llm, prompts)
    runs = {"warploom": lambda: step_seconds(Batch(llm), prompts, STEPS, steps)}
    for name in itertools.product(llamas, (False, True), (False, True)[:len(texts)]):
        kind, flash, unified = name
        sequences = Sequences(llamas[kind], len(texts), 2 * PROMPT, flash, unified)
        for sequence, prompt in enumerate(prompts):
            sequences.evaluate({sequence: prompt}, 0)
        runs[name] = functools.partial(their_batch, sequences, texts, length)
        runs[name]()
        check_divergence(f"{name} in a batch", [sequences.logits(len(texts))], [exact], limit)
    times = [[run() for run in runs.values()] for _ in range(rounds)]
    return {name: len(texts) / statistics.median(each) for name, *each in zip(runs, *times, strict=True)}


def check_divergence(what, logits, exact, limit):
    if not (divergence := loss(logits, exact)["KL"]) < limit:
        raise SystemExit(f"{what} is wrong: KL divergence {divergence:.3g}")


def add(report, case, speeds):
    own, best = speeds.pop("warploom"), max(speeds.values())
    report.add(case, {"warploom": own, "llama.cpp": best, "ratio": own / best})


def exact_logits(name, texts, last):
    """In float32, of so many last positions. Layers are widened one at a time, to save memory."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    for module in model.lm_head, *(each for each in model.model.children() if each is not model.model.layers):
        module.float()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda layer, _: layer.float() and None)
        layer.register_forward_hook(lambda layer, *_: layer.bfloat16() and None)
    return model(torch.tensor(texts), logits_to_keep=last, use_cache=False).logits


def contenders(model, bits, ids, exact, options):
    """Our `LLM`, and llama.cpp's models by kind. Their logits for `ids` have been checked."""
    (format, theirs), limit = WIDTHS[bits], model.limits[bits]
    llm = warploom.LLM(model.name, "cpu", quantize=format, prefix_cache=False, draft=None)
    check_divergence(f"warploom at {bits} bits", [llm.logits(ids)], exact, limit)
    llamas = {}
    for kind in ["F16"] * (model.tries_f16 and bits == 16) + [theirs]:
        path = gguf_file(model.name, kind, options.gguf, options.converter)
        check_divergence(kind, llama_logits(path, [ids]), exact, limit)
        llamas[kind] = open_llama(path, use_mmap=False)
    return llm, llamas


def race_smollm2(report, options):
    ids = passages(AutoTokenizer.from_pretrained(SMOLLM2))[0]
    exact = exact_logits(SMOLLM2, [ids], len(ids))
    for bits in options.bits:
        llm, llamas = contenders(SMALLEST, bits, ids, exact, options)
        requests = {"warploom": ours(llm, ids)}
        for (kind, llama), flash in itertools.product(llamas.items(), (False, True)):
            requests[kind, flash] = theirs(open_llama(llama.model_path, flash_attn=flash), ids)
        runs = {
            (name, steps): lambda request=request, steps=steps: request(steps)
            for name, request in requests.items()
            for steps in (0, STEPS)
        }
        times = timer.seconds(runs, "cpu", options.rounds, rest=0.05)
        prefill = {name: PROMPT / times[name, 0] for name in requests}
        decode = {name: STEPS / (times[name, STEPS] - times[name, 0]) for name in requests}
        add(report, f"prefill, {bits} bits", prefill)
        add(report, f"decode, {bits} bits", decode)
        for batch in options.batches:
            texts = [(ids * 2)[at:at + PROMPT + BATCH_STEPS] for at in range(batch)]
            last = exact_logits(SMOLLM2, texts, 1)[:, 0]
            speeds = batched_decode(llm, llamas, texts, PROMPT, last, SMALLEST.limits[bits], options.rounds)
            add(report, f"decode, {batch} requests, {bits} bits", speeds)


def race_decode(report, model, options):
    ids = passages(AutoTokenizer.from_pretrained(model.name))[0][:SHORT_PROMPT + SHORT_STEPS]
    exact = exact_logits(model.name, [ids], len(ids))
    for bits in options.bits:
        pair = contenders(model, bits, ids, exact, options)
        speeds = batched_decode(*pair, [ids], SHORT_PROMPT, exact[:, -1], model.limits[bits], options.rounds)
        add(report, f"{model.name.partition('/')[2]}, {bits} bits", speeds)
        del pair
        gc.collect()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=[])
    parser.add_argument("--bits", nargs="+", type=int, choices=WIDTHS, default=[*WIDTHS])
    parser.add_argument("--gguf", type=Path, default=Path(tempfile.gettempdir(), "warploom-gguf"))
    parser.add_argument("--converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", nargs="*", type=int, default=[4, 16], help="Of SmolLM2")
    options = parser.parse_known_args()[0]
    report = Report("llama_cpp" + "_models" * bool(options.model), __doc__, unit="tokens a second", parents=[parser])
    if report.device != "cpu":
        raise SystemExit("this is a benchmark of the CPU: pass --device cpu")
    for model in options.model:
        race_decode(report, MODELS[model], options)
    if not options.model:
        race_smollm2(report, options)


if __name__ == "__main__":
    main()
