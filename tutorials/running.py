"""What the steps share that is no kernel: refusing a tensor, and checking and timing a step."""

import functools
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from benchmarks import timer
from benchmarks.report import check

Step = Callable[..., Tensor]
TOLERANCE = 0.01  # A row's error over its size. Rounding to bfloat16 alone can cost 0.004.


def require(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """The kernels take no strides, index in 32 bits, and copy 16 bytes at a time."""
    if tensor.shape != shape or tensor.dtype != dtype:
        got = f"{list(tensor.shape)} of {tensor.dtype}"
        raise ValueError(f"{name}: expected {list(shape)} of {dtype}, got {got}")
    if not 0 < tensor.numel() < 2**31:
        raise ValueError(f"{name}: expected 1 to 2^31 - 1 elements, got {tensor.numel()}")
    if not tensor.is_contiguous() or tensor.data_ptr() % 16:
        raise ValueError(f"{name}: expected a contiguous tensor that starts on a 16-byte boundary")


def require_hopper() -> None:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        raise SystemExit("The tutorials need a Hopper GPU (sm_90), such as an H100 or H200.")


def multiprocessors() -> int:
    return torch.cuda.get_device_properties().multi_processor_count


def prepared_by(prepare: Callable[..., dict[str, Tensor]]) -> Callable[[Step], Step]:
    """Marks a step whose arguments `prepare` makes from the problem's inputs, ahead of any timing."""
    def mark(step: Step) -> Step:
        step.prepare = prepare
        return step

    return mark


def arguments_of(step: Step, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    return getattr(step, "prepare", dict)(**inputs)


def measure(contenders: dict[str, Step], problem: ModuleType, sizes: tuple[int, ...]) -> dict[str, float]:
    """Checks each contender against the problem's reference. Returns their microseconds."""
    inputs = timer.cold_inputs(lambda: problem.make(*sizes))
    expected = problem.reference(**inputs[0])
    arguments = [{name: arguments_of(step, each) for name, step in contenders.items()} for each in inputs]

    def call(name: str, **by_name: dict[str, Tensor]) -> Tensor:
        return contenders[name](**by_name[name])

    for name in contenders:
        out = call(name, **arguments[0])
        check(f"{name} at {sizes}", out, expected, TOLERANCE)
        out.fill_(torch.nan)  # Or the next one could be handed this memory, and pass by it.
    return timer.microseconds({name: functools.partial(call, name) for name in contenders}, arguments, "cuda")


def run(step: Step, problem: ModuleType) -> None:
    """Checks a step, then prints its speed, at each of the problem's sizes."""
    require_hopper()
    for case, sizes in problem.CASES.items():
        time = measure({"The step": step}, problem, sizes)["The step"]
        rate = problem.work(*sizes) / time / 1e6
        print(f"{case}: matches torch, {time:.1f} us, {rate:.4g} T{problem.UNIT}/s", flush=True)
