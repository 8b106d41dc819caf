"""Makes a backward pass raise where it reaches an operator that has none.

Otherwise it would stop there in silence, and give gradients that lack a part.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from warploom.runtime import compat
from warploom.runtime.errors import InputError
from warploom.runtime.operator import LIBRARY

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_WRITTEN = ("out", "residual")  # The keywords of tensors that an operator changes in place.


def forward_only(function: Callable[Arguments, Result], message: str = "") -> Callable[Arguments, Result]:
    """Decorates a public call. With no input that needs a gradient, it adds nothing to a graph."""
    message = message or (
        f"warploom.{function.__name__} has no backward pass: "
        "detach its inputs, or call it under torch.no_grad()"
    )

    @functools.wraps(inspect.unwrap(function))
    def call(*args: Any, **kwargs: Any) -> Any:
        if compat.in_forward_mode():
            tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
                raise InputError(f"{message}. Nor has it a forward-mode derivative")
        sources = []
        if torch.is_grad_enabled():
            for value in (*args, *kwargs.values()):
                if isinstance(value, Tensor) and value.requires_grad:
                    sources.append(value)
        if sources:
            with torch.no_grad():
                result = function(*args, **kwargs)
            return _with_refusals(message, result, sources, kwargs)
        result = function(*args, **kwargs)
        if kwargs and not torch.compiler.is_compiling():
            for written in map(kwargs.get, _WRITTEN):
                if written is not None and not written.requires_grad:
                    torch.autograd.graph.increment_version(written)  # A graph may have saved it.
        return result

    return call


def _with_refusals(message: str, result: Any, sources: list[Tensor], kwargs: dict[str, Any]) -> Any:
    out, residual = (kwargs.get(name) for name in _WRITTEN)
    if not (torch.compiler.is_compiling() or out is None or out.is_leaf or compat.base_of(out) is not out):
        # Its history is overwritten with it. Linked to that, a reused buffer would grow a chain.
        del sources[[source is out for source in sources].index(True)]

    def refusing(tensor: Tensor, in_place: bool) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        if torch.compiler.is_compiling():
            copy = torch.ops.warploom.no_backward(tensor.detach(), sources, message)
            return tensor.copy_(copy) if in_place else copy
        if not (in_place and _may_change_history(tensor)):
            alias = tensor.clone() if tensor.is_inference() else tensor.detach()
            return _NoBackward.apply(message, [alias], *sources)
        if compat.base_of(tensor) is tensor and not any(tensor is source for source in sources):
            torch.autograd.graph.increment_version(tensor)
            return _NoBackward.apply(message, [tensor], *sources)
        return _NoBackwardInPlace.apply(tensor, message, *sources)

    if residual is not None:
        refusing(residual, True)
    if isinstance(result, Tensor):
        return refusing(result, result is out)
    results = [refusing(tensor, tensor is out) for tensor in result]
    return result._make(results) if hasattr(result, "_make") else tuple(results)


def _may_change_history(tensor: Tensor) -> bool:
    """Whether torch would allow an in-place operator on it. A forward call must not fail here."""
    base = compat.base_of(tensor)
    if tensor.is_inference() or (base.is_leaf and base.requires_grad):
        return False
    return base is tensor or compat.is_plain_view(tensor)


class _NoBackward(torch.autograd.Function):
    """The result comes in a list, so it is no input: it gets this history in place of any other."""
    @staticmethod
    def forward(ctx: Any, message: str, result: list[Tensor], *_sources: Tensor) -> Tensor:
        ctx.message = message
        return result[0]

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise InputError(ctx.message)


class _NoBackwardInPlace(_NoBackward):
    @staticmethod
    def forward(ctx: Any, written: Tensor, message: str, *_sources: Tensor) -> Tensor:  # type: ignore[override]
        ctx.message = message
        ctx.mark_dirty(written)
        return written


# torch.compile traces the backward pass along with the forward one, so there the error must wait inside an operator
# until that runs.


def _refuse(gradient: Tensor, message: str) -> NoReturn:
    raise InputError(message)


def _remember(ctx: Any, inputs: tuple[Tensor, Sequence[Tensor], str], output: Tensor) -> None:
    ctx.forms, ctx.message = [(source.shape, source.dtype) for source in inputs[1]], inputs[2]


def _traced_backward(ctx: Any, gradient: Tensor) -> tuple[None, list[Tensor], None]:
    never = torch.ops.warploom.refuse_backward(gradient, ctx.message)
    return None, [never.to(dtype).expand(shape) for shape, dtype in ctx.forms], None


LIBRARY.define("refuse_backward(Tensor gradient, str message) -> Tensor")
LIBRARY.impl("refuse_backward", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("warploom::refuse_backward", lambda x, _: x.new_empty((), dtype=torch.float32), lib=LIBRARY)
LIBRARY.define("no_backward(Tensor result, Tensor[] sources, str message) -> Tensor")
LIBRARY.impl("no_backward", lambda result, *_: result.clone(), "CompositeExplicitAutograd")
torch.library.register_autograd("warploom::no_backward", _traced_backward, setup_context=_remember, lib=LIBRARY)
