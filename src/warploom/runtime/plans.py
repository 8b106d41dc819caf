"""Takes the Python out of a GPU call that repeats an earlier one in all but its addresses.

What a call checks, chooses, allocates and launches follows from the *signature* of its arguments: shapes, strides,
dtypes, alignment, aliasing, and the values of the rest. The second call with a signature is watched. If all it does is
to allocate, take views and launch our kernels, that is kept as a *plan*, and later calls only allocate and launch.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from warploom.runtime import compat, modes
from warploom.runtime.backends import forced_backend
from warploom.runtime.checks import checks_values

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MAX_SIGNATURES = 1024  # An operator.
_MAX_ADDRESS_SETS = 128  # A plan.
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_PLAIN_VALUES = (int, float, bool, str)
_ZEROS = torch.ops.aten.new_zeros.default
_ALLOCATIONS = (torch.ops.aten.empty.memory_format, torch.ops.aten.new_empty.default, _ZEROS)

_watcher: ContextVar["_Watcher | None"] = ContextVar("watcher", default=None)


def planned(function: Callable[Arguments, Result], holds: bool = False) -> Callable[Arguments, Result]:
    """Decorates an operator's public call.

    With `holds`, its launches may also use tensors that it neither gets nor makes. They must be the same in every call.
    They may also use parts of a buffer that it gets or makes.
    """
    if not hasattr(compat.DispatchMode, "__torch_dispatch__"):
        return function
    plans: dict[Hashable, _Plan | bool] = {}  # True: seen once. False: it cannot be planned.

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        signature, tensors, addresses = _sign(args, kwargs)
        plan = signature is not None and plans.get(signature)
        if isinstance(plan, _Plan):
            return plan.run(tensors, addresses)
        if plan is True:
            with _Watcher(tensors) as watcher:
                result = function(*args, **kwargs)
            plans[signature] = watcher.plan(result, holds) or False
            return result
        result = function(*args, **kwargs)
        if plan is None:
            if len(plans) >= _MAX_SIGNATURES:
                plans.clear()
            plans[signature] = True
        return result

    return call


def _sign(args: tuple, kwargs: dict[str, Any]) -> tuple[Hashable, list[Tensor], list[int]]:
    """A call's signature, or None if it is not one to plan; its tensors, and their addresses."""
    traits: list[Any] = [*kwargs]
    tensors, addresses = [], []
    for value in (*args, *kwargs.values()):
        kind = type(value)
        if kind in _PLAIN_TENSORS and (device := value.get_device()) >= 0:
            tensors.append(value)
            addresses.append(address := value.data_ptr())
            traits += (value.shape, value.stride(), value.dtype, device, address % 16)
        elif value is None or kind in _PLAIN_VALUES:
            traits += (kind, value)
        else:
            return None, [], []
    if not tensors or not tensors[0].is_cuda or device != compat.current_device():
        return None, [], []
    # The watcher would miss a check: in inference mode, its copy to the host passes for a view.
    if checks_values() or modes.tracer.get() is not None or modes.compiled_only.get() is not None:
        return None, [], []
    aliases = map(addresses.index, addresses)
    return (*traits, *aliases, forced_backend()), tensors, addresses


def note_launch(prepare: Callable[[int, tuple], Callable[[], None]], args: tuple) -> None:
    """`prepare(stream, args)` gives a function that repeats this launch with other arguments."""
    if (watcher := _watcher.get()) is not None:
        watcher.launches.append((prepare, args))


