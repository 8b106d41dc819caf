"""One engine in a process of its own. It takes calls of `Worker`'s methods over a socket, and times both engines alike.

Its interpreter may have only that engine.
"""

import contextlib
import gc
import importlib
import random
import sys
import time
import traceback
from multiprocessing.connection import Connection

from benchmarks.side_by_side import agreement

SETTLING_STEPS, STEPS, TRACED_STEPS = 4, 64, 12
_FEWEST_STEPS, _PREFILL_ROUNDS, _REST = 16, 2, 0.05


@contextlib.contextmanager
def _decoding(engine, prompts, tokens):
    """Enters when every request decodes. Both engines take prompts in order, so the last one tells.

    An engine's `advance` waits for a step. It gives the last request's count of tokens, and whether any has ended.
    """
    time.sleep(_REST)
    engine.submit(prompts, tokens)
    try:
        drawn = 0
        while drawn < SETTLING_STEPS:
            drawn, has_ended = engine.advance()
            if has_ended:
                raise RuntimeError("a request ended before the batch was full")
        yield drawn
    finally:
        engine.cancel()


def step_seconds(engine, prompts, tokens, steps):
    """The mean over this many steps of the full batch, or up to the first request's last of `tokens`."""
    with _decoding(engine, prompts, tokens) as first:
        start, drawn, has_ended = time.perf_counter(), first, False
        while drawn < first + steps and not has_ended:
            drawn, has_ended = engine.advance()
        seconds = time.perf_counter() - start
    if drawn < first + _FEWEST_STEPS:
        raise RuntimeError(f"the batch was full for only {drawn - first} steps")
    return seconds / (drawn - first)


class Worker:
    def __init__(self, module, launched):
        self._kind = importlib.import_module(module).Engine
        self._import_seconds = time.time() - launched

    def start(self, vocabulary, options, shared_prefix=0):
        """Gives the seconds from launch to a first answer, less any wait for this call, and the engine's facts."""
        began, self._vocabulary = time.time(), vocabulary
        self._prefix = random.Random(1).choices(range(vocabulary), k=shared_prefix)
        self._engine = self._kind(**options)
        self._engine.generate(self._prompts([256]), 2)
        seconds = self._import_seconds + time.time() - began
        gc.freeze()
        return seconds, self._engine.facts()

    def answers(self, by_reference=False):
        answer = self._engine.reference if by_reference else self._engine.generate
        return answer(self._prompts(agreement.PROMPT_LENGTHS), agreement.TOKENS, agreement.BEST)

    def warm_up(self, batch, length, tokens):
        if tokens == 1:
            self._engine.generate(self._prompts([length] * batch), 1)
            return
        with _decoding(self._engine, self._prompts([length] * batch), tokens):
            pass

    def prefill(self, batch, length):
        """The seconds of a call for one token."""
        prompts, times = self._prompts([length] * batch), []
        for _ in range(_PREFILL_ROUNDS):
            time.sleep(_REST)
            start = time.perf_counter()
            answers = self._engine.generate(prompts, 1)
            times.append(time.perf_counter() - start)
            if [len(drawn) for drawn, _ in answers] != [1] * batch:
                raise RuntimeError(f"expected a token for each of {batch} prompts, got {answers}")
        return min(times)

    def decode(self, batch, length, tokens):
        """The wall time of a step."""
        return step_seconds(self._engine, self._prompts([length] * batch), tokens, STEPS)

    def trace(self, batch, length, tokens):
        """The device's time for a step. CUPTI slows all later launches, so this comes after the wall times."""
        with _decoding(self._engine, self._prompts([length] * batch), tokens) as first:
            self._engine.start_trace(TRACED_STEPS)
            seconds, has_ended = None, False
            while seconds is None and not has_ended:
                drawn, has_ended = self._engine.advance()
                if drawn > first + TRACED_STEPS or has_ended:
                    seconds, sizes = self._engine.trace_result()
        if not seconds or sizes != [batch] * TRACED_STEPS:
            raise RuntimeError(
                f"expected a trace of {TRACED_STEPS} steps of {batch}, got {seconds} s a step for {sizes}"
            )
        return seconds

    def _prompts(self, lengths):
        draw, ids = random.Random(0), range(self._vocabulary)
        return [self._prefix + draw.choices(ids, k=length) for length in lengths]


def serve(connection, worker):
    """Answers each call with its result and None, or with None and a traceback."""
    with contextlib.suppress(EOFError):
        while True:
            method, args = connection.recv()
            try:
                connection.send((getattr(worker, method)(*args), None))
            except Exception:
                connection.send((None, traceback.format_exc(-4)))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), Worker(sys.argv[2], float(sys.argv[3])))
