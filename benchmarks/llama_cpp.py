"""SmolLM2-135M on the CPU through `LLM`, against llama.cpp, at 16, 8 and 4 bits.

Needs a native build: `pip install --no-binary llama-cpp-python llama-cpp-python gguf`.

Prefill is a request for one token after a prompt of 256. Decode is the time of a request for 129
less that. Ours is whole `generate` calls. llama.cpp only evaluates given tokens, and counts with
its best of flash attention on and off, and of F16 and BF16, separately for prefill and decode.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import warploom
from benchmarks import timer
from benchmarks.gguf_files import gguf_file, llama_logits, open_llama
from benchmarks.quantization import SMOLLM2, loss, passages
from benchmarks.report import Report

PROMPT, STEPS = 256, 128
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


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--gguf", type=Path, default=Path(tempfile.gettempdir(), "warploom-gguf"))
    parser.add_argument("--rounds", type=int, default=5)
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
        for kind in kinds:
            path = gguf_file(model, tokenizer, kind, options.gguf)
            logits[kind] = llama_logits(path, [ids])
            for flash in (False, True):
                requests[kind, flash] = theirs(open_llama(path, flash_attn=flash), ids)
        for name, values in logits.items():
            if not (divergence := loss(values, exact)["KL"]) < limit:
                raise SystemExit(f"{name} is wrong at {bits} bits: KL divergence {divergence:.3g}")

        runs = {
            (name, steps): lambda request=request, steps=steps: request(steps)
            for name, request in requests.items()
            for steps in (0, STEPS)
        }
        times = timer.seconds(runs, "cpu", options.rounds, rest=0.05)
        prefill = {name: PROMPT / times[name, 0] for name in requests}
        decode = {name: STEPS / (times[name, STEPS] - times[name, 0]) for name in requests}
        for phase, speeds in (("prefill", prefill), ("decode", decode)):
            own, best = speeds.pop("warploom"), max(speeds.values())
            figures = {"warploom": own, "llama.cpp": best, "ratio": own / best}
            report.add(f"{phase}, {bits} bits", figures)


if __name__ == "__main__":
    main()
