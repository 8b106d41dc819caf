"""What each kind of quantisation costs SmolLM2-135M, against transformers in float32.

The figures are means over all positions of 8 passages of 512 tokens: the KL divergence from
float32's distribution of the next token, and how often both have the same best token. With
`--gguf`, llama.cpp's formats are measured too: see `llama_cpp.py`.

On either device, dense layers round their inputs to FP8 in every step of "fp8, fp8 activations", and in no other row.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import warploom
from benchmarks.report import Report

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 512
TOPICS = ("assignment", "execmodel", "exceptions", "function", "import", "types")
MODES = {
    "bfloat16": {},
    "int8": {"quantize": "int8"},
    "fp8": {"quantize": "fp8"},
    "fp8, fp8 activations": {"quantize": "fp8"},
    "int4": {"quantize": "int4"},
    "int4-g64": {"quantize": "int4-g64"},
    "int4-g128": {"quantize": "int4-g128"},
    "mxfp4": {"quantize": "mxfp4"},
    "fp8 cache": {"kv_dtype": "fp8"},
    "int8, fp8 cache": {"quantize": "int8", "kv_dtype": "fp8"},
}


def passages(tokenizer):
    """Two from the Apache licence, and the starts of six topics of Python's language reference."""
    licence = Path(__file__).parents[1].joinpath("LICENSE").read_text(encoding="utf-8")
    texts = [licence, licence[len(licence) // 2:], *(topics[name] for name in TOPICS)]
    return [tokenizer.encode(" ".join(text.split()[:LENGTH]))[:LENGTH] for text in texts]


def loss(logits, exact):
    """Both give a `[tokens, vocabulary]` for each passage."""
    divergences, agreements = [], []
    for actual, expected in zip(logits, exact, strict=True):
        actual, expected = actual.cpu().log_softmax(1), expected.log_softmax(1)
        divergences.append((expected.exp() * (expected - actual)).sum(1))
        agreements.append((actual.argmax(1) == expected.argmax(1)).float())
    return {
        "KL": float(torch.cat(divergences).mean()),
        "top-1": float(torch.cat(agreements).mean()),
    }


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--gguf", type=Path, help="a folder for llama.cpp's files")
    parser.add_argument("--converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py, to make those")
    arguments = parser.parse_known_args()[0]
    report = Report("quantization", __doc__, unit="nats, and shares of tokens", parents=[parser])
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    texts = passages(tokenizer)
    print(f"{sum(map(len, texts)):,} tokens")
    exact = [model(torch.tensor([ids])).logits[0] for ids in texts]
    for name, options in MODES.items():
        with mock.patch("warploom.layers.activation.prefers_fp8", return_value="fp8 activations" in name):
            llm = warploom.LLM(SMOLLM2, report.device, cache_tokens=2 * LENGTH, **options)
            report.add(name, loss(map(llm.logits, texts), exact))
    if arguments.gguf is not None:
        from benchmarks.gguf_files import gguf_file, llama_logits

        for kind in ("Q8_0", "Q4_0"):
            logits = llama_logits(gguf_file(SMOLLM2, kind, arguments.gguf, arguments.converter), texts)
            report.add(f"llama.cpp {kind}", loss(logits, exact))


if __name__ == "__main__":
    main()
