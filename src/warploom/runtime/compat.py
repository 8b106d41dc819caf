"""Every private name of torch and Triton that Warploom uses.

A version that lacks one gets the public way, which is slower. Where there is none, the feature that needs the name
raises an error with the versions, and all others keep working.
"""

import contextlib
import copy
import functools
import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from importlib import metadata
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from warploom.runtime.errors import BackendError

_TESTED = "torch 2.11 to 2.13 and Triton 3.6 to 3.9"


def _refuse(missing: object, *_: object, **__: object) -> NoReturn:
    found = [
        f"{each.name} {each.version}" for name in ("torch", "triton") for each in metadata.distributions(name=name)
    ]
    raise BackendError(
        f"a private name is missing in {' and '.join(found)}: {missing}. Warploom is tested on {_TESTED}"
    )


def _find(path: str, public: Any = None) -> Any:
    """What `path` names, or else `public`, or else a function that raises."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return public or functools.partial(_refuse, path)


@contextlib.contextmanager
def _private() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        _refuse(error)


# Launches. The private forms skip Python and the dispatcher, as torch.compile's own code does.

current_device = _find("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_stream = _find("torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
empty_on_gpu = _find(
    "torch._C:_dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
)
assert_async = _find("torch:_assert_async")

_NO_HOOKS = (None, None, None)
_caught = threading.local()


class DispatchMode(_find("torch.utils._python_dispatch:TorchDispatchMode", object)):  # type: ignore[misc]
    """Sees every torch operator. It has a `__torch_dispatch__` only if this torch has such modes."""
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import it, which takes seconds.


def launch(kernel: Any, grid: tuple[int, ...], stream: int, args: tuple) -> None:
    """Launches a compiled kernel through Triton's launcher alone. An address may stand for a tensor."""
    try:
        run, function, packed = kernel.run, kernel.function, kernel.packed_metadata
    except AttributeError:
        kernel[grid](*args, stream=stream)
    else:
        run(*grid, stream, function, packed, *_NO_HOOKS, *args)


def prepare_launch(kernel: Any, grid: tuple[int, ...], stream: int, args: tuple) -> Callable[[], None]:
    """`launch`, with all the Python of Triton's launcher done ahead of time.

    That Python flattens arguments and encodes TMA descriptors, and then calls a C function. Run once against a stand-in
    for that function, it yields the call, whatever its form in this Triton version.
    """
    try:
        native, rehearse = _take_apart(kernel)
        rehearse(*grid, stream, kernel.function, kernel.packed_metadata, *_NO_HOOKS, *args)
    except (ImportError, AttributeError, KeyError, TypeError):
        return functools.partial(kernel[grid], *args, stream=stream)
    return functools.partial(native, *_caught.args)


@functools.cache
def _take_apart(kernel: Any) -> tuple[Callable[..., None], Callable[..., None]]:
    """The C function, and a launcher that leaves its arguments in `_caught` instead of calling it."""
    from triton.backends.nvidia.driver import wrap_handle_tensordesc

    launcher = copy.copy(kernel.run)
    native = launcher.launch
    if inspect.isfunction(native):  # The wrapper that encodes descriptors.
        native = inspect.getclosurevars(native).nonlocals["launcher"]
    descriptors = getattr(kernel.metadata, "tensordesc_meta", None)
    launcher.launch = wrap_handle_tensordesc(
        lambda *args: setattr(_caught, "args", args), kernel.src.signature, descriptors
    )
    return native, launcher


@_private()
def shared_memory_method(name: str) -> Any:
    """A method of Gluon's shared memory, as a function. Some versions have it only as a private one."""
    owner = pkgutil.resolve_name("triton.experimental.gluon.language:shared_memory_descriptor")
    return getattr(owner, name if hasattr(owner, name) else f"_{name}")


# Autograd and torch.compile.

functorch_is_active = _find("torch._C:_are_functorch_transforms_active")
is_legacy_batched = _find("torch._C:_functorch.is_legacy_batchedtensor")


def direct_apply(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply`, without the Python that only `torch.func` and `setup_context` need."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def in_forward_mode() -> bool:
    """Whether a tensor may have a tangent."""
    return getattr(forward_ad, "_current_level", 0) >= 0


@_private()
def only_grad_transforms() -> bool:
    """Whether every `torch.func` transform that is on is `grad` or `vjp`."""
    functorch = torch._C._functorch
    return all(each.key() == functorch.TransformType.Grad for each in functorch.get_interpreter_stack() or ())


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is also true under `torch.compile`."""
    return getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting())


@_private()
def base_of(tensor: Tensor) -> Tensor:
    """The tensor that a view shows, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


@_private()
def is_plain_view(view: Tensor) -> bool:
    """Whether autograd lets it change in place, unlike one of several views that one call gave."""
    return torch._C._autograd._get_creation_meta(view) == torch._C._autograd.CreationMeta.DEFAULT


@_private()
def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


@_private()
def has_any_hooks(*modules: Any) -> bool:
    """Whether a call of one of them would run a hook, be it its own or one of all modules."""
    for module in modules:
        if module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks:
            return True
    return bool(torch.nn.modules.module._has_any_global_hook())


# Process groups of our own. `init_process_group` would take the program's default group.

all_gather_into = _find("torch.distributed:ProcessGroup._allgather_base")
unregister_group = _find("torch._C:_distributed_c10d._unregister_process_group")


@_private()
def symmetric_memory() -> Any:
    return pkgutil.resolve_name("torch.distributed._symmetric_memory")


@_private()
def gloo_on_loopback(store: Any, rank: int, ranks: int, timeout: timedelta) -> Any:
    """By default gloo listens on the address of the host's name."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
    return gloo(store, rank, ranks, options)


@_private()
def nccl(store: Any, rank: int, ranks: int, timeout: timedelta) -> Any:
    options = torch.distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return torch.distributed.ProcessGroupNCCL(store, rank, ranks, options)


@_private()
def set_up_group(group: Any, name: Any, device: torch.device, kind: Any, backend: Any) -> None:
    """What `init_process_group` does. Symmetric memory finds an NCCL group by its name."""
    group._register_backend(torch.device(device.type), kind, backend)
    group._set_default_backend(kind)
    group._set_group_name(name)
    if kind == group.BackendType.NCCL:
        torch._C._distributed_c10d._register_process_group(name, group)
