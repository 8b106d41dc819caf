"""What an FP8 or an int4 KV cache costs two real models.

KL and top-1 are those of `quantization.py`. Recall is the share of 24 five-digit codes, spread evenly through one
prompt of about 3,300 tokens of Python's language reference, that the model gives back when asked for one.
"""

import random
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import warploom
from benchmarks.quantization import SMOLLM2, loss, passages
from benchmarks.report import Report

MODELS = {"SmolLM2-135M-Instruct": SMOLLM2, "SmolLM2-360M-Instruct": "HuggingFaceTB/SmolLM2-360M-Instruct"}
CACHES = {"bfloat16": None, "fp8": "fp8", "int4": "int4"}
ANIMALS = [
    "tiger", "horse", "eagle", "shark", "camel", "zebra", "otter", "moose", "rabbit", "donkey", "falcon", "beaver",
    "turtle", "monkey", "parrot", "salmon", "badger", "lizard", "walrus", "spider", "pigeon", "wolf", "whale", "goat"
]
WORDS_APART, CONTEXT = 95, 4608


def recall(llm):
    """The questions share the prompt's pages, so it is computed once."""
    codes = dict(zip(ANIMALS, random.Random(0).sample(range(10_000, 100_000), len(ANIMALS)), strict=True))
    words = " ".join(topics[name] for name in ("execmodel", "types")).split()
    text = "".join(
        f"The secret code of the {animal} is {code}.\n{' '.join(words[at * WORDS_APART:][:WORDS_APART])}\n"
        for at, (animal, code) in enumerate(codes.items())
    )
    prompts = [f"{text}\nThe secret code of the {animal} is" for animal in codes]
    answers = llm.generate(prompts, warploom.SamplingParams(max_tokens=7, temperature=0))
    found = sum(str(code) in answer.text for code, answer in zip(codes.values(), answers, strict=True))
    return {"recall": found / len(codes), "prompt tokens": answers[0].prompt_tokens}


@torch.no_grad()
def main():
    report = Report("kv_quantization", __doc__, unit="nats, and shares")
    for label, name in MODELS.items():
        texts = passages(AutoTokenizer.from_pretrained(name))
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        exact = [model(torch.tensor([ids]), use_cache=False).logits[0] for ids in texts]
        del model
        for cache, kv_dtype in CACHES.items():
            llm = warploom.LLM(name, report.device, "bfloat16", kv_dtype=kv_dtype, max_context=CONTEXT, max_batch=8)
            report.add(f"{label}, {cache}", loss(map(llm.logits, texts), exact) | recall(llm))


if __name__ == "__main__":
    main()
