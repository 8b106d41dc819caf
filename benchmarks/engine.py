"""One sequence through `LLM`, against transformers.

On the CPU: SmolLM2-135M in bf16, against transformers in float32. On a GPU: XingLing's shape with
random bf16 weights, against transformers compiled, with a static cache, in a CUDA graph.

Decode is the time of a request for 129 tokens less that of a request for one, after a prompt of
256. Ours samples with a penalty, a temperature and top-p; the peer only takes the best token.
"""

import gc
import subprocess
import sys
import tempfile

import psutil
import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, StaticCache

import warploom
from benchmarks import timer
from benchmarks.report import Report, check

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
XINGLING = LlamaConfig(
    vocab_size=151_669, hidden_size=1536, intermediate_size=4096, num_hidden_layers=16,
    num_attention_heads=24, max_position_embeddings=768, attention_bias=True, mlp_bias=True,
    tie_word_embeddings=True,
)  # fmt: skip
PROMPT, STEPS = list(range(1000, 1256)), 128


def ours(llm):
    def request(steps):
        params = warploom.SamplingParams(
            max_tokens=1 + steps, temperature=0.7, top_p=0.9, repetition_penalty=1.1,
            ignore_eos=True,
        )  # fmt: skip
        llm.generate([PROMPT], params)

    return request


def next_token(model, ids, cache):
    return model(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)


def eager(model):
    def request(steps):
        ids, cache = torch.tensor([PROMPT]), DynamicCache()
        for _ in range(1 + steps):
            ids = next_token(model, ids, cache)

    return request


def compiled(model):
    prompt, cache = torch.tensor([PROMPT], device="cuda"), StaticCache(model.config, 768)
    token, step = next_token(model, prompt, cache), torch.compile(next_token, fullgraph=True)
    step(model, token, cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        token.copy_(step(model, token, cache))

    def request(steps):
        cache.reset()
        token.copy_(next_token(model, prompt, cache))
        for _ in range(steps):
            graph.replay()

    return request


def speeds(report, requests, note=""):
    runs = {
        (name, steps): lambda request=request, steps=steps: request(steps)
        for name, request in requests.items()
        for steps in (0, STEPS)
    }
    times = timer.seconds(runs, report.device, rounds=5, rest=0.05)
    report.add(f"prefill{note}", {name: len(PROMPT) / times[name, 0] for name in requests})
    report.add(
        f"decode{note}", {name: STEPS / (times[name, STEPS] - times[name, 0]) for name in requests}
    )


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


def on_cpu(report):
    warploom.silu_mul(torch.zeros(1, 2))  # Imports Numba and LLVM.
    before = resident()
    llm = warploom.LLM(SMOLLM2, "cpu")
    ours(llm)(STEPS)
    grown = resident() - before

    peer = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    config = peer.config
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2
    beyond_cache = grown - (len(PROMPT) + STEPS) * token_bytes
    expected = peer(torch.tensor([PROMPT])).logits[0]
    check("LLM.logits", llm.logits(PROMPT).softmax(-1).sqrt(), expected.softmax(-1).sqrt(), 0.15)
    speeds(report, {"warploom": ours(llm), "transformers": eager(peer)})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            speeds(report, {"warploom": ours(llm)}, ", beside a busy process")
        finally:
            neighbour.kill()
    report.add("resident memory / weights", {"warploom": beyond_cache / peer.num_parameters() / 2})


def on_gpu(report):
    with torch.device("cuda"):
        peer = AutoModelForCausalLM.from_config(XINGLING, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        llm = warploom.LLM(folder, "cuda")
    expected = peer(torch.tensor([PROMPT], device="cuda")).logits[0]
    check("LLM.logits", llm.logits(PROMPT), expected, 0.05)
    speeds(report, {"warploom": ours(llm), "transformers": compiled(peer)})


@torch.no_grad()
def main():
    report = Report("engine", __doc__, unit="tokens a second")
    (on_cpu if report.device == "cpu" else on_gpu)(report)


if __name__ == "__main__":
    main()
