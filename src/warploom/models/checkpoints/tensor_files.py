"""Lists the tensors in a weight file, and says so clearly if it is damaged."""

import functools
import math
import pickle
import zipfile
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warploom.layers.parameter import StoredTensor
from warploom.runtime.checks import FP8
from warploom.runtime.device import start_torch_threads
from warploom.runtime.errors import CheckpointError
from warploom.runtime.memory import needs_host_memory, ulimits

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

_DTYPES = {
    "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64, "F8_E4M3": FP8,
    "I8": torch.int8, "U8": torch.uint8, "I32": torch.int32, "I64": torch.int64
}

_BYTES_WORTH_MAPPING = 2**24


def dtype_name(dtype: torch.dtype) -> str:
    """As safetensors has it."""
    return next(name for name, each in _DTYPES.items() if each == dtype)


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    if ulimits():
        start_torch_threads()
    with needs_host_memory(str(path)):
        return _list_safetensors(path) if path.suffix == ".safetensors" else _list_state_dict(path)


def _list_safetensors(path: Path) -> dict[str, StoredTensor]:
    """A large tensor is mapped, each anew: one lasting mapping would keep the whole file resident.

    Small ones are read through one handle. Opening a file parses its header, which takes milliseconds if it lists
    thousands of experts' matrices. So are all under a ulimit, against which a mapping counts with the size of the whole
    file.
    """
    def mapped(name: str) -> Tensor:
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    tensors, may_map = {}, not ulimits()
    try:
        file = safe_open(path, "pt", backend="pread")
        for name in file.keys():  # noqa: SIM118
            header = file.get_slice(name)
            if (dtype := _DTYPES.get(header.get_dtype())) is None:
                raise _unknown_dtype(path, name, header.get_dtype())
            shape = tuple(header.get_shape())
            is_large = math.prod(shape) * dtype.itemsize >= _BYTES_WORTH_MAPPING
            read = functools.partial(mapped if is_large and may_map else file.get_tensor, name)
            tensors[name] = StoredTensor(shape, dtype, read, functools.partial(mapped, name))
    except SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from error
    return tensors


def _list_state_dict(path: Path) -> dict[str, StoredTensor]:
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is damaged, or holds more than tensors. Pickled code is never run: "
            "save the weights with torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # Where a file is cut decides which error torch raises.
        cause = str(error) or "it ends too early"
        raise CheckpointError(f"{path} is truncated or damaged: {cause}") from error
    if not isinstance(state, dict):
        raise CheckpointError(f"{path}: expected a state dict, got a {type(state).__name__}")
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise CheckpointError(f"{path}: expected a state dict, but {name!r} is no tensor")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise CheckpointError(f"{path}: {name} holds no dense data")
        if tensor.dtype not in _DTYPES.values():
            raise _unknown_dtype(path, name, tensor.dtype)
    return {str(name): StoredTensor(tuple(t.shape), t.dtype, t.detach) for name, t in state.items()}


def _unknown_dtype(path: Path, name: str, dtype: object) -> CheckpointError:
    return CheckpointError(f"{path}: {name} is stored as {dtype}, which no supported format uses")
