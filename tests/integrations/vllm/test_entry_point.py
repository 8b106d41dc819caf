"""When the plugin turns on, and when it refuses to. These need no vLLM."""

import importlib
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from warploom import BackendError, DeviceError, InputError
from warploom.integrations.vllm.option import selected_parts


@pytest.fixture
def register():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    module, name = project["entry-points"]["vllm.general_plugins"]["warploom"].split(":")
    return getattr(importlib.import_module(module), name)


@pytest.mark.parametrize("value", [None, "", "0"])
def test_it_does_not_touch_vllm_unasked(monkeypatch, register, value):
    monkeypatch.setitem(sys.modules, "vllm", None)  # Importing it would raise.
    monkeypatch.delenv("WARPLOOM_VLLM", raising=False)
    if value is not None:
        monkeypatch.setenv("WARPLOOM_VLLM", value)
    assert register() is None


@pytest.mark.parametrize(
    ("value", "parts"), [("1", ["attention", "linear", "moe"]), ("cascade, attention", ["attention", "cascade"])]
)
def test_the_variable_names_parts(monkeypatch, value, parts):
    monkeypatch.setenv("WARPLOOM_VLLM", value)
    assert selected_parts() == parts


@pytest.mark.parametrize(("value", "message"), [("yes", "expected 0, 1, or some of"), ("cascade", "attention beside")])
def test_a_bad_value_is_refused(monkeypatch, register, value, message):
    monkeypatch.setenv("WARPLOOM_VLLM", value)
    with pytest.raises(InputError, match=f"WARPLOOM_VLLM: .*{message}.*{value}"):
        register()


@pytest.mark.parametrize("version", ["0.35.2", "0.37.0", "0.360.0", "dev"])
def test_another_vllm_is_refused(monkeypatch, register, version):
    monkeypatch.setenv("WARPLOOM_VLLM", "1")
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    with pytest.raises(BackendError, match=f"needs vLLM 0.36, not {version}"):
        register()


def test_another_gpu_is_refused(monkeypatch, register):
    a100 = SimpleNamespace(is_cuda=lambda: True, is_device_capability=(80).__eq__, get_device_name=lambda: "A100")
    monkeypatch.setenv("WARPLOOM_VLLM", "1")
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.36.1"))
    monkeypatch.setitem(sys.modules, "vllm.platforms", SimpleNamespace(current_platform=a100))
    with pytest.raises(DeviceError, match=r"needs a Hopper GPU \(sm_90\), and found A100"):
        register()
