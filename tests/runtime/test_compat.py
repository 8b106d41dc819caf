"""Private names of torch and Triton live in one module, which copes with a version that lacks them."""

import pkgutil
import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import warploom
from warploom.runtime import compat


@pytest.fixture
def bare(monkeypatch):
    """The module, on libraries that have none of the names that it looks up."""
    monkeypatch.setattr(pkgutil, "resolve_name", mock.Mock(side_effect=AttributeError("no such name")))
    return SimpleNamespace(**runpy.run_path(compat.__file__))


def test_no_other_module_has_a_private_name():
    private = re.compile(r"(?<![.\w])(?:torch|triton|dist|forward_ad|tl|gl)(?:\.\w+)*(?:\.| import )_[A-Za-z]")
    files = Path(warploom.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text("utf-8"))] == ["compat.py"]


def test_a_name_with_a_public_form_gets_that(bare, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=40 + index))
    assert bare.current_device is torch.cuda.current_device
    assert bare.current_stream(2) == 42
    assert not hasattr(bare.DispatchMode, "__torch_dispatch__")  # So calls are not planned.


@pytest.mark.parametrize(
    "use", [
        lambda bare: bare.assert_async(torch.tensor(True)),
        lambda bare: bare.symmetric_memory(),
        lambda bare: bare.shared_memory_method("keep_alive"),
        lambda bare: bare.has_forward_hooks(object()),
    ]
)
def test_any_other_raises_when_used_and_names_the_versions(bare, use):
    version = re.escape(torch.__version__.partition("+")[0])
    with pytest.raises(warploom.BackendError, match=f"missing in torch {version}.* tested on torch 2.11"):
        use(bare)


def test_a_kernel_without_the_launchers_parts_is_launched_the_public_way():
    calls = []

    class Kernel:
        def __getitem__(self, grid):
            return lambda *args, stream: calls.append((grid, args, stream))

    compat.launch(Kernel(), (2, 1, 1), 7, (1, 2))
    compat.prepare_launch(Kernel(), (2, 1, 1), 7, (1, 2))()
    assert calls == [((2, 1, 1), (1, 2), 7)] * 2


@pytest.mark.hopper
def test_the_public_ways_give_the_same_results(monkeypatch, replays):
    x, weight = torch.randn(2, 333, 80, dtype=torch.bfloat16, device="cuda")
    expected = warploom.linear(x, weight)
    with mock.patch.object(pkgutil, "resolve_name", side_effect=AttributeError):
        public = runpy.run_path(compat.__file__)
    for name in ("current_device", "current_stream", "empty_on_gpu"):
        monkeypatch.setattr(compat, name, public[name])
    monkeypatch.setattr(compat, "_take_apart", mock.Mock(side_effect=AttributeError))
    assert all(torch.equal(warploom.linear(x, weight), expected) for _ in range(3))
    assert replays
