"""SmolLM2-135M on the CPU through `LLM`, against llama.cpp, at 16, 8 and 4 bits.

Needs a native build: `pip install --no-binary llama-cpp-python llama-cpp-python gguf`.

Prefill is a request for one token after a prompt of 256. Decode is the time of a request for 129
less that. Ours is whole `generate` calls. llama.cpp only evaluates given tokens, and counts with
its best of flash attention on and off, and of F16 and BF16, separately for prefill and decode.

Batches of 4 and 16 requests decode for 32 steps after their prompts, which are not timed. llama.cpp
also counts with the better of one KV cache for all requests and one for each.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from pathlib import Path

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
# Our format, theirs, and the KL divergence from float32 past which a contender counts as wrong.
WIDTHS = {
    16: (None, ["F16", "BF16"], 0.01),
    8: ("int8", ["Q8_0"], 0.02),
    4: ("int4", ["Q4_0"], 0.6),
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


def their_batch(sequences, texts):
    """The seconds of a step. Each text is a prompt that has been evaluated, and then the tokens to evaluate."""
    sequences.rewind(PROMPT)
    start = time.perf_counter()
    for at in range(PROMPT, PROMPT + BATCH_STEPS):
        sequences.evaluate({sequence: ids[at:at + 1] for sequence, ids in enumerate(texts)}, at)
    return (time.perf_counter() - start) / BATCH_STEPS


def check_our_batch(llm, texts):
    """Each request's best tokens after a step of the whole batch, against one pass over its text alone."""
    prompts = [ids[:PROMPT] for ids in texts]
    params = warploom.SamplingParams(max_tokens=2 + len(texts), temperature=0, logprobs=4, ignore_eos=True)
    answers = llm.generate(prompts, params)
    for prompt, answer in zip(prompts, answers, strict=True):
        expected, best = llm.logits(prompt + answer.token_ids[:-1])[-1].softmax(0), answer.logprobs[-1]
        check("a batch", torch.tensor([*best.values()]).exp(), expected[[*best]], 0.25)


def batched_decode(llm, llamas, model, texts, limit, rounds):
    """Tokens a second, by contender."""
    check_our_batch(llm, texts)
    exact, prompts = model(torch.tensor(texts), logits_to_keep=1).logits[:, 0], [ids[:PROMPT] for ids in texts]
    runs = {"warploom": lambda: step_seconds(Batch(llm), prompts, STEPS, BATCH_STEPS)}
    for (name, llama), unified in itertools.product(llamas.items(), (False, True)):
        sequences = Sequences(llama, len(texts), 2 * PROMPT, unified)
        for sequence, prompt in enumerate(prompts):
            sequences.evaluate({sequence: prompt}, 0)
        runs[name, unified] = functools.partial(their_batch, sequences, texts)
        runs[name, unified]()
        check_divergence(f"{name} in a batch", [sequences.logits(len(texts))], [exact], limit)
    times = [[run() for run in runs.values()] for _ in range(rounds)]
    return {name: len(texts) / statistics.median(each) for name, *each in zip(runs, *times, strict=True)}


def check_divergence(what, logits, exact, limit):
    if not (divergence := loss(logits, exact)["KL"]) < limit:
        raise SystemExit(f"{what} is wrong: KL divergence {divergence:.3g}")


def add(report, case, speeds):
    own, best = speeds.pop("warploom"), max(speeds.values())
    report.add(case, {"warploom": own, "llama.cpp": best, "ratio": own / best})


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--gguf", type=Path, default=Path(tempfile.gettempdir(), "warploom-gguf"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", nargs="*", type=int, default=[4, 16])
    options = parser.parse_known_args()[0]
    report = Report("llama_cpp", __doc__, unit="tokens a second", parents=[parser])
    if report.device != "cpu":
        raise SystemExit("this is a benchmark of the CPU: pass --device cpu")
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    ids = passages(tokenizer)[0]
    exact = [model(torch.tensor([ids])).logits[0]]

    for bits, (format, kinds, limit) in WIDTHS.items():
        llm = warploom.LLM(SMOLLM2, "cpu", quantize=format, prefix_cache=False)
        requests, logits = {"warploom": ours(llm, ids)}, {"warploom": [llm.logits(ids)]}
        llamas = {}
        for kind in kinds:
            path = gguf_file(model, tokenizer, kind, options.gguf)
            logits[kind] = llama_logits(path, [ids])
            for flash in (False, True):
                llamas[kind, flash] = open_llama(path, flash_attn=flash)
                requests[kind, flash] = theirs(llamas[kind, flash], ids)
        for name, values in logits.items():
            check_divergence(f"{name} at {bits} bits", values, exact, limit)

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
            speeds = batched_decode(llm, llamas, model, texts, limit, options.rounds)
            add(report, f"decode, {batch} requests, {bits} bits", speeds)


if __name__ == "__main__":
    main()
