"""Every feature through every interface, small and large, at sizes that nobody tuned. Times include the host's.

In microseconds a call, with warm caches:
operators: eager, under torch.compile, and replayed in a CUDA graph, against plain PyTorch.
hpc: the adapter against the direct call, both also in a CUDA graph.
transformers: its `generate` on our attention and experts, against its defaults.

As a share of the speed of plain `LLM.generate`, for the same prompts and as many tokens, on a random model:
llm: `generate`, and `chat` and `stream` with a thread for each request.
options: `generate` with quantised weights and caches, and with drafts, which random weights mostly reject.
inference_engine: `next_token`.
cli: `warploom generate` and `warploom chat`, once the model is loaded. For the start, see `benchmarks.engine`.
server: its routes over loopback, by the client's clock.

Each row checks its results first. One that fails is left out, and named at the end. The adapters for PyG and vLLM are
in `benchmarks.graph_layers` and `benchmarks.engines`.
"""

import argparse
import contextlib
import traceback
from pathlib import Path

import torch

from benchmarks.interfaces import adapters, generation, operators
from benchmarks.report import Report
from benchmarks.side_by_side import models

CALLS = {"operators": operators.rows, "hpc": adapters.hpc_rows, "transformers": adapters.transformers_rows}
PARTS = CALLS | generation.PARTS


@contextlib.contextmanager
def attempt(what, failures, device):
    try:
        yield
    except (Exception, SystemExit):  # The second is from `check`.
        print(f"{what} is left out:\n{traceback.format_exc(-4)[-2000:]}", flush=True)
        failures.append(what)
        with contextlib.suppress(RuntimeError):  # After a launch that failed, torch's next one raises that error.
            torch.ones(1, device=device).item()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--rows", nargs="+", default=[""], help="only those whose names hold one of these")
    parser.add_argument("--checkpoints", type=Path, default=models.FOLDER, help="where the random model is kept")
    options, failures = parser.parse_known_args()[0], []
    for part in options.parts:
        report = Report(f"interfaces_{part}", __doc__, "us" if part in CALLS else "shares of plain generate", [parser])
        with attempt(part, failures, report.device):
            for case, measure in PARTS[part](report, options):
                if any(text in case for text in options.rows):
                    with attempt(f"{part}: {case}", failures, report.device):
                        report.add(case, measure())
    if failures:
        raise SystemExit(f"Warploom failed in: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
