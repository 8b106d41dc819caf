"""LLM inference operators written in Python, and a small engine that runs on them.

The public names are listed in `warploom.api`. They load on first use, so that the command line starts, and handles
Ctrl-C, before torch has been imported.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from warploom.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        api = importlib.import_module("warploom.api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module 'warploom' has no attribute {name!r}")
        globals()[name] = getattr(api, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
