"""The environment variable that turns the plugin on. vLLM's processes inherit it."""

import os

from warploom.runtime.errors import InputError

VARIABLE = "WARPLOOM_VLLM"
_USUAL = ["attention", "linear", "moe"]
_PARTS = [*_USUAL, "cascade"]


def selected_parts() -> list[str]:
    value = os.environ.get(VARIABLE, "")
    if value in ("", "0", "1"):
        return [*_USUAL] if value == "1" else []
    names = {name.strip() for name in value.split(",")}
    if not names <= {*_PARTS}:
        raise InputError(f"{VARIABLE}: expected 0, 1, or some of {','.join(_PARTS)}, got {value!r}")
    if "cascade" in names and "attention" not in names:
        raise InputError(f"{VARIABLE}: expected attention beside cascade, got {value!r}")
    return [part for part in _PARTS if part in names]
