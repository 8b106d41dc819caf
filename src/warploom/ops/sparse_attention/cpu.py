"""`sparse_attention` on the CPU. A unit is one head of one node, whose edges it takes in steps.

A step computes `LANES` scores one by one, and turns them into weights as one vector. The backward pass goes over the
rows for the gradients of q and of the bias, then over the columns for those of k and v. Only one unit adds to any sum,
so threads change no result.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warploom.ops.sparse_attention.call import DROPOUT_BITS, Call, split
from warploom.ops.sparse_attention.layouts import layout
from warploom.primitives.cpu.rows import Strides, clear, read_row, write_row
from warploom.primitives.cpu.splitmix import mix, shift_right
from warploom.primitives.cpu.vector import LANES, LOG2_E, exp2, fma, largest, load, load_until, splat, store, total
from warploom.primitives.splitmix import GOLDEN
from warploom.runtime.checks import MAX_HEAD_DIM
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer, stack_floats

_NO_SEED = torch.zeros(1, dtype=torch.int64, device="cpu")


class _Lists(NamedTuple):
    """The edges, sorted by row or by column."""

    starts: Tensor  # [nodes + 1]
    others: Tensor  # [edges]: the node at each edge's other end.
    numbers: Tensor  # [edges]: each edge's place in the caller's order.


def _lists(call: Call, transposed: bool) -> _Lists:
    def build() -> _Lists:
        owners, order = call.edges[1 - transposed].sort(stable=True)
        nodes = torch.arange(call.shape[transposed] + 1, dtype=torch.int32, device="cpu")
        others = call.edges[int(transposed)][order]
        return _Lists(torch.searchsorted(owners, nodes), others, order.int())

    return layout(call.edges, (__name__, transposed), build)


def sparse_attention(call: Call) -> None:
    _launch(_attend, call, False, call.out, call.lse)


def sparse_attention_backward(*args: Any) -> None:
    call, grads = split(args)
    delta, wants_bias = torch.empty_like(call.lse), grads.bias is not None
    shared = (grads.out, grads.out.stride(), call.lse, delta)
    bias_grad = grads.bias if wants_bias else _bias(call)
    _launch(_row_gradients, call, False, *shared, call.out, grads.q, bias_grad, wants_bias)
    _launch(_column_gradients, call, True, *shared, grads.k, grads.v)


def _bias(call: Call) -> Tensor:
    """q stands in for a missing bias, unread, so that the option costs no compilation."""
    return call.q if call.bias is None else call.bias


def _launch(kernel: CpuKernel, call: Call, transposed: bool, *rest: Any) -> None:
    q, k, v, bias = call.q, call.k, call.v, _bias(call)
    nodes, sizes = call.shape[transposed], (*q.shape[1:], v.shape[2])
    unit_size = (call.edges.shape[1] // max(nodes, 1) + 1) * (sizes[1] + sizes[2])
    kernel(
        nodes * sizes[0],
        unit_size, *_lists(call, transposed), sizes, q, q.stride(), k, k.stride(), v, v.stride(), call.scale, bias,
        bias.stride(0), call.bias is not None, _NO_SEED if call.seed is None else call.seed, call.threshold, call.gain,
        *rest
    )


@CpuKernel
def _attend(
    first: int, last: int, starts: Pointer, others: Pointer, numbers: Pointer, sizes: Strides, q: Pointer,
    q_strides: Strides, k: Pointer, k_strides: Strides, v: Pointer, v_strides: Strides, scale: float, bias: Pointer,
    bias_stride: int, has_bias: bool, seed: Pointer, threshold: int, gain: float, out: Pointer, lse: Pointer
) -> None:
    heads, head_dim, value_dim = sizes
    query, acc = stack_floats(MAX_HEAD_DIM), stack_floats(MAX_HEAD_DIM)
    weights, factors = stack_floats(LANES), stack_floats(LANES)
    for unit in range(first, last):
        row, head = divmod(unit, heads)
        keys, values = k + head * k_strides[1], v + head * v_strides[1]
        read_row(q + (row * q_strides[0] + head * q_strides[1]), head_dim, 1.0, query)
        clear(acc, value_dim)
        row_max, row_sum = np.float32(-1e38), 0.0  # Finite, so that an empty row makes no NaN.
        for start in range(starts[row], starts[row + 1], LANES):
            count = min(LANES, starts[row + 1] - start)
            nodes, edges = others + start, numbers + start
            _dots(query, keys, k_strides[0], nodes, count, head_dim, weights)
            _to_scores(weights, count, scale, bias + head, bias_stride, has_bias, edges)
            _draw(factors, count, seed[0], threshold, gain, edges, heads, head)
            before = row_max
            for at in range(count):
                row_max = weights[at] if weights[at] > row_max else row_max
            exponentials = exp2(load(weights, 0) - row_max)
            rescale = largest(exp2(splat(before - row_max))) if row_max > before else np.float32(1)
            row_sum = row_sum * rescale + total(exponentials)
            store(weights, 0, exponentials * load(factors, 0))
            _add_weighted(acc, rescale, weights, values, v_strides[0], nodes, count, value_dim)
        row_sum = 1.0 if row_sum == 0 else row_sum
        write_row(acc, value_dim, 1.0 / row_sum, out + unit * value_dim)
        lse[unit] = row_max + math.log2(row_sum)


@CpuKernel
def _row_gradients(
    first: int, last: int, starts: Pointer, others: Pointer, numbers: Pointer, sizes: Strides, q: Pointer,
    q_strides: Strides, k: Pointer, k_strides: Strides, v: Pointer, v_strides: Strides, scale: float, bias: Pointer,
    bias_stride: int, has_bias: bool, seed: Pointer, threshold: int, gain: float, out_grad: Pointer,
    grad_strides: Strides, lse: Pointer, delta: Pointer, out: Pointer, q_grad: Pointer, bias_grad: Pointer,
    wants_bias: bool
) -> None:
    """Also fills `delta`: the mean of each row's weight gradients, under its weights."""
    heads, head_dim, value_dim = sizes
    query, upstream = stack_floats(MAX_HEAD_DIM), stack_floats(MAX_HEAD_DIM)
    acc = stack_floats(MAX_HEAD_DIM)
    scores, grads, factors = stack_floats(LANES), stack_floats(LANES), stack_floats(LANES)
    for unit in range(first, last):
        row, head = divmod(unit, heads)
        keys, values = k + head * k_strides[1], v + head * v_strides[1]
        read_row(q + (row * q_strides[0] + head * q_strides[1]), head_dim, 1.0, query)
        own_grad = out_grad + (row * grad_strides[0] + head * grad_strides[1])
        read_row(own_grad, value_dim, 1.0, upstream)
        clear(acc, head_dim)
        delta[unit] = _dot(upstream, out + unit * value_dim, value_dim)
        for start in range(starts[row], starts[row + 1], LANES):
            count = min(LANES, starts[row + 1] - start)
            nodes, edges = others + start, numbers + start
            _dots(query, keys, k_strides[0], nodes, count, head_dim, scores)
            _to_scores(scores, count, scale, bias + head, bias_stride, has_bias, edges)
            _dots(upstream, values, v_strides[0], nodes, count, value_dim, grads)
            _draw(factors, count, seed[0], threshold, gain, edges, heads, head)
            weights = exp2(load(scores, 0) - lse[unit])
            store(grads, 0, weights * (load(grads, 0) * load(factors, 0) - delta[unit]))
            _add_weighted(acc, np.float32(1), grads, keys, k_strides[0], nodes, count, head_dim)
            if wants_bias:
                for at in range(count):
                    bias_grad[edges[at] * heads + head] = grads[at]
        write_row(acc, head_dim, scale, q_grad + unit * head_dim)


