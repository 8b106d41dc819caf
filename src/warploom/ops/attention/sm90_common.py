"""What the Hopper kernels share: a call as they receive it, how they address it, and its scales, sinks and cap."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.extra import libdevice

from warploom.ops.attention.call import NO_WINDOW, Call
from warploom.primitives.gpu.arithmetic import LOG2_E
from warploom.primitives.gpu.layouts import View
from warploom.primitives.gpu.pdl import prefetch
from warploom.primitives.gpu.rope import Rotary
from warploom.primitives.gpu.softmax import HEADROOM, LOWEST


class Batch(NamedTuple):
    """Where each request's queries and keys lie, and which keys a query sees."""

    cu_seqlens_q: Any
    cu_seqlens_k: Any
    kv_lens: Any
    page_table: Any
    table_stride: Any
    requests: Any
    q_length: Any
    k_length: Any
    q_heads: Any
    group: Any
    behind: Any  # A query sees from this many keys before its own position
    ahead: Any  # to this many after it,
    links: Any  # but only the steps that these lead through, if there is a block mask.
    first_keys: Any  # `Shared.first_keys`, or None.


class Scoring(NamedTuple):
    """What turns products into scores, and weighted sums into results. Each may be None."""

    scale: Any
    softcap: Any
    sinks: Any
    q_scale: Any
    k_scale: Any
    v_scale: Any


@dataclass(frozen=True)
class Traits:
    """What is fixed when a kernel is compiled, besides dtypes and which arguments are None."""

    head_dim: int
    value_dim: int
    page_size: int  # 0 without a page table.
    k_per_token: bool  # Whether each key has a scale of its own,
    v_per_token: bool  # and each value.
    widens_k: bool  # Whether `sm90_prefill` multiplies FP8 keys in 16 bits.
    widens_v: bool  # Whether the values are FP8.
    is_int4: bool
    rotary: Rotary | None = None  # Of `fused_decode`.

    @property
    def per_token(self) -> bool:
        return self.k_per_token or self.v_per_token

    @property
    def stores_by_tma(self) -> bool:
        """Whether `sm90_prefill` has the shared memory to store by TMA, which is faster."""
        return self.head_dim <= 128 and not self.widens_k


def traits_of(call: Call) -> Traits:
    is_fp8 = call.k.itemsize == 1 and not call.is_int4
    return Traits(
        head_dim=call.q.shape[3],
        value_dim=call.out.shape[3],
        page_size=0 if call.page_table is None else call.k.shape[1],
        k_per_token=call.is_int4 or _is_per_token(call.k_scale),
        v_per_token=call.is_int4 or _is_per_token(call.v_scale),
        # FP8 tensor cores sum in about 13 bits: enough for the result, but not for a float32 LSE.
        widens_k=is_fp8 and (call.q.itemsize > 1 or call.lse is not None),
        widens_v=is_fp8,
        is_int4=call.is_int4
    )


def _is_per_token(scale: Tensor | None) -> bool:
    return scale is not None and scale.stride()[:2] != (0, 0)


def view_of(x: Tensor) -> View:
    """With the strides of its item (or page), token and head axes."""
    return View(x, x.stride()[:3])


def batch_of(call: Call, first_keys: Tensor | None = None) -> Batch:
    return Batch(
        call.cu_seqlens_q, call.cu_seqlens_k, call.kv_lens, call.page_table,
        0 if call.page_table is None else call.page_table.stride(0), call.batch, call.q.shape[1], call.k.shape[1],
        call.q.shape[2], call.group, call.window - 1, 0 if call.causal else NO_WINDOW, None, first_keys
    )


def scoring_of(call: Call) -> Scoring:
    scales = (call.q_scale, call.k_scale, call.v_scale)
    return Scoring(
        call.scale, call.softcap or None, call.sinks, *(None if scale is None else view_of(scale) for scale in scales)
    )


@gluon.jit
def at(view: View, item: gl.tensor, token: gl.tensor, head: gl.tensor) -> gl.tensor:
    offset = item.to(gl.int64) * view.strides[0] + token.to(gl.int64) * view.strides[1]
    return view.pointer + (offset + head.to(gl.int64) * view.strides[2])


@gluon.jit
def lse_at(lse: gl.tensor, batch: Batch, item: gl.tensor, token: gl.tensor, head: gl.tensor) -> gl.tensor:
    return lse + (item.to(gl.int64) * batch.q_length + token) * batch.q_heads + head


@gluon.jit
def prefetch_indices(batch: Batch) -> None:
    """Between them, the programs start to bring lengths and page table into L2."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    thread = gl.arange(0, THREADS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    programs = gl.num_programs(0) * gl.num_programs(1)
    line = thread * programs + gl.program_id(1) * gl.num_programs(0) + gl.program_id(0)
    if batch.cu_seqlens_q is not None:
        _prefetch_line(batch.cu_seqlens_q, line, batch.requests)
    if batch.page_table is not None:
        _prefetch_line(batch.kv_lens, line, batch.requests)
        _prefetch_line(batch.page_table, line, batch.requests * batch.table_stride.to(gl.int64))


@gluon.jit
def _prefetch_line(indices: gl.tensor, line: gl.tensor, count: gl.tensor) -> None:
    prefetch(indices + 8 * line, 8 * line < count)


@gluon.jit
def queries_of(batch: Batch, request: gl.tensor) -> gl.tuple:
    """The item, first token and count of one or many requests' queries. None past the batch."""
    return _span(batch.cu_seqlens_q, batch.q_length, request, request < batch.requests)


