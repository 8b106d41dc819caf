"""Launches the kernel that `select` chooses for a `Gemm`."""

from collections.abc import Callable
from typing import Any

import torch

from warploom.ops.gemm import select, sm90_gemm, sm90_gemv, sm90_mixed_gemm, split_k, triton, triton_gemv, triton_router
from warploom.ops.gemm.call import Gemm, is_aligned
from warploom.ops.gemm.select import Config
from warploom.runtime.device import gpu
from warploom.runtime.errors import BackendError
from warploom.runtime.gpu_kernel import dtypes_of, run_config


def gemm(call: Gemm, sm90: bool) -> None:
    if not (call.weight.shape[0] and call.out.numel()):
        return
    call, sms = call.for_kernels(), gpu(call.x.device).multiprocessors
    chosen = select.select(call, sms, sm90)

    def launch(config: Config) -> None:
        # The others only compile, for which they need not allocate the partials of every row.
        _launch(call if config is chosen else call._replace(out=call.out[:1]), config)

    scales = call.w_scale is not None and call.w_scale.shape, call.x_span, call.computes_scale, call.fast_accum
    dtypes = dtypes_of(*call[:10], call.ids, call.squares, call.next_norm)
    epilogue = is_aligned(call.out), call.gated, call.activation
    key = __name__, sm90, call.x.device, call.weight.shape, dtypes, scales, epilogue
    run_config(launch, chosen, select.variants(call, sms, sm90), key)


def fused_gemm(call: Gemm, sm90: bool) -> None:
    if not sm90:
        raise BackendError("fused_gemm: only the hopper backend has a kernel for it")
    gemm(call, sm90)


def fused_gemv(call: Gemm, sm90: bool) -> None:
    call = call.for_kernels()
    _launch(call, select.select_fused_gemv(call, gpu(call.x.device).multiprocessors, sm90))


def _launch(call: Gemm, config: Config) -> None:
    if not config.splits:
        _KERNELS[type(config)](call, config)
        return
    partials = call.x.new_empty((config.splits, call.out.shape[0], call.weight.shape[1]), dtype=torch.float32)
    early, late = (None, call.bias) if call.is_dense else (call.bias, None)  # Groups have only one split.
    _KERNELS[type(config)](call._replace(out=partials, bias=early, gated=False, out_scale=None), config)
    split_k.reduce(call._replace(bias=late), partials, config)


_KERNELS: dict[type[Config], Callable[[Gemm, Any], None]] = {
    select.Sm90Gemm: sm90_gemm.launch,
    select.Sm90MixedGemm: sm90_mixed_gemm.launch,
    select.Sm90Gemv: sm90_gemv.launch,
    select.TritonGemm: triton.launch,
    select.TritonGemv: triton_gemv.launch,
    select.TritonRouter: triton_router.launch,
}
