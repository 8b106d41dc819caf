import contextlib

import pytest
import torch

from tests.ops.harness import Target


@pytest.fixture
def t(device):
    """A maker of bfloat16 inputs on the device. Calls go to whichever backend they choose."""
    return Target("", device, torch.bfloat16)


@pytest.fixture
def no_waiting(device):
    """A context in which waiting for the GPU is an error."""

    @contextlib.contextmanager
    def forbid():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return forbid if device == "cuda" else contextlib.nullcontext
