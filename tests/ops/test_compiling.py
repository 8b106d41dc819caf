"""The Triton kernels compile for real GPUs, with or without one at hand."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

KERNELS = {
    "_embed", "_triton_gemv", "_triton_gemm", "_rms_norm", "_silu_mul", "_rope_store_kv", "_triton_attention",
    "_triton_combine", "_summarize", "_shortlist", "_pick", "_merge_halves", "_route", "_triton_router",
    "_reduce_split_k", "_sort", "_combine", "_compact", "_attend_windows", "_combine_windows", "_row_gradients",
    "_column_gradients", "_average", "_choose", "_make_keys", "_list_pieces", "_fused_decode", "_read_words",
    "_write_tokens", "_all_reduce_rms_norm", "_fill_uncovered", "_gather_columns", "_norm_router", "_post_norm"
}
KERNELS |= {"_sort_chunks", "_join_runs", "_feature_gradients", "_project", "_differentiate", "_sum_parts"}
KERNELS |= {f"_delta_{name}" for name in ("recurrent", "solve", "scan", "conv", "decode", "gated_norm")}
KERNELS |= {"_store_latent", "_head_linear", "_scale_by_expert", "_find_runs", "_sort_runs", "_attend_shared"}
KERNELS |= {"_gather_drafts", "_accept_drafts"}
FP8_KERNELS = {"_measure", "_choose_scale", "_quantize"}
INT4_KERNELS = {"_rotate"}  # For sm_90 alone, to save time.
HOPPER_KERNELS = {
    "_sm90_decode", "_sm90_combine", "_schedule_tiles", "_sm90_prefill", "_link_blocks", "_sm90_gemm", "_clear_counter",
    "_sm90_mixed_gemm", "_sm90_gemv", "_sm90_mla", "_sm90_cascade", "_sm90_delta_solve", "_sm90_delta_scan"
}

# sm_86 runs the code of sm_80, with less shared memory. Each GPU takes one to four minutes.
GPUS = [(80, 99), (90, 227)]
GPUS += [pytest.param(*gpu, marks=pytest.mark.exhaustive) for gpu in ((89, 99), (100, 227), (120, 99))]


@pytest.mark.parametrize(("capability", "shared_kib"), GPUS)
def test_kernels_compile_once_and_fit(capability, shared_kib, pytestconfig):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"
    command = [sys.executable, "-m", "tests.ops.compile_only", str(capability)]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    report = json.loads(done.stdout)

    names = {kernel["name"] for kernel in report["kernels"]}
    if capability >= 89:
        assert names == KERNELS | FP8_KERNELS | (INT4_KERNELS | HOPPER_KERNELS if capability == 90 else set())
        assert report["refusals"] == []
    else:
        assert names == KERNELS
        reasons = {refusal.rpartition(": ")[2] for refusal in report["refusals"]}
        assert reasons == {"FP8 needs sm_89 or later, not sm_80"}
    assert report["late"] == 0, "a change of length compiled a kernel"
    for kernel in report["kernels"]:
        assert kernel["shared"] <= shared_kib * 1024, kernel
        assert not kernel["overtakes"], kernel
        assert kernel["waits"] == (capability >= 90), kernel