@gluon.jit
def keys_of(batch: Batch, request: gl.tensor) -> gl.tuple:
    """A request's first key and its count of keys. `locate` finds their item or page."""
    real = request < batch.requests
    if batch.kv_lens is not None:
        return request * 0, gl.load(batch.kv_lens + request, real, other=0).to(gl.int32)
    else:
        _, start, length = _span(batch.cu_seqlens_k, batch.k_length, request, real)
        return start, length


@gluon.jit
def from_first_key(batch: Batch, request: gl.tensor, key: gl.tensor) -> gl.tensor:
    """This key, or the first that `cascade` leaves to the request, if that comes later."""
    if batch.first_keys is not None:
        key = gl.maximum(key, gl.load(batch.first_keys + request, request < batch.requests, other=0).to(gl.int32))
    return key


@gluon.jit
def _span(offsets: gl.tensor | None, length: gl.tensor, request: gl.tensor, real: gl.tensor) -> gl.tuple:
    if offsets is None:
        return request, request * 0, gl.where(real, length, 0)
    else:
        start = gl.load(offsets + request, real, other=0).to(gl.int32)
        end = gl.load(offsets + request + 1, real, other=0).to(gl.int32)
        return request * 0, start, end - start


@gluon.jit
def locate(
    batch: Batch, request: gl.tensor, start: gl.tensor, key: gl.tensor, real: gl.tensor, TRAITS: gl.constexpr
) -> gl.tuple:
    """Where keys lie on the first two axes of k and v. Those that are not `real` get page 0."""
    if batch.page_table is None:
        return request if batch.cu_seqlens_k is None else request * 0, start + key
    else:
        key = key.to(gl.uint32)
        row = batch.page_table + request.to(gl.int64) * batch.table_stride
        page = gl.load(row + (key // TRAITS.page_size).to(gl.int32), real, other=0)
        return page.to(gl.int32), (key % TRAITS.page_size).to(gl.int32)


@gluon.constexpr_function
def widened(dtype: gl.dtype) -> gl.dtype:
    """FP8 becomes fp16, in one instruction for two values. So do the codes of int4."""
    return gl.float16 if dtype.is_fp8() or dtype.is_int() else dtype


_TINY = gl.constexpr(1e-36)


@gluon.jit
def softmax_start(scoring: Scoring, head: gl.tensor, has_sink: gl.tensor) -> gl.tuple:
    """`row_max` and `row_sum` before any key. A sink is a first key whose value is zero."""
    row_max = gl.full(head.shape, LOWEST, gl.float32, head.type.layout)
    if scoring.sinks is None:
        return row_max, gl.zeros_like(row_max)
    else:
        sink = gl.load(scoring.sinks + head, has_sink, other=-float("inf")).to(gl.float32) * LOG2_E
        row_max = gl.maximum(row_max, sink - HEADROOM)
        return row_max, gl.exp2(sink - row_max)


@gluon.jit
def score_factor(
    scoring: Scoring, item: gl.tensor, token: gl.tensor, head: gl.tensor, kv_head: gl.tensor, is_row: gl.tensor,
    TRAITS: gl.constexpr
) -> gl.tensor:
    """For each row, the product of all scales that its keys share, in base 2."""
    factor = gl.full(is_row.shape, 1.0, gl.float32, is_row.type.layout) * (scoring.scale * LOG2_E)
    if scoring.q_scale is not None:
        factor *= gl.load(at(scoring.q_scale, item, token, head), is_row, other=1.0)
    if scoring.k_scale is not None and not TRAITS.k_per_token:
        factor *= gl.load(scoring.k_scale.pointer + kv_head * scoring.k_scale.strides[2])
    return gl.where(factor == 0, _TINY, factor)  # A hidden key's -inf times 0 is NaN.


@gluon.jit
def first_descale(scoring: Scoring, kv_head: gl.tensor, like: gl.tensor, TRAITS: gl.constexpr) -> gl.tensor:
    """Each row's descale: what its weighted sum is multiplied by in the end."""
    descale = gl.full(like.shape, _TINY if TRAITS.v_per_token else 1.0, gl.float32, like.type.layout)
    if scoring.v_scale is not None and not TRAITS.v_per_token:
        descale *= gl.load(scoring.v_scale.pointer + kv_head * scoring.v_scale.strides[2])
    return descale


@gluon.jit
def soft_cap(scoring: Scoring, products: gl.tensor, factor: gl.tensor) -> gl.tuple:
    """Applies the soft cap, if any. A score is a product times its row's factor, here and after."""
    if scoring.softcap is not None:
        products = libdevice.tanh(products * gl.expand_dims(factor / (scoring.softcap * LOG2_E), 1))
        factor = gl.zeros_like(factor) + scoring.softcap * LOG2_E
    return products, factor
