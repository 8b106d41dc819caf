"""Launches the kernel that `select` chooses for a `Gemm`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from triton import cdiv

from warploom.ops.gemm import select, sm90_gemm, sm90_gemv, sm90_mixed_gemm, split_k, triton, triton_gemv, triton_router
from warploom.ops.gemm.call import Gemm, is_aligned
from warploom.ops.gemm.select import Config, Sm90Gemm
from warploom.quant.formats import INT4
from warploom.quant.gpu import dequantize_into
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import dtypes_of, run_config

_SCRATCH_BYTES = 128 * 2**20


def gemm(call: Gemm, sm90: bool) -> None:
    if call.weight.shape[0] and call.out.numel():
        call, sms = call.for_kernels(), gpu(call.x.device).multiprocessors
        _run(call, select.select(call, sms, sm90), select.variants(call, sms, sm90), sm90)


def fused_gemv(call: Gemm, sm90: bool) -> None:
    call = call.for_kernels()
    _launch(call, select.select(call, gpu(call.x.device).multiprocessors, sm90))


def _run(call: Gemm, chosen: Config, others: Iterable[Config], table: object) -> None:
    def launch(config: Config) -> None:
        # The others only compile, for which they need not allocate the partials of every row.
        _launch(call if config is chosen else call._replace(out=call.out[:1]), config)

    scales = call.w_scale is not None and call.w_scale.shape, call.computes_scale
    key = __name__, table, call.x.device, call.weight.shape, dtypes_of(*call[:10]), scales, is_aligned(call.out)
    run_config(launch, chosen, others, key)


def _launch(call: Gemm, config: Config) -> None:
    if not config.splits:
        _KERNELS[type(config)](call, config)
        return
    partials = call.x.new_empty((config.splits, call.out.shape[0], call.weight.shape[1]), dtype=torch.float32)
    _KERNELS[type(config)](call._replace(out=partials, bias=None, gated=False, out_scale=None), config)
    split_k.reduce(call, partials, config)


def _dequantize_first(call: Gemm, _: Config) -> None:
    """Unpacking in every tile would idle the tensor cores for half of the time. Equal parts each fill the GPU."""
    x, weight, scale, bias = call.x, call.weight[0], call.w_scale, call.bias
    (height, size_k), sms = (len(weight), x.shape[1]), gpu(x.device).multiprocessors
    tile = select.WIDE.panels * select.PANEL
    each = cdiv(height, cdiv(height * size_k * x.itemsize, _SCRATCH_BYTES) * tile) * tile
    scratch = x.new_empty((min(each, height), size_k))
    for first in range(0, height, each):
        rows, dense = slice(first, first + each), scratch[:height - first]
        int4_scale, row_scale = None, None if scale is None else scale[:, rows]
        if row_scale is not None and call.format is INT4:
            int4_scale, row_scale = row_scale[0], None
        dequantize_into(weight[rows], int4_scale, dense)
        part = Gemm(x, dense[None], call.out[:, rows], w_scale=row_scale, bias=None if bias is None else bias[rows])
        _run(part, Sm90Gemm.choose(part, sms), Sm90Gemm.variants(part, sms), Sm90Gemm)


_KERNELS: dict[type[Config], Callable[[Gemm, Any], None]] = {
    select.Sm90Gemm: sm90_gemm.launch,
    select.Sm90MixedGemm: sm90_mixed_gemm.launch,
    select.Sm90Gemv: sm90_gemv.launch,
    select.Dequantize: _dequantize_first,
    select.TritonGemm: triton.launch,
    select.TritonGemv: triton_gemv.launch,
    select.TritonRouter: triton_router.launch,
}