@CpuKernel
def _column_gradients(
    first: int, last: int, starts: Pointer, others: Pointer, numbers: Pointer, sizes: Strides, q: Pointer,
    q_strides: Strides, k: Pointer, k_strides: Strides, v: Pointer, v_strides: Strides, scale: float, bias: Pointer,
    bias_stride: int, has_bias: bool, seed: Pointer, threshold: int, gain: float, out_grad: Pointer,
    grad_strides: Strides, lse: Pointer, delta: Pointer, k_grad: Pointer, v_grad: Pointer
) -> None:
    heads, head_dim, value_dim = sizes
    key, value = stack_floats(MAX_HEAD_DIM), stack_floats(MAX_HEAD_DIM)
    k_sums, v_sums = stack_floats(MAX_HEAD_DIM), stack_floats(MAX_HEAD_DIM)
    scores, grads, factors = stack_floats(LANES), stack_floats(LANES), stack_floats(LANES)
    one = np.float32(1)
    for unit in range(first, last):
        column, head = divmod(unit, heads)
        queries, upstreams = q + head * q_strides[1], out_grad + head * grad_strides[1]
        read_row(k + (column * k_strides[0] + head * k_strides[1]), head_dim, 1.0, key)
        read_row(v + (column * v_strides[0] + head * v_strides[1]), value_dim, 1.0, value)
        clear(k_sums, head_dim)
        clear(v_sums, value_dim)
        for start in range(starts[column], starts[column + 1], LANES):
            count = min(LANES, starts[column + 1] - start)
            nodes, edges = others + start, numbers + start
            _dots(key, queries, q_strides[0], nodes, count, head_dim, scores)
            _to_scores(scores, count, scale, bias + head, bias_stride, has_bias, edges)
            _dots(value, upstreams, grad_strides[0], nodes, count, value_dim, grads)
            _draw(factors, count, seed[0], threshold, gain, edges, heads, head)
            for at in range(count):
                scores[at] = scores[at] - lse[nodes[at] * heads + head]
                grads[at] = grads[at] * factors[at] - delta[nodes[at] * heads + head]
            weights = exp2(load(scores, 0))
            store(grads, 0, weights * load(grads, 0))
            store(scores, 0, weights * load(factors, 0))
            _add_weighted(k_sums, one, grads, queries, q_strides[0], nodes, count, head_dim)
            _add_weighted(v_sums, one, scores, upstreams, grad_strides[0], nodes, count, value_dim)
        write_row(k_sums, head_dim, scale, k_grad + unit * head_dim)
        write_row(v_sums, value_dim, 1.0, v_grad + unit * value_dim)


