"""The CPU kernels. Each walks its units' nodes, a group of heads at a time, and their edges in steps.

The forward pass has an online softmax. The backward pass goes over the rows for the gradient of q, and leaves each
edge's weight and its score's gradient. Then it goes over the columns for those of k and v. Only one unit adds to any
sum, so threads change no result.
"""

import math

import numpy as np

from warploom.ops.sparse_attention.call import DOT, GAT, GATV2
from warploom.ops.sparse_attention.cpu import steps
from warploom.ops.sparse_attention.cpu.floats import Form, store_any
from warploom.ops.sparse_attention.cpu.lists import count_parts, node_at, piece_of
from warploom.ops.sparse_attention.cpu.steps import (
    EDGE_FLOATS,
    ROW_FLOATS,
    STEP,
    STEP_FLOATS,
    Features,
    Group,
    Rows,
    Score,
)
from warploom.primitives.cpu.rows import Strides, clear
from warploom.primitives.cpu.vector import (
    LANES,
    LOG2_E,
    exp2,
    fma,
    load,
    load_first,
    maximum,
    splat,
    store,
    store_first,
    where_positive,
)
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer, stack_floats, stack_integers

_LOWEST = -1e38  # The first `row_max`. It is finite, so that an empty row makes no NaN.


@CpuKernel
def attend(
    first: int, last: int, starts: Pointer, others: Pointer, numbers: Pointer, sizes: Strides, q: Pointer, q_form: Form,
    k: Pointer, k_form: Form, v: Pointer, v_form: Form, kind: int, scale: float, att: Pointer, q_att: Pointer,
    bias: Pointer, bias_form: Form, attr: Pointer, weight: Pointer, edge_dim: int, seed: Pointer, threshold: int,
    gain: float, out: Pointer, out_form: Form, lse: Pointer, partials: Pointer, partial_lse: Pointer,
    all_scores: Pointer, wants_scores: bool
) -> None:
    nodes, length, heads, dim, value_dim = sizes
    score, features = Score(kind, scale, att, q_att, bias, bias_form), Features(attr, weight, edge_dim)
    query, acc, lanes = stack_floats(ROW_FLOATS), stack_floats(ROW_FLOATS), stack_floats(LANES)
    k_room = Rows(stack_floats(STEP_FLOATS), stack_integers(STEP))
    v_room = Rows(stack_floats(STEP_FLOATS), stack_integers(STEP))
    weights, factors = stack_floats(EDGE_FLOATS), stack_floats(EDGE_FLOATS)
    most = steps.group_size(max(dim, value_dim))
    for unit in range(first, last):
        for head in range(0, heads, most):
            group = Group(head, min(most, heads - head), heads)
            for row in _nodes_of(starts, nodes, unit, length):
                begin, end, part = piece_of(starts, row, unit, length)
                if end < 0:
                    continue
                steps.read(q, q_form, row, group, dim, query)
                terms = steps.row_terms(score, query, group, dim, lanes)
                clear(acc, group.size * steps.padded(value_dim))
                row_max, row_sum = splat(_LOWEST), splat(0.0)
                for start in range(begin, end, STEP):
                    count, edges = min(STEP, end - start), numbers + start
                    keys, values = _gather_step(
                        k, k_form, v, v_form, kind, features, others + start, edges, count, group, dim, value_dim,
                        k_room, v_room
                    )
                    steps.compute_scores(score, query, terms, keys, edges, count, group, dim, weights, factors)
                    steps.draw(seed[0], threshold, gain, edges, count, group, factors)
                    before = row_max
                    for edge in range(count):
                        scores = load(weights, edge * LANES)
                        row_max = maximum(row_max, scores)
                        if wants_scores:
                            store_first(all_scores + (edges[edge] * heads + head), group.size, scores)
                    if start > begin:
                        store(lanes, 0, exp2((before - row_max) * LOG2_E))
                        steps.scale_heads(acc, lanes, group.size, value_dim)
                        row_sum *= load(lanes, 0)
                    added = splat(0.0)
                    for at in range(0, count * LANES, LANES):
                        exponentials = exp2((load(weights, at) - row_max) * LOG2_E)
                        added += exponentials
                        store(weights, at, exponentials * load(factors, at))
                    row_sum += added
                    steps.add_weighted(acc, weights, values, count, group.size, value_dim)
                row_sum += where_positive(row_sum, 0.0, 1.0)
                store(lanes, 0, 1.0 / row_sum)
                steps.scale_heads(acc, lanes, group.size, value_dim)
                steps.write(acc, group, value_dim, out, out_form, row, partials, part)
                store(lanes, 0, row_sum)
                for at in range(group.size):
                    lanes[at] = math.log2(lanes[at])
                logs = lse + row * heads if part < 0 else partial_lse + part * heads
                store_first(logs + head, group.size, fma(row_max, LOG2_E, load(lanes, 0)))


