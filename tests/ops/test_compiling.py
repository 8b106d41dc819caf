"""The Triton kernels compile for real GPUs, with or without one at hand."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

KERNELS = {
    "_embed", "_matvec", "_multiply", "_rms_norm", "_silu_mul", "_rope_store_kv", "_attend",
    "_merge", "_summarize", "_shortlist", "_pick", "_merge_halves", "_route", "_route_product",
    "_add_splits", "_sort", "_combine", "_compact", "_attend_windows", "_join", "_row_gradients",
    "_column_gradients", "_average", "_choose", "_make_keys", "_list_pieces", "_sum_shares",
    "_attend_token", "_read_words", "_write_tokens", "_all_reduce_rms_norm", "_fill_uncovered",
}  # fmt: skip
FP8_KERNELS = {"_measure", "_choose_scale", "_quantize"}
HOPPER_KERNELS = {
    "_decode", "_merge_pieces", "_list_blocks", "_prefill", "_link", "_products", "_finish",
    "_clear", "_few_rows", "_unpack", "_stream",
}  # fmt: skip


# Apart from FP8, sm_86 and sm_89 run the code of sm_80, with less shared memory.
@pytest.mark.parametrize(("capability", "shared_kib"), [(80, 99), (90, 227)])
def test_kernels_compile_once_and_fit(capability, shared_kib, pytestconfig):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"
    command = [sys.executable, "-m", "tests.ops.compile_only", str(capability)]
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-6000:]
    report = json.loads(done.stdout)

    names = {kernel["name"] for kernel in report["kernels"]}
    if capability >= 89:
        assert names == KERNELS | FP8_KERNELS | HOPPER_KERNELS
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
