"""The graph that `sparse_attention` runs on, and the checks of what it is made from."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from warploom.runtime import backends, compat
from warploom.runtime.checks import INDICES, check_dtype_and_device, is_wrapper
from warploom.runtime.device import resolve_device
from warploom.runtime.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MAX_COUNT = 2_000_000_000  # Of rows, columns or edges. Kernels step past them in 32 bits.
_NO_CHANGE = contextlib.nullcontext()


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without the seconds that importing the compiler takes."""
    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call


class SparseMask:
    """Which columns each row attends to. Make one with a `from_` method, and use it many times.

    Edges may come in any order, and a repeated edge counts each time. They are copied, and a mask never changes. Making
    one on a GPU waits for the device once, unless `from_edge_index` is told not to.
    """
    def __init__(self, edges: Tensor, shape: tuple[int, int]) -> None:
        self._edges, self._shape = edges, shape

    @staticmethod
    @untraced
    def from_edge_index(edge_index: Tensor, size: int | tuple[int, int], *, wait: bool = True) -> "SparseMask":
        """As in PyG: each target `edge_index[1, e]` attends to its source `edge_index[0, e]`.

        Args:
            edge_index: `[2, edges]`, int32 or int64, with any strides. The mask is on its device.
            size: The number of nodes, or `(sources, targets)`.
            wait: If False, the host does not wait for a GPU. An index out of range then fails an assertion on the
                device, as in torch's own indexing, where it would have raised `InputError`.
        """
        edge_index = as_indices("edge_index", edge_index, leading=(2,))
        if type(size) is int and 0 <= size <= MAX_COUNT:
            sources = targets = size
        else:
            sizes = size if isinstance(size, Sequence) else (size, size)
            sources, targets = _as_counts("size", sizes, size, "a node count or (sources, targets)")
        mask = SparseMask(_new_edges(edge_index), (targets, sources))
        is_checked, _ = mask._fill(edge_index, wait=wait)
        if not is_checked and mask.num_edges:
            extremes = torch.cat(edge_index.aminmax(dim=1)).tolist()
            _check_extremes("edge_index", "sources", extremes[0::2], sources)
            _check_extremes("edge_index", "targets", extremes[1::2], targets)
        return mask

    @staticmethod
    @untraced
    def from_csr(indptr: Tensor | np.ndarray, indices: Tensor | np.ndarray, shape: tuple[int, int]) -> "SparseMask":
        """Row i attends to the columns `indices[indptr[i] : indptr[i + 1]]`.

        Args:
            indptr: `[rows + 1]`, int32 or int64. It rises from 0 to the length of `indices`.
            indices: `[edges]`, int32 or int64. The mask is on the device of these two.
            shape: `(rows, columns)`.
        """
        rows, columns = _as_counts("shape", shape, shape, "(rows, columns)")
        indices = as_indices("indices", indices)
        indptr = as_indices("indptr", indptr, device=indices.device)
        if len(indptr) != rows + 1:
            raise InputError(f"indptr: expected shape [{rows + 1}], got {list(indptr.shape)}")
        edges, count = _new_edges(indices), len(indices)
        edges[0] = indices
        numbers = torch.arange(count, dtype=indptr.dtype, device=indptr.device)
        edges[1] = torch.searchsorted(indptr[1:].contiguous(), numbers, right=True, out_int32=True)
        falls = indptr[1:] < indptr[:-1]
        mask = SparseMask(edges, (rows, columns))
        facts = [indptr[:1], indptr[-1:], falls.sum(0, keepdim=True)]
        facts += indices.aminmax(dim=0, keepdim=True) if count else ()
        first, last, has_falls, *extremes = mask._fill(edges, facts)[1]
        if first != 0 or last != count:
            raise InputError(
                f"indptr: expected it to run from 0 to {count}, the length of indices, "
                f"got {first} to {last}"
            )
        if has_falls:
            at = int(falls.nonzero()[0])
            raise InputError(
                f"indptr: expected values that never fall, got {int(indptr[at])} "
                f"and then {int(indptr[at + 1])} at position {at + 1}"
            )
        _check_extremes("indices", "columns", extremes, columns)
        return mask

    @staticmethod
    @untraced
    def from_scipy(matrix: Any) -> "SparseMask":
        """Each stored entry of a SciPy sparse matrix is an edge, whatever its value, 0 included.

        The mask is on the CPU. Its edges are in the order of `matrix.tocoo()`.
        """
        if not hasattr(matrix, "tocoo") or len(matrix.shape) != 2:
            got = f"shape {matrix.shape}" if hasattr(matrix, "tocoo") else type(matrix).__name__
            raise InputError(f"matrix: expected a SciPy sparse matrix with two axes, got {got}")
        if matrix.format == "csr":
            return SparseMask.from_csr(matrix.indptr, matrix.indices, matrix.shape)
        entries = matrix.tocoo()
        edge_index = torch.from_numpy(np.stack([entries.col, entries.row]))
        return SparseMask.from_edge_index(edge_index, matrix.shape[::-1])

    @property
    def shape(self) -> tuple[int, int]:
        """`(rows, columns)`, which is `(targets, sources)`."""
        return self._shape

    @property
    def num_edges(self) -> int:
        return self._edges.shape[1]

    @property
    def device(self) -> torch.device:
        return self._edges.device

    @untraced
    def to(self, device: str | torch.device) -> "SparseMask":
        """This mask on another device, or itself if it is there."""
        device = resolve_device(device)
        if device == self.device:
            return self
        mask = SparseMask(self._edges.to(device), self._shape)
        mask._fill(mask._edges)
        return mask

    @untraced
    def for_reuse(self) -> "SparseMask":
        """The same mask, laid out with more care for a GPU that will run many calls on it. On the CPU, itself.

        Rows that use the same columns are computed together. Inputs and results keep their order. It waits for the
        device, and takes up to a second of the CPU for each million edges.
        """
        if not backends.allows("portable", self.device, torch.float16):
            return self
        from warploom.ops.sparse_attention.cpu.grouping import group_nodes  # Imports Numba.

        mask, windows = SparseMask(self._edges.clone(), self._shape), triton_windows()
        orders = group_nodes(self._edges.cpu(), self._shape, windows.ROWS)
        with torch.cuda.device_of(self._edges):
            windows.prepare_in_order(mask._edges, self._shape, [order.to(self.device) for order in orders])
        return mask

    def to_edge_index(self) -> Tensor:
        """A new int64 `[2, edges]` of sources and targets, in the order of the mask's edges."""
        return self._edges.long()

    def __repr__(self) -> str:
        return f"SparseMask(shape={self.shape}, num_edges={self.num_edges}, device='{self.device}')"

    def _fill(self, edge_index: Tensor, facts: Sequence[Tensor] = (), wait: bool = True) -> tuple[bool, list[int]]:
        """Copies the edges in, and on a GPU lays them out, with one wait or none.

        Gives whether they need no other check, and the values of `facts`, joined.
        """
        edges = self._edges
        if backends.allows("portable", edges.device, torch.float16):
            is_elsewhere = edges.is_cuda and edges.get_device() != compat.current_device()
            with torch.cuda.device_of(edges) if is_elsewhere else _NO_CHANGE:
                return triton_windows().prepare(edge_index, edges, self._shape, facts, wait)
        self._edges.copy_(edge_index)
        return False, torch.cat([*facts]).tolist() if facts else []


