"""Spares Triton's interpreter work that changes no result."""

import dataclasses

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    # It widens every integer operation for an assertion that it then skips, unless debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # Its sort is a network of hundreds of steps, each with a reduction in Python.
    def sort(x):
        return tl.tensor(interpreter.TensorHandle(np.sort(x.handle.data), x.handle.dtype), x.type)

    tl.sort = sort

    # It patches the language at each call of a device function. Once a launch and module will do.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if (module := function.__globals__["__name__"]) in patched:
            return None
        patched.add(module)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