@CpuKernel
def row_gradients(
    first: int, last: int, starts: Pointer, others: Pointer, numbers: Pointer, sizes: Strides, q: Pointer, q_form: Form,
    k: Pointer, k_form: Form, v: Pointer, v_form: Form, kind: int, scale: float, att: Pointer, q_att: Pointer,
    bias: Pointer, bias_form: Form, attr: Pointer, weight: Pointer, edge_dim: int, out_grad: Pointer, grad_form: Form,
    by_edge: Pointer, att_shares: Pointer, q_grad: Pointer, q_grad_form: Form, partials: Pointer, seed: Pointer,
    threshold: int, gain: float, out: Pointer, lse: Pointer, scores_grad: Pointer, has_scores_grad: bool
) -> None:
    """Fills `by_edge`, `[edges, 2, heads]`: the scores' gradients, and the weights after dropout."""
    nodes, length, heads, dim, value_dim = sizes
    score, features = Score(kind, scale, att, q_att, bias, bias_form), Features(attr, weight, edge_dim)
    query, upstream, lanes = stack_floats(ROW_FLOATS), stack_floats(ROW_FLOATS), stack_floats(LANES)
    acc, att_share = stack_floats(ROW_FLOATS), stack_floats(ROW_FLOATS)
    k_room = Rows(stack_floats(STEP_FLOATS), stack_integers(STEP))
    v_room = Rows(stack_floats(STEP_FLOATS), stack_integers(STEP))
    scores, slopes = stack_floats(EDGE_FLOATS), stack_floats(EDGE_FLOATS)
    grads, factors = stack_floats(EDGE_FLOATS), stack_floats(EDGE_FLOATS)
    most = steps.group_size(max(dim, value_dim))
    for unit in range(first, last):
        for head in range(0, heads, most):
            group = Group(head, min(most, heads - head), heads)
            clear(att_share, group.size * steps.padded(dim))
            for row in _nodes_of(starts, nodes, unit, length):
                begin, end, part = piece_of(starts, row, unit, length)
                if end < 0:
                    continue
                steps.read(q, q_form, row, group, dim, query)
                steps.read(out_grad, grad_form, row, group, value_dim, upstream)
                terms = steps.row_terms(score, query, group, dim, lanes)
                # The mean of the row's weight gradients, under its weights.
                delta = steps.dot(upstream, out + (row * heads + head) * value_dim, group.size, value_dim, lanes)
                log = load_first(lse + (row * heads + head), group.size)
                clear(acc, group.size * steps.padded(dim))
                for start in range(begin, end, STEP):
                    count, edges = min(STEP, end - start), numbers + start
                    keys, values = _gather_step(
                        k, k_form, v, v_form, kind, features, others + start, edges, count, group, dim, value_dim,
                        k_room, v_room
                    )
                    steps.compute_scores(score, query, terms, keys, edges, count, group, dim, scores, slopes)
                    steps.dots(upstream, values, count, group.size, value_dim, grads)
                    steps.draw(seed[0], threshold, gain, edges, count, group, factors)
                    for edge in range(count):
                        at, place = edge * LANES, edges[edge] * heads
                        weights, factor = exp2(fma(load(scores, at), LOG2_E, 0.0 - log)), load(factors, at)
                        grad = weights * (load_first(grads + at, group.size) * factor - delta)
                        if has_scores_grad:
                            grad += load_first(scores_grad + (place + head), group.size)
                        if kind == GAT:
                            grad *= load(slopes, at)
                        store(grads, at, grad)
                        store_first(by_edge + (2 * place + head), group.size, grad)
                        store_first(by_edge + (2 * place + heads + head), group.size, weights * factor)
                    steps.add_score_gradients(score, acc, grads, query, keys, count, group.size, dim)
                steps.finish_gradient(score, q_att, query, acc, group, dim, att_share)
                steps.write(acc, group, dim, q_grad, q_grad_form, row, partials, part)
            if kind != DOT:
                steps.write(att_share, group, dim, att_shares, q_form, unit, att_shares, unit)


