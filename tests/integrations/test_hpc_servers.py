"""The calls of vLLM 0.36 and SGLang 1.0.1, with their keywords and layouts, and their import."""

import inspect
import itertools
import os
import subprocess
import sys

import pytest
import torch

from tests.integrations.products import fp8, uniform
from tests.integrations.test_hpc_attention import DIM, KV_HEADS, PAGE, Q_HEADS, attend, exact
from tests.ops.fp8_cases import FP8
from tests.ops.harness import assert_close
from warploom.integrations import hpc

# Block 0 is both servers' dummy. The last request only pads a graph's batch.
TABLE, PROMPTS = [[3, 1], [2, 0], [0, 0]], [63, 5, 0]
QUANT = hpc.QuantType.QPERTOKEN_PERHEAD_KPERTENSOR_VPERTENSOR


class Server:
    """One attention layer: RoPE and the cache write, then prefill or decode."""
    def __init__(self, t, name, is_fp8):
        self.t, self.is_vllm, self.is_fp8 = t, name == "vllm", is_fp8
        pool = t.nan(4, PAGE, KV_HEADS, 2 * DIM).to(FP8 if is_fp8 else t.dtype)
        # vLLM keeps a head's k and v side by side. SGLang has a dense pool for each.
        self.caches = [x if self.is_vllm else x.contiguous() for x in pool.split(DIM, -1)]
        angles = torch.rand(128, DIM // 2) * 7
        self.cos_sin = t.tensor(torch.cat([angles.cos(), angles.sin()], 1), torch.float32)
        self.norm = torch.nn.Parameter(uniform(t, DIM), requires_grad=False)
        self.scales = [t.tensor(scale, torch.float32).reshape(1) for scale in (0.02, 0.03)]
        self.task_map = hpc.get_attention_decode_task_workspace(8, 128, KV_HEADS, min_process_len=1024)

    def step(self, qkv, offsets, lengths, table, slots, longest, is_prefill):
        q, q_scale, flag = self.store(qkv, offsets, lengths, table, slots, longest, is_prefill)
        options = {"output": qkv.new_empty(q.shape)} if self.is_vllm else {}
        if self.is_vllm and self.is_fp8:
            options["quant_type"] = QUANT
        scales = (q_scale, *self.scales) if self.is_fp8 else ()
        kind = "fp8" if self.is_fp8 else "bf16"
        if is_prefill:
            prefill = getattr(hpc, f"attention_with_kvcache_prefill_{kind}")
            return prefill(q, *self.caches, *scales, offsets, table, lengths, longest, **options)
        hpc.assign_attention_decode_task(
            lengths, self.task_map, KV_HEADS, mtp=longest, new_kv_included=True, min_process_len=512
        )
        return getattr(hpc, f"attention_decode_{kind}")(
            q, *self.caches, table, lengths, *scales, mtp=longest - 1, new_kv_included=True, splitk=True,
            task_map=self.task_map, split_flag=flag, **options
        )

    def store(self, qkv, offsets, lengths, table, slots, longest, is_prefill):
        dtype, caches, outputs = self.caches[0].dtype, self.caches, {}
        if self.is_vllm:  # It aims the call at one scratch page, and stores k and v itself.
            caches, table = qkv.new_zeros((2, 1, PAGE, KV_HEADS, DIM), dtype=dtype), 0 * table
            k, v = qkv.new_empty((2, len(qkv), KV_HEADS, DIM), dtype=dtype)
            outputs = {"out_k": k, "out_v": v}
        arguments = {
            "key_cache": caches[0], "value_cache": caches[1], "qkv": qkv, "cos_sin": self.cos_sin,
            "num_seqlen_per_req": lengths, "q_index": offsets, "kvcache_indices": table, "is_prefill": is_prefill,
            "q_norm_weight": self.norm, "k_norm_weight": self.norm, "qk_norm_policy": 2,
            "out_q": qkv.new_empty((len(qkv), Q_HEADS, DIM), dtype=dtype)
        } | outputs
        if self.is_fp8:
            results = hpc.rope_norm_store_kv_fp8(
                **arguments, k_scale=self.scales[0], v_scale=self.scales[1], quant_policy=QUANT.value,
                max_seqlens=longest
            )
        else:
            results = hpc.rope_norm_store_kv(**arguments), None, None
        for cache, rows in zip(self.caches, outputs.values(), strict=False):
            cache.flatten(0, 1).view(torch.uint8).index_copy_(0, slots, rows.view(torch.uint8))
        return results

    def expected(self, qkv):
        """Of all of one request's tokens."""
        q, k, v = exact(qkv).unflatten(1, (-1, DIM)).split([Q_HEADS, KV_HEADS, KV_HEADS], 1)
        cos, sin = exact(self.cos_sin)[:len(q), None].chunk(2, -1)
        halves = (torch.rms_norm(x, [DIM], exact(self.norm), 1e-6).chunk(2, -1) for x in (q, k))
        q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves)
        return attend(q, k, v)


