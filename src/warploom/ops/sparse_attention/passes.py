"""The two passes: each allocates its results and runs on a backend. Those in steady use are planned.

`inputs` are the fields of a `Call` that come before its outputs. For one head, q, k and v may lack that axis.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from warploom.ops.sparse_attention import reference
from warploom.ops.sparse_attention.call import DOT, MASK, Backward, Call, Gradients
from warploom.runtime import compat
from warploom.runtime.checks import check_range
from warploom.runtime.operator import Operator
from warploom.runtime.plans import planned

# Making a plan costs several calls' time, which a mask for one batch would not win back.
CALLS_BEFORE_PLANS = 16
_MAX_SIZES = 64  # Of the latest graphs given as tensors, whose calls are counted.

EDGES, SCORE, LOOPS, LIFETIME = map(Call._fields.index, ("edges", "score", "loops", "lifetime"))

# The forms of a forward pass's results: one in q's dtype; one that is wide; or a wide one to keep and another for the
# caller, which may have its heads joined.
NARROW, WIDE, COPIED, JOINED = range(4)

# By a mask's storage, as its layouts are: for each pass, its count of calls, and then its planned form.
_plans: WeakKeyDictionary[Any, dict[Callable, Any]] = WeakKeyDictionary()


def _check_edges(call: Call) -> None:
    if call.lifetime != MASK:
        check_range("edge_index", call.edges[0], 0, call.shape[1] - 1)
        check_range("edge_index", call.edges[1], 0, call.shape[0] - 1)


_attend = Operator(
    reference.sparse_attention, writes=("out", "lse", "scores", "result"), check_values=_check_edges, takes_any=True
)
_differentiate = Operator(reference.sparse_attention_backward, writes=Gradients._fields[2:], takes_any=True)


def forward(inputs: tuple, form: int, wants_scores: bool) -> tuple[Tensor, ...]:
    """The caller's result; the result to keep; the logs of its softmax sums; and if they are wanted, the scores."""
    return _run(unplanned_forward, inputs, form, wants_scores, None)


def backward(
    inputs: tuple, wanted: tuple[bool, ...], out: Tensor, lse: Tensor, out_grad: Tensor, scores_grad: Tensor | None
) -> list[Tensor | None]:
    """A gradient or None for each input that may have one."""
    found = iter(_run(unplanned_backward, inputs, wanted[3], wanted[6], out, lse, out_grad, scores_grad))
    return [None if x is None else next(found) for x in trained(inputs, wanted[3], wanted[6])]


def trained(inputs: tuple, wants_bias: bool, wants_attr: bool) -> tuple[Tensor | None, ...]:
    """The inputs that may have a gradient, with None for those to which the backward pass gives none."""
    q, k, v, bias, att, q_att, edge_attr, edge_weight = inputs[:EDGES]
    return q, k, v, bias if wants_bias else None, att, q_att, edge_attr if wants_attr else None, edge_weight


def with_heads(*tensors: Any) -> list[Any]:
    return [x if x is None else x.unsqueeze(1) for x in tensors]


def _run(function: Callable[..., tuple[Tensor, ...]], inputs: tuple, *rest: Any) -> tuple[Tensor, ...]:
    if torch.compiler.is_compiling() or not (inputs[LIFETIME] == MASK and inputs[SCORE] == DOT):
        return function(0, *rest, *inputs)
    return run_planned(function, inputs, *rest)


def run_planned(function: Callable[..., tuple[Tensor, ...]], inputs: tuple, *rest: Any) -> tuple[Tensor, ...]:
    """`function(stream, *rest, *inputs)`, by a plan once this mask, or edges of these sizes, are in steady use.

    Any layout that it uses must be a mask's, or lie in a tensor that it gets or makes.
    """
    edges = inputs[EDGES]
    if not edges.is_cuda:
        return function(0, *rest, *inputs)
    if inputs[LIFETIME] == MASK:
        plans = _plans.get(storage := edges.untyped_storage()) or _plans.setdefault(storage, {})
    else:
        plans = _plans_by_size(inputs[0].shape[0], edges.shape[1])
    found = plans.get(function, 0)
    if isinstance(found, int):
        plans[function] = found + 1 if found < CALLS_BEFORE_PLANS else planned(function, holds=True)
        return function(0, *rest, *inputs)
    # Each stream gets plans of its own, after a call that made it wait for the layouts.
    return found(compat.current_stream(edges.get_device()), *rest, *inputs)


@functools.lru_cache(_MAX_SIZES)
def _plans_by_size(_rows: int, _edges: int) -> dict[Callable, Any]:
    return {}


def unplanned_forward(_stream: int, form: int, wants_scores: bool, addend: Tensor | None, *inputs:
                      Any) -> tuple[Tensor, ...]:
    q, k, v = inputs[:3]
    shape, dtype = q.shape if v is None else (*q.shape[:-1], v.shape[-1]), q.dtype
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    out = filled = q.new_empty(shape, dtype=dtype if form == NARROW else wide)
    result = None if form < COPIED else q.new_empty(shape if form == COPIED else (shape[0], shape[1] * shape[2]))
    if len(shape) == 2:
        q, k, v, filled = with_heads(q, k, v, out)
    lse = q.new_empty(q.shape[:2], dtype=wide)
    scores = lse.new_empty((inputs[EDGES].shape[1], q.shape[1])) if wants_scores else None
    _attend(Call._make((q, k, v, *inputs[3:], filled, lse, scores, result, addend)))
    results = (out if result is None else result, out, lse)
    return results if scores is None else (*results, scores)


def unplanned_backward(
    _stream: int, wants_bias: bool, wants_attr: bool, out: Tensor, lse: Tensor, out_grad: Tensor,
    scores_grad: Tensor | None, *inputs: Any
) -> tuple[Tensor, ...]:
    q, k, v, bias, att, q_att, edge_attr, edge_weight = inputs[:EDGES]
    grads = [None if x is None else x.new_empty(x.shape) for x in (q, k, v, None, att, q_att, None, edge_weight)]
    if wants_bias:
        grads[3] = bias.new_zeros(bias.shape) if inputs[LOOPS] else bias.new_empty(bias.shape)
    if wants_attr:
        grads[6] = edge_attr.new_zeros(edge_attr.shape)
    filled = grads[:3]
    if q.ndim == 2:
        q, k, v, out, out_grad, *filled = with_heads(q, k, v, out, out_grad, *filled)
    call = (q, k, v, *inputs[3:], out, lse, None, None, None)
    _differentiate(Backward._make((*call, out_grad, scores_grad, *filled, *grads[3:])))
    return tuple([x for x in grads if x is not None])
