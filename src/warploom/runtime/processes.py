"""Starting one of the package's modules as a process of its own."""

import os
import subprocess
import sys
from typing import Any


def start_module(name: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """It imports from this process's `sys.path`, and `-P` adds nothing to that. `options` are `Popen`'s."""
    command = [sys.executable, "-P", "-m", name, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, **options)
