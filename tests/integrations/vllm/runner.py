"""Starts vLLM on a checkpoint and writes what it answers: `python -m tests.integrations.vllm.runner MODEL OPTIONS OUT`.

The plugin changes a whole process, which is why this is a program of its own.
"""

import json
import os
import random
import sys
from pathlib import Path

import torch

from benchmarks.side_by_side.agreement import BEST

STEP_TOKENS, SHARED_TOKENS, TOKENS = 128, 256, 6  # vLLM's pages may have 64 tokens.


def prompts():
    """A first request, of several chunks; and a batch in which three start as it does, long enough to cascade."""
    draw, ids = random.Random(0), range(10, 300)
    shared = draw.choices(ids, k=SHARED_TOKENS)
    return [shared + draw.choices(ids, k=own) for own in (5, 1, 20, 40)] + [draw.choices(ids, k=n) for n in (3, 30)]


def kernels_of(model):
    """The classes that the model's layers run on."""
    found = []
    for layer in model.modules():
        for owner in (layer, getattr(layer, "quant_method", None), getattr(layer, "scheme", None)):
            found += [getattr(owner, name, None) for name in ("impl", "kernel", "fp8_linear")]
            found.append(getattr(getattr(owner, "moe_kernel", None), "fused_experts", None))
    return sorted({type(each).__name__ for each in found if each is not None})


def main(model, options, out):
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
    )
    if torch.cuda.is_available():
        graphs = {"cudagraph_capture_sizes": [1, 4, 8, 32]}  # Most steps are padded.
        settings = {"gpu_memory_utilization": 0.02, "compilation_config": graphs}
    else:
        from tests.integrations.vllm import cpu

        settings = cpu.SETTINGS
        cpu.load_plugin()
    from vllm import LLM, SamplingParams

    llm = LLM(
        model, skip_tokenizer_init=True, max_model_len=512, max_num_seqs=8, max_num_batched_tokens=STEP_TOKENS,
        enable_prefix_caching=True, kv_cache_memory_bytes=2**27, **{"dtype": "bfloat16"} | settings | options
    )
    greedy = SamplingParams(max_tokens=TOKENS, temperature=0, logprobs=BEST, ignore_eos=True, detokenize=False)
    first, *rest = ({"prompt_token_ids": ids} for ids in prompts())
    results = llm.generate(first, greedy, use_tqdm=False) + llm.generate(rest, greedy, use_tqdm=False)
    answers = [
        (answer.token_ids, [[(token, each.logprob) for token, each in best.items()] for best in answer.logprobs])
        for answer in (result.outputs[0] for result in results)
    ]
    report = {
        "answers": answers, "kernels": llm.apply_model(kernels_of)[0],
        "cached": [result.num_cached_tokens for result in results],
        "graphs": llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.name
    }
    Path(out).write_text(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3])
