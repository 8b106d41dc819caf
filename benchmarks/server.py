"""64 streams at once over loopback, against `generate` on the same `LLM` and the same requests.

Both sides go from text to text. On the CPU: SmolLM2-135M, 32 words in and 64 tokens out. On a GPU:
random weights and a made-up vocabulary, 256 tokens in and 256 out; and for the 8B model also 256
streams of 128 tokens, plain and with stop strings and log-probabilities. The two take turns, and the
median counts. It stops if a stream is lost or cut short.
"""

import argparse
import contextlib
import random
import statistics
import threading
import time

import warploom
from benchmarks import engine
from benchmarks.report import Report
from benchmarks.shapes import LLAMA_8B, WORDS, XINGLING, made_up_tokenizer
from benchmarks.stream_client import stream_all
from warploom.server.placement import OwnProcess, SameProcess, settle
from warploom.server.settings import Settings, listen

STREAMS, ROUNDS = 64, 3
SHAPES = {"xingling": (XINGLING, {"max_batch": STREAMS}), "8b-fp8": (LLAMA_8B, {"max_batch": 256, "quantize": "fp8"})}


@contextlib.contextmanager
def serving(llm):
    """Placed as `warploom serve` places it. Gives the port."""
    placement = OwnProcess if llm.device.type == "cuda" else SameProcess
    with listen("127.0.0.1", 0, may_be_public=False) as listener:
        port = listener.getsockname()[1]
        with contextlib.closing(placement(llm, Settings("model"), listener)) as server:
            server.wait_until_ready()
            (thread := threading.Thread(target=server.run)).start()
            try:
                stream_all(port, [{"prompt": [1], "max_tokens": 1, "ignore_eos": True}])
                yield port
            finally:
                server.stop()
                thread.join()


def offline(llm, prompts, settings):
    start = time.perf_counter()
    answers = llm.generate(prompts, [warploom.SamplingParams(**each) for each in settings])
    texts = [answer.text for answer in answers]
    return time.perf_counter() - start, texts


def served(port, prompts, settings):
    bodies = [{"prompt": prompt, **each} for prompt, each in zip(prompts, settings, strict=True)]
    streams = stream_all(port, bodies)
    return max(stream.ended for stream in streams), ["".join(stream.texts) for stream in streams]


def race(report, case, llm, words, tokens, streams=STREAMS, **options):
    prompts = [" ".join(random.Random(seed).choices(WORDS, k=words)) for seed in range(streams)]
    common = {"max_tokens": tokens, "temperature": 0.7, "top_p": 0.9, "ignore_eos": True, **options}
    settings = [common | {"seed": seed} for seed in range(streams)]
    llm.core.capture_graphs()
    offline(llm, prompts, [each | {"max_tokens": 2} for each in settings])
    with serving(llm) as port:
        settle(llm)
        runs = [(offline(llm, prompts, settings), served(port, prompts, settings)) for _ in range(ROUNDS)]
    alone, over_http = (
        streams * tokens / statistics.median(seconds for seconds, _ in side) for side in zip(*runs, strict=True)
    )
    # Other batches round otherwise, so in 16 bits some answers part ways.
    (_, expected), (_, texts) = runs[-1]
    alike = statistics.mean(a[:8] == b[:8] for a, b in zip(expected, texts, strict=True))
    if alike < 0.5:
        raise SystemExit(f"the server is wrong: only {alike:.0%} of its answers start as expected")
    report.add(case, {"offline": alone, "server": over_http, "share": over_http / alone})


def main():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES], help="On a GPU")
    report = Report("server", __doc__, unit="output tokens a second", parents=[parser])
    if report.device == "cpu":
        race(report, "SmolLM2-135M", warploom.LLM(engine.SMOLLM2, "cpu", prefix_cache=False, draft=None), 32, 64)
        return
    for name in parser.parse_known_args()[0].shapes:
        tokenizer = made_up_tokenizer(SHAPES[name][0].vocab_size)
        llm = engine.random_llm(SHAPES[name][0], "cuda", tokenizer=tokenizer, **SHAPES[name][1])
        race(report, name, llm, 256, 256)
        if llm.max_batch > STREAMS:
            race(report, f"{name}, {llm.max_batch} streams", llm, 256, 128, llm.max_batch)
            demanding = {"stop": ["never this", "nor that"], "logprobs": 5}
            race(
                report, f"{name}, {llm.max_batch} streams, stop strings, logprobs", llm, 256, 128, llm.max_batch,
                **demanding
            )


if __name__ == "__main__":
    main()