@functools.cache
def triton_windows() -> Any:
    return importlib.import_module("warploom.ops.sparse_attention.triton.windows")  # Imports Triton.


def check_device(name: str, mask: SparseMask, device: torch.device) -> None:
    if mask.device != device:
        raise InputError(f"{name}: expected one on {device}, got one on {mask.device}; move it with .to(device)")


def as_indices(name: str, indices: object, leading: tuple[int, ...] = (), device: torch.device | None = None) -> Tensor:
    if isinstance(indices, np.ndarray) and indices.dtype.kind in "iuf":
        indices = torch.from_numpy(np.require(indices, requirements=["C", "W"]))
    if not isinstance(indices, Tensor) or indices.layout != torch.strided:
        got = indices.layout if isinstance(indices, Tensor) else type(indices).__name__
        raise InputError(f"{name}: expected a dense tensor of indices, got {got}")
    if is_wrapper(indices):  # As PyG's EdgeIndex is.
        indices = torch.empty(indices.shape, dtype=indices.dtype, device=indices.device).copy_(indices)
    if indices.ndim == 0 or indices.shape[:-1] != leading:
        expected = ", ".join([*map(str, leading), "length"])
        raise InputError(f"{name}: expected shape [{expected}], got {list(indices.shape)}")
    check_dtype_and_device(name, indices, INDICES, device)
    if indices.shape[-1] > MAX_COUNT:
        raise InputError(f"{name}: expected a length up to {MAX_COUNT}, got {indices.shape[-1]}")
    return indices


def _as_counts(name: str, pair: Any, given: object, expected: str) -> tuple[int, int]:
    def is_count(value: Any) -> bool:
        is_whole = isinstance(value, (int, Integral)) and not isinstance(value, bool)
        return is_whole and 0 <= value <= MAX_COUNT

    if not (isinstance(pair, Sequence) and len(pair) == 2 and all(map(is_count, pair))):
        raise InputError(f"{name}: expected {expected}, from 0 to {MAX_COUNT}, got {given!r}")
    return int(pair[0]), int(pair[1])


def _new_edges(indices: Tensor) -> Tensor:
    return indices.new_empty((2, indices.shape[-1]), dtype=torch.int32)


def _check_extremes(name: str, what: str, extremes: list[int], count: int) -> None:
    for value in extremes:
        if not 0 <= value < count:
            raise InputError(f"{name}: expected {what} from 0 to below {count}, got {value}")
