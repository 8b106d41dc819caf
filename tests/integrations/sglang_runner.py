"""Starts SGLang on a checkpoint and writes its answers: `python -m tests.integrations.sglang_runner MODEL OPTIONS OUT`.

The model runs in a process that SGLang spawns, which imports this module again. It notes its calls in `OUT.calls`.
"""

import functools
import json
import os
import sys
from pathlib import Path

import torch

from benchmarks.side_by_side.agreement import BEST
from tests.integrations.vllm.runner import STEP_TOKENS, TOKENS, prompts
from warploom.runtime import gpu_kernel

SETTINGS = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "context_length": 512,
    "max_running_requests": 8,
    "chunked_prefill_size": STEP_TOKENS,
    "log_level": "info",
    "cuda_graph_bs_decode": [1, 4, 8],
    "cuda_graph_bs_prefill": [32, STEP_TOKENS],  # Most steps are padded.
    "max_total_tokens": 4096,
    "mem_fraction_static": 0.95,  # The first sizes the cache, whatever else is on the GPU.
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_flashinfer_autotune": True  # Less to compile.
}


def note_calls(path):
    """Appends a line for each call of the adapter, and for each replay of a graph."""
    import hpc

    def noted(name, call):
        @functools.wraps(call)
        def wrapper(*arguments, **options):
            with path.open("a") as file:
                print(f"captured {name}" if torch.cuda.is_current_stream_capturing() else name, file=file)
            return call(*arguments, **options)

        return wrapper

    for name in hpc.__all__:
        if not isinstance(call := getattr(hpc, name), type):
            setattr(hpc, name, noted(name, call))
    torch.cuda.CUDAGraph.replay = noted("replay", torch.cuda.CUDAGraph.replay)


def main(model, options, out):
    os.environ.update(SGLANG_ENABLE_JIT_DEEPGEMM="0", SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ["SGLANG_CUDA_COREDUMP_BEFORE_CRASH"] = "0"  # It would wait a minute after a failure.
    from sglang import Engine

    engine = Engine(model_path=model, **SETTINGS | options)
    greedy = {"max_new_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    generate = functools.partial(engine.generate, sampling_params=greedy, return_logprob=True, top_logprobs_num=BEST)
    first, *rest = prompts()
    results = [result["meta_info"] for result in generate(input_ids=[first]) + generate(input_ids=rest)]
    answers = [
        (
            [token for _, token, _ in result["output_token_logprobs"]],
            [[(token, value) for value, token, _ in best] for best in result["output_top_logprobs"]]
        ) for result in results
    ]
    report = {
        "answers": answers, "cached": [result["cached_tokens"] for result in results],
        "calls": sorted(set(Path(f"{out}.calls").read_text().splitlines()))
    }
    Path(out).write_text(json.dumps(report))
    engine.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3])
elif __name__ == "__mp_main__":
    gpu_kernel.precompiles = False  # As in other tests, only what runs is compiled.
    note_calls(Path(f"{sys.argv[3]}.calls"))
