"""What the CPU kernels do with a *step*: up to `STEP` edges of one node, for a *group* of heads.

A step's rows are float32, with their heads side by side. What an edge has for each head is a vector, a lane a head.
Sums give each head whole vectors of its own.
"""

from typing import NamedTuple

from warploom.ops.sparse_attention.call import DOT, DROPOUT_BITS, GAT, GATV2
from warploom.ops.sparse_attention.cpu.floats import FLOAT32, Form, load_any, prefetch, store_any
from warploom.ops.sparse_attention.cpu.lists import AHEAD
from warploom.primitives.cpu.splitmix import mix, shift_right
from warploom.primitives.cpu.vector import (
    LANES,
    Vector,
    fma,
    load,
    load_first,
    splat,
    store,
    total,
    totals,
    where_positive,
)
from warploom.primitives.splitmix import GOLDEN
from warploom.runtime.cpu.compiler import cpu_function, cpu_inline
from warploom.runtime.cpu.pointer import Pointer, stack_floats, stack_integers

STEP = 16
GROUP_FLOATS = 512  # Of a group's sums.
ROW_FLOATS = GROUP_FLOATS + LANES  # A gather writes whole vectors.
STEP_FLOATS = STEP * GROUP_FLOATS + LANES
EDGE_FLOATS = STEP * LANES


class Group(NamedTuple):
    first: int
    size: int
    heads: int  # Of the call.


class Rows(NamedTuple):
    base: Pointer
    places: Pointer  # Where each edge's row starts.


class Score(NamedTuple):
    kind: int
    scale: float
    att: Pointer
    q_att: Pointer
    bias: Pointer
    bias_form: Form  # Its first stride is -1 without a bias.


class Features(NamedTuple):
    attr: Pointer
    weight: Pointer  # [F, H * D]
    dim: int  # 0 without features.


@cpu_function
def padded(dim: int) -> int:
    return (dim + LANES - 1) // LANES * LANES


