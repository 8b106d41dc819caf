import pytest
import torch

from tests.ops.harness import Target


@pytest.fixture
def t(device):
    """A maker of bfloat16 inputs on the device. Calls go to whichever backend they choose."""
    return Target("", device, torch.bfloat16)
