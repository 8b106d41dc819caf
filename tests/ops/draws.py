"""Seeded random sizes, and a target that gives every tensor a random place in memory."""

import contextlib
import math
import random
from unittest import mock

import torch

import warploom
from tests.ops.harness import Target
from warploom.runtime.checks import INDICES

# 0, 1, and both sides of every tile size and of every row count that chooses a schedule.
EDGES = sorted({n + by for n in (*(2**i for i in range(16)), 12, 96, 384) for by in (-1, 0, 1)})

_GUARD = 256  # Elements on either side of a tensor.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Draw(random.Random):
    """The choices of one call. Those that would compile a kernel are the same in a seed's calls.

    | Method | Compiled into |
    |---|---|
    | `option` | Every backend's kernels |
    | `fixed`, `fixed_size` | A GPU's kernels. Elsewhere they change from call to call |
    | `width` | A GPU's kernels, but only whether it is a multiple of 16 |
    | `size`, `length`, and those of `random.Random` | Nothing |
    """
    def __init__(self, target, name, seed, call):
        self._key = f"{name} {seed} {call}"
        super().__init__(self._key)
        self.on_gpu, self.is_hopper = target.device == "cuda", target.backend == "hopper"
        self.is_interpreted = target.backend == "portable" and not self.on_gpu
        self._target, self._options = target, seed and random.Random(f"{name} {seed}")
        self._fixed = random.Random(f"{name} {seed} fixed") if self.on_gpu else self
        self._is_aligned = self.is_hopper or self.fixed(True, False)
        self._buffers, self._calls = [], []

    def option(self, *choices):
        """Seed 0 takes the first, for which other tests have mostly compiled the CPU's kernels."""
        return self._options.choice(choices) if self._options else choices[0]

    def fixed(self, *choices):
        return self._fixed.choice(choices)

    def size(self, most, least=0):
        return _near_edges(self, int(least), most)

    def length(self, most, least=0):
        """A size that costs time, so that the interpreter gets a third of it."""
        return self.size(max(most // 3, least) if self.is_interpreted else most, least)

    def fixed_size(self, most, least=1, step=1):
        """On a GPU, all calls share it, so it is not tiny."""
        if not self.on_gpu:
            return _round_up(self.length(most, least), step)
        return _round_up(_near_edges(self._fixed, max(most // 4, least), most), step)

    def width(self, most, least=0, step=1):
        if not self.on_gpu:
            return _round_up(self.length(most, least), step)
        size = self.size(self.choice([most, 4 * most]), 16)
        is_odd = step == 1 and self.fixed(False, True)
        return size | 1 if is_odd else _round_up(size, max(step, 16))

    def target(self, *dtypes):
        """Makes inputs as any `Target` does, in one of `dtypes`, and runs calls through `call`."""
        dtypes = dtypes or (torch.bfloat16, torch.float16, torch.float32)
        dtype = self.option(*(x for x in dtypes if x.itemsize == 2 or not self.is_hopper))
        target = _Scattering(self._target.backend, self._target.device, dtype)
        target.draw = self
        return target

    def call(self, operator, args, kwargs):
        """Runs on scattered copies of the arguments, and copies back what it has written."""
        pairs = []

        def move(name, x):
            if isinstance(x, warploom.QuantizedWeight):
                return warploom.QuantizedWeight(move(name, x.stored), move("w_scale", x.scale))
            if not isinstance(x, torch.Tensor) or x.ndim == 0:
                return x
            pairs.append((x, self.scattered(x, name)))
            return pairs[-1][1]

        args = [move("", x) for x in args]
        kwargs = {name: move(name, x) for name, x in kwargs.items()}
        listed = [*map(_describe, args), *(f"{name}={_describe(x)}" for name, x in kwargs.items())]
        self._calls.append("\n    ".join([f"{operator.__name__} with", *listed]))
        if self.on_gpu:
            torch.cuda.synchronize()  # Some kernels read their weights while earlier ones run.
        with warploom.backend(self._target.backend):
            result = operator(*args, **kwargs)
        for x, moved in pairs:
            if not torch.equal(_bits(x), _bits(moved)):
                x.copy_(moved)
        originals = {id(moved): x for x, moved in pairs}
        if isinstance(result, tuple):
            return tuple(originals.get(id(x), x) for x in result)
        return originals.get(id(result), result)

    def scattered(self, x, name=""):
        """A copy at an offset, with its axes in any order and gaps between them."""
        draw = random.Random(f"{self._key} {name} {x.shape}")  # A repeated call gets the same.
        is_pairs = name.endswith("scale") and x.dtype == torch.bfloat16  # int4's, with offsets.
        is_words = is_pairs or x.dtype in (torch.int32, torch.uint8)  # Any scales of 4 bits.
        is_free = name.endswith("mask") or (name.endswith("scale") and not is_words)  # It needs no dense axis.
        is_aligned = self._is_aligned and not is_free and x.dtype not in INDICES
        # On a GPU, a stride that is only sometimes a multiple of 16 would compile more kernels.
        is_odd = self.on_gpu or draw.random() < 0.5
        word = 4 // x.itemsize if is_pairs or x.dtype == torch.uint8 else 1  # As int4 demands.

        def padded(span):
            span += draw.choice([0, 0, 1, 2, 7, 16, 40])
            if is_aligned:
                return _round_up(span, 16)
            words = _round_up(span, word) // word
            return word * (max(words | 1, 3) if is_odd else words)

        loose = x.ndim - (0 if is_free else 1 + is_pairs)
        strides, span = [1] * x.ndim, 1
        for axis in [*reversed(range(loose, x.ndim)), *draw.sample(range(loose), loose)]:
            strides[axis] = padded(span) if axis < loose else span
            span = strides[axis] * max(x.shape[axis], 1)
        return self._allocate(x.shape, strides, padded(_GUARD), span, x.dtype, x.device).copy_(x)

    def _allocate(self, shape, strides, offset, span, dtype, device):
        """Floats start as NaN, indices far out of range, and booleans true."""
        byte = 0xFF if dtype.is_floating_point else 1 if dtype == torch.bool else 0x7F
        size = (offset + span + _GUARD) * dtype.itemsize
        buffer = torch.full((size,), byte, dtype=torch.uint8, device=device).view(dtype)
        self._buffers.append((buffer, _bits(buffer)[0].clone(), (shape, strides, offset)))
        return buffer.as_strided(shape, strides, offset).detach()

    @contextlib.contextmanager
    def guarding(self, label):
        """Guards results and scratch too, checks all gaps at the end, and explains a failure."""
        torch.manual_seed(self.getrandbits(32))

        def new_empty(like, size, dtype=None, device=None):
            shape, dtype = (size,) if isinstance(size, int) else size, dtype or like.dtype
            strides = torch.empty(shape, device="meta").stride()
            span = math.prod(shape)
            return self._allocate(shape, strides, _GUARD, span, dtype, device or like.device)

        try:
            with mock.patch.object(torch.Tensor, "new_empty", new_empty):
                yield
            for buffer, filler, layout in self._buffers:
                is_changed = _bits(buffer) != filler
                is_changed.as_strided(*layout).fill_(False)
                assert not is_changed.any(), f"a write outside {buffer.dtype} {layout}"
        except Exception as error:
            error.add_note("\n".join([label, *self._calls]))
            raise


class _Scattering(Target):
    """A call that the backend declines fails, and is not skipped."""
    def __call__(self, operator, *args, **kwargs):
        return self.draw.call(operator, args, kwargs)

    def _replace(self, **changes):
        return Target(*self)._replace(**changes)


def _near_edges(generator, least, most):
    if generator.random() < 0.4:
        return generator.randint(least, most)
    return generator.choice([least, *(edge for edge in EDGES if least < edge <= most)])


def _round_up(size, step):
    return -(-size // step) * step


def _bits(x):
    return x.detach().view(_BITS[x.itemsize])


def _describe(x):
    if isinstance(x, tuple):
        return f"({', '.join(map(_describe, x))})"
    if not isinstance(x, torch.Tensor):
        return repr(x)
    values = f" {x.tolist()}" if x.dtype in INDICES and x.numel() <= 64 else ""
    return f"{x.dtype} {list(x.shape)}, strides {x.stride()}, offset {x.storage_offset()}{values}"
