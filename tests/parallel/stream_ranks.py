"""Streams of one GPU stand in for ranks: `python -m tests.parallel.stream_ranks`.

Kernels that wait for each other must run at once. So this is a program of its own, which asks for
enough hardware queues before CUDA starts. Nothing is loaded or allocated while a kernel waits,
since either may wait for that kernel. If it still goes wrong, the kernels give up after 2 s.
"""

import os

import torch

import warploom
from warploom import PeerBuffers
from warploom.ops.all_reduce_rms_norm.peers import FAILED

ROUNDS, ROWS, EAGER_LAPS, GRAPH_LAPS = 64, 8, 4, 44
HEIGHTS = (1, 8, 3, 8, 2, 1, 1)


def stand_ins(ranks, width, dtype, device, rows=ROWS, timeout=2.0):
    size = PeerBuffers.size(ranks, width, dtype, rows)
    buffers = [torch.zeros(size, dtype=torch.uint8, device=device) for _ in range(ranks)]
    return [PeerBuffers(buffers, rank, width, dtype, rows, timeout) for rank in range(ranks)]


def fill(inputs, residual):
    """Random, but for columns whose sum is -0.0, and others whose sum is subnormal."""
    inputs.normal_(), residual.normal_()
    inputs[..., :4] = residual[..., :4] = -0.0
    inputs[..., 4:8], residual[..., 4:8] = torch.finfo(inputs.dtype).tiny / 16, 0


def assert_right(inputs, before, weight, residuals, outs):
    """The sum has the bits of float32 additions in the ranks' order, and all ranks agree."""
    total = inputs[0].float()
    for part in [*inputs[1:], before]:
        total = total + part.float()
    stored = total.to(before.dtype)
    for residual, out in zip(residuals, outs, strict=True):
        assert torch.equal(residual.view(torch.uint8), stored.view(torch.uint8))
        assert torch.equal(out, outs[0])
    expected = torch.nn.functional.rms_norm(stored.double(), weight.shape, weight.double(), 1e-6)
    rtol = max(torch.finfo(before.dtype).eps, 1e-5)
    torch.testing.assert_close(outs[0].double(), expected, rtol=rtol, atol=1e-7)


def race(streams, width, dtype):
    ranks, everyone = len(streams), stand_ins(len(streams), width, dtype, "cuda")
    inputs, residuals, outs = torch.zeros(3, ranks, ROUNDS, ROWS, width, dtype=dtype, device="cuda")
    before, staged = torch.zeros_like(inputs[0]), torch.zeros_like(inputs[:, 0])
    weight = torch.randn(width, device="cuda")
    heights = [HEIGHTS[index % len(HEIGHTS)] for index in range(ROUNDS)]
    used = (torch.arange(ROWS) < torch.tensor(heights)[:, None]).cuda()

    def call(rank, index):
        x, residual, out = (t[rank, index, :heights[index]] for t in (inputs, residuals, outs))
        if index % 11 == rank:
            torch.cuda._sleep(100_000)  # The others get as far ahead as they can.
        if index % 2:  # The kernel before writes x, and lets this one start early.
            x = warploom.rms_norm(x, weight, out=staged[rank, :len(x)])
        warploom.all_reduce_rms_norm(x, weight, residual=residual, peers=everyone[rank], out=out)

    def lap(rank):
        for index in range(ROUNDS):
            call(rank, index)

    # Rows that have failed do not wait, so each rank can load its kernels and its graph alone.
    graphs = [torch.cuda.CUDAGraph() for _ in streams]
    for rank, (stream, graph) in enumerate(zip(streams, graphs, strict=True)):
        everyone[rank].words[rank][:, FAILED] = 1
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            lap(rank)
            graph.capture_begin()
            lap(rank)
            graph.capture_end()
            graph.replay()
        torch.cuda.synchronize()
        everyone[rank].words[rank].zero_()

    for number in range(EAGER_LAPS + GRAPH_LAPS):
        fill(inputs, before)
        residuals.copy_(before), outs.fill_(torch.nan)
        torch.cuda.synchronize()
        for index in range(ROUNDS if number < EAGER_LAPS else 1):
            for rank, stream in enumerate(streams):
                with torch.cuda.stream(stream):
                    call(rank, index) if number < EAGER_LAPS else graphs[rank].replay()
        torch.cuda.synchronize()
        for peers in everyone:
            peers.check()
        inputs[:, 1::2] = warploom.rms_norm(inputs[:, 1::2].contiguous(), weight)
        assert_right(inputs[:, used], before[used], weight, residuals[:, used], outs[:, used])
    print(ranks, "ranks:", ROUNDS * (EAGER_LAPS + GRAPH_LAPS), "rounds", flush=True)


if __name__ == "__main__":
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    eight = [torch.cuda.Stream() for _ in range(8)]
    for count in (2, 4, 8):
        race(eight[:count], 4096, torch.bfloat16)
