"""`all_reduce_rms_norm`: over gloo, and as one kernel with buffers that stand in for peers'."""

import subprocess
import sys

import pytest
import torch

import warploom
from tests.parallel.helpers import CPU, in_ranks
from tests.parallel.stream_ranks import assert_right, fill, stand_ins
from warploom import InputError, PeerBuffers, RankError, all_reduce_rms_norm
from warploom.ops.all_reduce_rms_norm.peers import FAILED, ROUND


def arguments(ranks, rows, width, dtype, device="cpu"):
    inputs, before = torch.empty(ranks + 1, rows, width, dtype=dtype, device=device).split(ranks)
    fill(inputs, before)
    return inputs, before[0], torch.randn(width, device=device)


def test_over_gloo():
    """Two ranks' sum is rounded once, so it has known bits. More rows than `peers` has go here."""
    inputs, before, weight = arguments(2, 5, 40, torch.bfloat16)
    small = stand_ins(2, 40, torch.bfloat16, "cpu", rows=4)

    def reduce(link):
        link.connect(CPU)
        assert PeerBuffers.connect(link.group, 40, torch.bfloat16, "cpu") is None
        with pytest.raises(warploom.DeviceError, match="'cuda:99' is not available"):
            PeerBuffers.connect(link.group, 40, torch.bfloat16, "cuda:99")
        x, residual, peers = inputs[link.place.rank].clone(), before.clone(), small[link.place.rank]
        options = {"residual": residual[None], "group": link.group, "peers": peers}
        return residual, all_reduce_rms_norm(x[None], weight, **options)[0]

    total = inputs[0] + inputs[1]
    assert_right(total[None], before, weight, *zip(*in_ranks(2, reduce), strict=True))


def in_turn(everyone, inputs, before, weight):
    """One round, with no two kernels at once. Each rank first sends and gives up, then repeats."""
    residuals, outs = before.repeat(len(inputs), 1, 1), []
    for peers, x in zip(everyone, inputs, strict=True):
        all_reduce_rms_norm(x, weight, residual=before.clone(), peers=peers)
    for peers, x, residual in zip(everyone, inputs, residuals, strict=True):
        own = peers.words[peers.rank][:len(x)]
        own[:, FAILED] = 0
        own[:, ROUND] -= 1
        for words in peers.words:
            words[torch.arange(len(x)), own[:, ROUND] % 2] -= 1
        outs.append(all_reduce_rms_norm(x, weight, residual=residual, peers=peers))
        peers.check()
    return residuals, outs


# The interpreter reads bfloat16's subnormals as 0, so those are left to the streams.
@pytest.mark.parametrize(("ranks", "width", "dtype"), [(2, 64, torch.float32), (3, 37, torch.float16)])
def test_the_kernel(device, ranks, width, dtype):
    pytest.importorskip("triton")
    everyone = stand_ins(ranks, width, dtype, device, timeout=0.001)
    with warploom.backend("portable"):
        for rows in (2, 0, 1, 3):
            given = arguments(ranks, rows, width, dtype, device)
            assert_right(*given, *in_turn(everyone, *given))


def test_a_rank_that_gives_up_takes_a_late_one_with_it(device):
    pytest.importorskip("triton")
    first, late = stand_ins(2, 64, torch.bfloat16, device, timeout=0.001)
    x, _, weight = arguments(2, 1, 64, torch.bfloat16, device)
    with warploom.backend("portable"):
        for scale in (1, 2, 3):  # The third round would overwrite what the first sent.
            assert all_reduce_rms_norm(x[0] * scale, weight, peers=first).isnan().all()
        expected = warploom.rms_norm(x.float().sum(0), weight).bfloat16()
        torch.testing.assert_close(all_reduce_rms_norm(x[1], weight, peers=late), expected)
        late.check()
        assert all_reduce_rms_norm(x[1], weight, peers=late).isnan().all()
    for peers in (first, late):
        with pytest.raises(RankError, match=r"did not reach all_reduce_rms_norm within 0\.001 s"):
            peers.check()


def test_bad_arguments():
    x, weight, (peers,) = torch.ones(2, 8), torch.ones(8), stand_ins(1, 4, torch.float32, "cpu")
    for call, message in [
        (lambda: all_reduce_rms_norm(x, weight), "group: expected a process group"),
        (lambda: all_reduce_rms_norm(x[:, :4], weight[:4]), "x: expected a contiguous"),
        (lambda: all_reduce_rms_norm(x, weight[:4]), "weight: expected shape"),
        (lambda: all_reduce_rms_norm(x, weight, residual=x[:1]), "residual: expected shape"),
        (lambda: all_reduce_rms_norm(x, weight, peers=peers), r"x: expected shape \[..., 4\]"),
        (lambda: PeerBuffers.size(9, 8, torch.float32), "ranks: expected a number from 1 to 8"),
        (lambda: PeerBuffers.size(2, 8, torch.float64), "dtype: expected"),
        (lambda: PeerBuffers([x], 0, 8, torch.float32), "buffers: expected uint8"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.gpu
def test_the_kernel_traces():
    (peers,) = stand_ins(1, 64, torch.bfloat16, "cuda")
    inputs, before, weight = arguments(1, 2, 64, torch.bfloat16, "cuda")
    compiled = torch.compile(all_reduce_rms_norm, fullgraph=True, backend="aot_eager")
    out = compiled(inputs[0], weight, residual=(residual := before.clone()), peers=peers)
    assert_right(inputs, before, weight, [residual], [out])


@pytest.mark.gpu
def test_streams_as_ranks(pytestconfig):
    command = [sys.executable, "-m", "tests.parallel.stream_ranks"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    assert done.stdout.splitlines() == [f"{ranks} ranks: 3072 rounds" for ranks in (2, 4, 8)]