@cpu_function
def group_size(dim: int) -> int:
    return min(LANES, GROUP_FLOATS // padded(dim))


@cpu_inline
def read(x: Pointer, form: Form, node: int, group: Group, dim: int, row: Pointer) -> None:
    runs, run = (1, group.size * dim) if form[1] == dim else (group.size, dim)
    for head in range(runs):
        source = node * form[0] + (group.first + head) * form[1]
        for at in range(0, run, LANES):
            store(row, head * dim + at, load_any(x, form, source + at, run - at))


@cpu_function
def gather(
    x: Pointer, form: Form, nodes: Pointer, count: int, group: Group, dim: int, room: Rows, must_copy: bool
) -> Rows:
    """The nodes' rows: where they are if they have the right form, and else in `room`."""
    width, places = group.size * dim, room.places
    is_copied = must_copy or form[2] != FLOAT32 or (form[1] != dim and group.size > 1)
    for edge in range(count):
        prefetch(x, form, nodes[edge + AHEAD] * form[0] + group.first * form[1], width)
        places[edge] = edge * width if is_copied else nodes[edge] * form[0] + group.first * form[1]
        if is_copied:
            read(x, form, nodes[edge], group, dim, room.base + edge * width)
    return Rows(room.base if is_copied else x, places)


@cpu_function
def add_features(
    features: Features, edges: Pointer, count: int, group: Group, dim: int, rows: Pointer, more: Pointer, to_both: bool
) -> None:
    """Adds each edge's projected features to its copied row."""
    width = group.size * dim
    for at in range(0, width, LANES):
        weight = features.weight + (group.first * dim + at)
        for edge in range(count):
            attr, added = features.attr + edges[edge] * features.dim, splat(0.0)
            for feature in range(features.dim):
                added = fma(load_first(weight + feature * group.heads * dim, width - at), attr[feature], added)
            store(rows, edge * width + at, load(rows, edge * width + at) + added)
            if to_both:
                store(more, edge * width + at, load(more, edge * width + at) + added)


@cpu_function
def dot(own: Pointer, row: Pointer, size: int, dim: int, scratch: Pointer) -> Vector:
    """The product of each head of `own` with that of one row."""
    for head in range(size):
        products = splat(0.0)
        for at in range(0, dim, LANES):
            place = head * dim + at
            products = fma(load_first(own + place, dim - at), load_first(row + place, dim - at), products)
        scratch[head] = total(products)
    return load_first(scratch, size)


@cpu_function
def dots(own: Pointer, rows: Rows, count: int, size: int, dim: int, out: Pointer) -> None:
    """`dot` with each row, four at a time."""
    base, places, last = rows.base, rows.places, count - 1
    for edge in range(0, count, 4):
        w, x = base + places[edge], base + places[min(edge + 1, last)]
        y, z = base + places[min(edge + 2, last)], base + places[min(edge + 3, last)]
        for head in range(size):
            a = b = c = d = splat(0.0)
            for at in range(head * dim, (head + 1) * dim, LANES):
                left = (head + 1) * dim - at
                mine = load_first(own + at, left)
                a, b = fma(mine, load_first(w + at, left), a), fma(mine, load_first(x + at, left), b)
                c, d = fma(mine, load_first(y + at, left), c), fma(mine, load_first(z + at, left), d)
            into = out + (edge * LANES + head)
            into[0], into[LANES], into[2 * LANES], into[3 * LANES] = totals(a, b, c, d)


@cpu_function
def _activate(own: Pointer, rows: Rows, count: int, width: int, slope: float, out: Rows) -> None:
    """LeakyReLU of `own` plus each row."""
    for edge in range(count):
        row, out.places[edge] = rows.base + rows.places[edge], edge * width
        for at in range(0, width, LANES):
            sums = load_first(own + at, width - at) + load_first(row + at, width - at)
            store(out.base, edge * width + at, where_positive(sums, sums, sums * slope))


@cpu_function
def row_terms(score: Score, query: Pointer, group: Group, dim: int, scratch: Pointer) -> Vector:
    """What a row adds to all of its edges' scores, before any LeakyReLU."""
    if score.kind != GAT:
        return splat(0.0)
    return dot(score.q_att + group.first * dim, query, group.size, dim, scratch)


@cpu_function
def compute_scores(
    score: Score, query: Pointer, terms: Vector, keys: Rows, edges: Pointer, count: int, group: Group, dim: int,
    scores: Pointer, slopes: Pointer
) -> None:
    """Fills `scores`, and for GAT LeakyReLU's `slopes`."""
    size = group.size
    if score.kind == GATV2:
        activated = Rows(stack_floats(STEP_FLOATS), stack_integers(STEP))
        _activate(query, keys, count, size * dim, score.scale, activated)
        keys = activated
    dots(query if score.kind == DOT else score.att + group.first * dim, keys, count, size, dim, scores)
    for edge in range(count):
        sums = fma(load_first(scores + edge * LANES, size), score.scale if score.kind == DOT else 1.0, terms)
        if score.bias_form[0] >= 0:
            sums += load_any(score.bias, score.bias_form, edges[edge] * score.bias_form[0] + group.first, size)
        if score.kind == GAT:
            slope = where_positive(sums, 1.0, score.scale)
            store(slopes, edge * LANES, slope)
            sums *= slope
        store(scores, edge * LANES, sums)


@cpu_function
def _add_slopes(
    acc: Pointer, weights: Pointer, own: Pointer, rows: Rows, count: int, size: int, dim: int, slope: float
) -> None:
    """`add_weighted` of LeakyReLU's slopes at `own` plus each row."""
    for head in range(size):
        for at in range(0, dim, LANES):
            added, mine = splat(0.0), load_first(own + (head * dim + at), dim - at)
            for edge in range(count):
                sums = mine + load_first(rows.base + (rows.places[edge] + head * dim + at), dim - at)
                added = fma(where_positive(sums, 1.0, slope), weights[edge * LANES + head], added)
            store(acc, head * padded(dim) + at, load(acc, head * padded(dim) + at) + added)


@cpu_function
def draw(seed: int, threshold: int, gain: float, edges: Pointer, count: int, group: Group, factors: Pointer) -> None:
    """What dropout multiplies each weight by."""
    for edge in range(count):
        store(factors, edge * LANES, splat(gain))
        for head in range(group.size if threshold else 0):
            word = mix(seed + (edges[edge] * group.heads + group.first + head) * GOLDEN)
            factors[edge * LANES + head] = gain * (shift_right(word, 64 - DROPOUT_BITS) >= threshold)


@cpu_function
def add_weighted(acc: Pointer, weights: Pointer, rows: Rows, count: int, size: int, dim: int) -> None:
    """Adds the rows' weighted sum."""
    for head in range(size):
        for at in range(0, dim, LANES):
            added = splat(0.0)
            for edge in range(count):
                row = load_first(rows.base + (rows.places[edge] + head * dim + at), dim - at)
                added = fma(row, weights[edge * LANES + head], added)
            store(acc, head * padded(dim) + at, load(acc, head * padded(dim) + at) + added)


@cpu_function
def _add_totals(acc: Pointer, weights: Pointer, count: int, size: int, dim: int) -> None:
    """`add_weighted` of rows of ones."""
    for head in range(size):
        added = weights[head]
        for edge in range(1, count):
            added += weights[edge * LANES + head]
        for at in range(head * padded(dim), head * padded(dim) + dim, LANES):
            store(acc, at, load(acc, at) + added)


@cpu_function
def add_score_gradients(
    score: Score, acc: Pointer, grads: Pointer, own: Pointer, rows: Rows, count: int, size: int, dim: int
) -> None:
    """Adds to a node's sums. `rows` are the keys of a query's edges, or the queries of a key's."""
    if score.kind == DOT:
        add_weighted(acc, grads, rows, count, size, dim)
    elif score.kind == GAT:
        _add_totals(acc, grads, count, size, dim)
    else:
        _add_slopes(acc, grads, own, rows, count, size, dim, score.scale)


@cpu_function
def scale_heads(acc: Pointer, factors: Pointer, size: int, dim: int) -> None:
    for head in range(size):
        for at in range(head * padded(dim), head * padded(dim) + dim, LANES):
            store(acc, at, load(acc, at) * factors[head])


@cpu_function
def finish_gradient(
    score: Score, att: Pointer, own: Pointer, acc: Pointer, group: Group, dim: int, att_share: Pointer
) -> None:
    """Turns a node's sums into its gradient, and adds to the unit's share of that of `att`."""
    for head in range(group.size):
        for at in range(0, dim, LANES):
            place, feature = head * padded(dim) + at, (group.first + head) * dim + at
            sums = load(acc, place)
            if score.kind == DOT:
                store(acc, place, sums * score.scale)
            else:
                store(acc, place, sums * load_first(att + feature, dim - at))
                share = load_first(own + (head * dim + at), dim - at) * sums
                share = where_positive(sums * sums, share, sums)  # A node without edges may hold anything.
                store(att_share, place, load(att_share, place) + share)


@cpu_function
def write(
    acc: Pointer, group: Group, dim: int, out: Pointer, form: Form, node: int, partials: Pointer, part: int
) -> None:
    """To the node's row of `out`, or with a part, to that row of `partials`. Both are contiguous."""
    if part >= 0:
        out, form, node = partials, (form[0], form[1], FLOAT32), part
    for head in range(group.size):
        target = (node * group.heads + group.first + head) * dim
        for at in range(0, dim, LANES):
            store_any(out, form, target + at, dim - at, load(acc, head * padded(dim) + at))