@pytest.mark.parametrize("is_fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize(("name", "new"), [("vllm", 2), ("sglang", 1)])
def test_prefill_then_decode(t, no_waiting, name, new, is_fp8):
    server = Server(t, name, is_fp8)
    tokens = [t.randn(length + new, (Q_HEADS + 2 * KV_HEADS) * DIM) for length in PROMPTS]
    expected = [server.expected(qkv) for qkv in tokens[:2]]
    for spans in ([(0, n) for n in PROMPTS[:2]], [(n, n + new) for n in PROMPTS]):
        counts, is_prefill = [stop - start for start, stop in spans], len(spans) == 2
        lengths = [stop for _, stop in spans]
        if server.is_vllm and not is_prefill:
            lengths[2] = counts[2] = 0  # SGLang pads with requests of one token.
        places = [(b, j) for b, span in enumerate(spans) for j in range(*span)]
        arguments = (
            torch.stack([tokens[b][j] for b, j in places]), t.tensor([0, *itertools.accumulate(counts)]),
            t.tensor(lengths), t.tensor(TABLE)[:len(spans)],
            t.tensor([TABLE[b][j // PAGE] * PAGE + j % PAGE for b, j in places], torch.int64)
        )
        with no_waiting():
            out = server.step(*arguments, max(counts), is_prefill)
        wanted = torch.stack([expected[b][j] for b, j in places if b < 2])
        assert out.isfinite().all()
        # q, k, v and the softmax's weights are each rounded, by up to half a unit.
        unit = torch.finfo(server.caches[0].dtype).eps
        assert (exact(out[:len(wanted)]) - wanted).norm() <= unit * wanted.norm()


def test_vllms_moe_scales_are_unpadded_or_have_no_axis(t):
    x, weights, output = fp8(t, 5, 256), (fp8(t, 2, 256, 256), fp8(t, 2, 256, 128)), t.nan(5, 256)
    routing = (t.tensor([[2, 3]] * 5), uniform(t, 5, 2), 1, 4)
    alphas, multiplier = uniform(t, 2, 2) / 16, uniform(t, 1)
    hpc.fuse_moe(x, *weights, *alphas, multiplier[0], *routing, True, None, output=output)
    assert torch.equal(output, hpc.fuse_moe(x, *weights, *alphas, multiplier, *routing))

    x_scale, first, second = uniform(t, 5, 2), uniform(t, 2, 2, 4) / 16, uniform(t, 2, 2, 4) / 16
    unpadded = weights[0], first[..., :2].contiguous(), weights[1], second[..., :1].contiguous()
    hpc.fuse_moe_blockwise(x, x_scale, *unpadded, *routing, None, output=output)
    padded = hpc.fuse_moe_blockwise(x, x_scale, weights[0], first, weights[1], second, *routing)
    assert_close(output, padded)


def test_sglangs_probes():
    assert "task_map" in inspect.signature(hpc.attention_decode_bf16).parameters
    assert not hasattr(hpc.gemm, "gated_mla_gemm")
    with pytest.raises(AttributeError, match=r"hpc\.fuse_allreduce_rmsnorm_low_latency is not off"):
        hpc.fuse_allreduce_rmsnorm_low_latency()


SERVER = """
import importlib.util, multiprocessing, sys

def worker():
    assert importlib.util.find_spec("hpc") and "torch" not in sys.modules
    from hpc.sampler import SoftmaxPolicy
    from hpc.fuse_moe import reduce
    import hpc, hpc.act
    assert importlib.util.find_spec("hpc") and not hasattr(hpc, "MulticastCommunicator")
    print(hpc.fuse_moe.__module__, hpc.act.act_mul_and_quant.__module__)

if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=worker)
    process.start()
    process.join()
"""


def test_the_documented_path_reaches_a_spawned_worker_before_an_installed_hpc(tmp_path):
    def python(*arguments, path):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
        assert (done.returncode, done.stderr.decode()) == (0, "")
        return done.stdout.decode().strip()

    (tmp_path / "server.py").write_text(SERVER)
    (installed := tmp_path / "site/hpc").mkdir(parents=True)
    (installed / "__init__.py").write_text("raise SystemExit('the other hpc')")
    path = [installed.parent, *sys.path]
    alias = python("-m", "warploom.integrations.hpc", path=path)
    modules = python(tmp_path / "server.py", path=[alias, *path])
    assert modules == "warploom.integrations.hpc.moe warploom.integrations.hpc.rowwise"