class _Watcher(compat.DispatchMode):
    """Sees every torch operator and every launch of a call."""
    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.launches: list[tuple[Any, tuple]] = []
        self._given, self._made, self._zeroed = tensors, list[Tensor](), list[Tensor]()
        self._did_more = False

    def __enter__(self) -> "_Watcher":
        self._token = _watcher.set(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        _watcher.reset(self._token)
        super().__exit__(*error)

    def __torch_dispatch__(self, op: Any, _types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op in _ALLOCATIONS:
            self._made.append(result)
            self._zeroed += [result] * (op is _ZEROS)
        elif not op.is_view:
            self._did_more = True
        return result

    def plan(self, result: Any, holds: bool) -> "_Plan | None":
        if self._did_more or not self.launches:
            return None
        try:
            return _Plan(self._given, self._made, self._zeroed, self.launches, result, holds)
        except ValueError:  # It used a tensor that starts at none of the known addresses.
            return None


class _Plan:
    """A tensor is known by its place: arguments, then new results and zeros, then scratch. It holds none of those."""
    def __init__(
        self, given: list[Tensor], made: list[Tensor], zeroed: list[Tensor], launches: list, result: Any, holds: bool
    ) -> None:
        self._is_single = isinstance(result, Tensor)
        results = [_layout(tensor) for tensor in ([result] if self._is_single else result)]
        zeros = [_layout(tensor) for tensor in zeroed]
        returned = [tensor for tensor in made if _layout(tensor) in results + zeros]
        scratch = [tensor for tensor in made if _layout(tensor) not in results + zeros]
        layouts = [_layout(tensor) for tensor in given + returned]
        self._results = [layouts.index(layout) for layout in results]
        self._zeros = [layouts.index(layout) for layout in zeros]
        self._device = given[0].get_device()
        self._allocations = [(tuple(t.shape), t.stride(), t.dtype) for t in returned]
        # All scratch is one allocation, cut at multiples of 256 bytes.
        sizes = [-(-tensor.nbytes // 256) * 256 for tensor in scratch]
        *self._offsets, self._scratch_bytes = itertools.accumulate(sizes, initial=0)

        known = [tensor.data_ptr() for tensor in given + returned + scratch]
        storages = [tensor.untyped_storage().data_ptr() for tensor in given + returned + scratch] if holds else None
        fillers = [(prepare, _filler(args, known, storages)) for prepare, args in launches]
        # A model comes back to the same few addresses, layer by layer and step by step.
        self._launches = functools.lru_cache(_MAX_ADDRESS_SETS)(
            lambda stream, *now: [prepare(stream, fill(now)) for prepare, fill in fillers]
        )

    def run(self, tensors: list[Tensor], addresses: list[int]) -> Any:
        for allocation in self._allocations:
            tensors.append(tensor := compat.empty_on_gpu(*allocation))
            addresses.append(tensor.data_ptr())
        for index in self._zeros:
            tensors[index].zero_()
        if self._offsets:
            scratch = compat.empty_on_gpu((self._scratch_bytes,), (1,), torch.uint8)
            addresses += map(scratch.data_ptr().__add__, self._offsets)
        for launch in self._launches(compat.current_stream(self._device), *addresses):
            launch()
        if self._is_single:
            return tensors[self._results[0]]
        return tuple(tensors[index] for index in self._results)


def _layout(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _filler(argument: Any, known: list[int], storages: list[int] | None) -> Any:
    """If the argument holds a tensor, a function that makes it anew from a call's addresses.

    Given the call's `storages`, it keeps a tensor that lies in none of them. One that shares its storage with just one
    of the known tensors keeps its distance from that.
    """
    if isinstance(argument, Tensor):
        address, storage = argument.data_ptr(), argument.untyped_storage().data_ptr()
        if storages is not None and storage not in storages:
            return lambda _now: argument.data_ptr()
        if storages is not None and address not in known and storages.count(storage) == 1:
            index = storages.index(storage)
            offset = address and address - known[index]  # An empty tensor has no address.
            return lambda now: now[index] + offset
        return itemgetter(known.index(address))
    if hasattr(argument, "block_shape"):  # A TMA descriptor, of which a launch reads the fields.
        index, fields = known.index(argument.base.data_ptr()), dict(vars(argument))
        del fields["base"]
        return lambda now: SimpleNamespace(base=SimpleNamespace(data_ptr=now[index].__int__), **fields)
    if not isinstance(argument, tuple):
        return None
    fillers = [(at, fill) for at, part in enumerate(argument) if (fill := _filler(part, known, storages))]
    fixed = [None if at in dict(fillers) else part for at, part in enumerate(argument)]

    def fill_tuple(now: Sequence[int]) -> tuple:
        parts = fixed.copy()
        for at, fill in fillers:
            parts[at] = fill(now)
        return tuple(parts)

    return fill_tuple if fillers else None