@cpu_function
def _dot(wide: Pointer, other: Pointer, dim: int) -> float:
    products = splat(0.0)
    for at in range(0, dim, LANES):
        products = fma(load(wide, at), load_until(other, at, dim), products)
    return total(products)


@cpu_function
def _dots(wide: Pointer, x: Pointer, stride: int, nodes: Pointer, count: int, dim: int, dots: Pointer) -> None:
    """The product of `wide` with each node's row of x, and 0 in the other lanes."""
    store(dots, 0, splat(0.0))
    for at in range(count):
        dots[at] = _dot(wide, x + nodes[at] * stride, dim)


@cpu_function
def _to_scores(
    dots: Pointer, count: int, scale: float, bias: Pointer, stride: int, has_bias: bool, edges: Pointer
) -> None:
    """Turns products into logs to base 2 of weights, and puts -inf in the other lanes."""
    store(dots, 0, load(dots, 0) * (scale * LOG2_E))
    if has_bias:
        for at in range(count):
            dots[at] = dots[at] + bias[edges[at] * stride] * LOG2_E
    for at in range(count, LANES):
        dots[at] = -math.inf


@cpu_function
def _draw(
    factors: Pointer, count: int, seed: int, threshold: int, gain: float, edges: Pointer, heads: int, head: int
) -> None:
    """What dropout multiplies each weight by."""
    store(factors, 0, splat(gain))
    if threshold:
        for at in range(count):
            word = mix(seed + (edges[at] * heads + head) * GOLDEN)
            factors[at] = gain if shift_right(word, 64 - DROPOUT_BITS) >= threshold else 0.0


@cpu_function
def _add_weighted(
    acc: Pointer, rescale: float, weights: Pointer, x: Pointer, stride: int, nodes: Pointer, count: int, dim: int
) -> None:
    """sums = sums * decay + the weighted sum of the nodes' rows of x."""
    for feature in range(0, dim, LANES):
        added = splat(0.0)
        for at in range(count):
            added = fma(load_until(x + nodes[at] * stride, feature, dim), weights[at], added)
        store(acc, feature, fma(load(acc, feature), rescale, added))