@CpuKernel
def column_gradients(
    first: int, last: int, starts: Pointer, others: Pointer, numbers: Pointer, sizes: Strides, q: Pointer, q_form: Form,
    k: Pointer, k_form: Form, _v: Pointer, _v_form: Form, kind: int, scale: float, att: Pointer, q_att: Pointer,
    bias: Pointer, bias_form: Form, attr: Pointer, weight: Pointer, edge_dim: int, out_grad: Pointer, grad_form: Form,
    by_edge: Pointer, att_shares: Pointer, k_grad: Pointer, k_grad_form: Form, k_parts: Pointer, v_grad: Pointer,
    v_grad_form: Form, v_parts: Pointer
) -> None:
    nodes, length, heads, dim, value_dim = sizes
    score, features = Score(kind, scale, att, q_att, bias, bias_form), Features(attr, weight, edge_dim)
    key, att_share = stack_floats(ROW_FLOATS), stack_floats(ROW_FLOATS)
    k_sums, v_sums = stack_floats(ROW_FLOATS), stack_floats(ROW_FLOATS)
    q_room = Rows(stack_floats(STEP_FLOATS), stack_integers(STEP))
    grad_room = Rows(stack_floats(STEP_FLOATS), stack_integers(STEP))
    grads, weights = stack_floats(EDGE_FLOATS), stack_floats(EDGE_FLOATS)
    most = steps.group_size(max(dim, value_dim))
    for unit in range(first, last):
        for head in range(0, heads, most):
            group = Group(head, min(most, heads - head), heads)
            floats = group.size * steps.padded(dim)
            clear(att_share, floats)
            for column in _nodes_of(starts, nodes, unit, length):
                begin, end, part = piece_of(starts, column, unit, length)
                if end < 0:
                    continue
                if kind != DOT:
                    steps.read(k, k_form, column, group, dim, key)
                clear(k_sums, floats)
                clear(v_sums, group.size * steps.padded(value_dim))
                for start in range(begin, end, STEP):
                    count, edges = min(STEP, end - start), numbers + start
                    for edge in range(count):
                        place = by_edge + (2 * edges[edge] * heads + head)
                        store(grads, edge * LANES, load_first(place, group.size))
                        store(weights, edge * LANES, load_first(place + heads, group.size))
                    rows, is_added_to = others + start, kind == GATV2 and edge_dim > 0
                    upstreams = steps.gather(out_grad, grad_form, rows, count, group, value_dim, grad_room, np.bool_(0))
                    queries = q_room
                    if kind != GAT:
                        queries = steps.gather(q, q_form, rows, count, group, dim, q_room, is_added_to)
                    if is_added_to:
                        steps.add_features(features, edges, count, group, dim, q_room.base, q_room.base, kind == DOT)
                    steps.add_score_gradients(score, k_sums, grads, key, queries, count, group.size, dim)
                    steps.add_weighted(v_sums, weights, upstreams, count, group.size, value_dim)
                steps.finish_gradient(score, att, key, k_sums, group, dim, att_share)
                if kind == DOT:
                    steps.write(v_sums, group, value_dim, v_grad, v_grad_form, column, v_parts, part)
                else:
                    for at in range(0, floats, LANES):
                        store(k_sums, at, load(k_sums, at) + load(v_sums, at))
                steps.write(k_sums, group, dim, k_grad, k_grad_form, column, k_parts, part)
            if kind != DOT:
                steps.write(att_share, group, dim, att_shares, q_form, unit, att_shares, unit)


@CpuKernel
def combine(
    first: int, last: int, starts: Pointer, sizes: Strides, partials: Pointer, out: Pointer, out_form: Form,
    partial_lse: Pointer, lse: Pointer, has_lse: bool
) -> None:
    """Adds the parts of each hub, or with LSEs takes their mean, weighted by their softmax sums."""
    nodes, length, heads, dim = sizes
    for unit in range(first, last):
        node = node_at(starts, nodes, unit * length)
        count = count_parts(starts, node, unit, length)
        for head in range(heads if count else 0):
            parts, top, row_sum = range(unit * heads + head, (unit + count) * heads, heads), -math.inf, 1.0
            if has_lse:
                row_sum = 0.0
                for part in parts:
                    top = max(top, partial_lse[part])
                for part in parts:
                    row_sum += math.exp2(partial_lse[part] - top)
                lse[node * heads + head] = top + math.log2(row_sum)
            for at in range(0, dim, LANES):
                sums = splat(0.0)
                for part in parts:
                    share = math.exp2(partial_lse[part] - top) / row_sum if has_lse else 1.0
                    sums = fma(load_first(partials + (part * dim + at), dim - at), share, sums)
                store_any(out, out_form, (node * heads + head) * dim + at, dim - at, sums)


@cpu_function
def _nodes_of(starts: Pointer, nodes: int, unit: int, length: int) -> range:
    return range(node_at(starts, nodes, unit * length), node_at(starts, nodes, (unit + 1) * length - 1) + 1)


@cpu_function
def _gather_step(
    k: Pointer, k_form: Form, v: Pointer, v_form: Form, kind: int, features: Features, columns: Pointer, edges: Pointer,
    count: int, group: Group, dim: int, value_dim: int, k_room: Rows, v_room: Rows
) -> tuple[Rows, Rows]:
    """The keys and the values, with their features."""
    keys = steps.gather(k, k_form, columns, count, group, dim, k_room, features.dim > 0)
    if kind != DOT and not features.dim:
        return keys, keys
    values = steps.gather(v, v_form, columns, count, group, value_dim, v_room, kind == DOT and features.dim > 0)
    if features.dim:
        steps.add_features(features, edges, count, group, dim, keys.base, values.base, kind == DOT)
    return keys, values
