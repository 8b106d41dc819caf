"""With a GPU, Triton kernels run on it. Without one, they run in Triton's interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def smollm2():
    return os.environ.get("WARPLOOM_TEST_MODEL", SMOLLM2)
