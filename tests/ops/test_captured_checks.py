"""Under WARPLOOM_CHECK=1, a CUDA graph checks its indices in every replay."""

import os
import subprocess
import sys

import pytest
import torch

import warploom
from tests.ops import block_mask_cases, cases, gemm_cases
from tests.ops.harness import Target
from warploom.runtime.graph import Graph

pytestmark = pytest.mark.gpu

PROGRAM = """
import torch, warploom
from warploom.runtime.graph import Graph
ids, table = torch.tensor([1], device="cuda"), torch.ones(4, 8, device="cuda")
graph = Graph(lambda: warploom.embed(ids, table), ids.device)
print(graph.replay().sum().item(), flush=True)
ids += 3
graph.replay().sum().item()
"""


def test_good_values_pass(monkeypatch):
    monkeypatch.setenv("WARPLOOM_CHECK", "1")
    target = Target("any", "cuda", torch.bfloat16)
    masked, logits = block_mask_cases.paged_masked(target, [130, 1], [300, 9]), target.randn(2, 9)
    some = {c.operator: c for by_name in (cases, gemm_cases) for c in by_name.BY_NAME.values()}
    calls = [(operator, case.make(target)) for operator, case in some.items()]
    calls += [
        (warploom.paged_attention, masked),
        (warploom.pick_blocks, block_mask_cases.picking(masked) | {"budget": 0.5}),
        (warploom.sample, {"logits": logits, "top_p": torch.ones(2, device="cuda")}),
    ]
    drawn = Graph(lambda: [call(**kwargs) for call, kwargs in calls], logits.device).replay()[-1]
    assert all(0 <= token < 9 for token in drawn.tolist())


def test_a_bad_index_ends_the_replay():
    """A device-side assertion spoils the CUDA context, so it gets a process of its own."""
    environment = os.environ | {"WARPLOOM_CHECK": "1"}
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.stdout.split()[0], done.returncode != 0) == ("8.0", True)
    assert "ids: a value is out of range" in done.stdout + done.stderr
