"""XingLing's two formats, against a plain PyTorch model that shares no code with Warploom."""

import re
import shutil

import pytest
import torch
from torch.nn import functional

import warploom
from tests.models.harness import IDS, assert_refused, greedy, resize
from tests.models.tiny import save_xingling
from warploom.models.checkpoints import xingling


def plain_xingling(state, ids):
    """float64 logits."""
    state = {name: tensor.double() for name, tensor in state.items()}
    angles = torch.arange(len(ids))[:, None] * 10000**(-torch.arange(32).double() / 32)
    cos, sin = angles.cos(), angles.sin()

    def linear(x, name):
        return x @ state[f"{name}.weight"].T + state[f"{name}.bias"]

    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + 2**-23).rsqrt() * state[f"{name}.weight"]

    def rotate(x):
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos + b * sin, b * cos - a * sin], -1)

    x = state["embedding.weight"][ids]
    for block in (name.removesuffix(".norm1.weight") for name in state if "norm1" in name):
        h = norm(x, f"{block}.norm1")
        q, k, v = (linear(h, f"{block}.attn.{name}").view(len(ids), -1, 64).transpose(0, 1) for name in "QKV")
        h = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + linear(h.transpose(0, 1).flatten(1), f"{block}.attn.W")
        h = norm(x, f"{block}.norm2")
        h = functional.silu(linear(h, f"{block}.ffn.W1")) * linear(h, f"{block}.ffn.V")
        x = x + linear(h, f"{block}.ffn.W2")
    return norm(x, "norm") @ state["embedding.weight"].T


def assert_matches(source, state, device="cpu", ids=IDS):
    logits = warploom.LLM(source, device).logits(ids).cpu().double()
    torch.testing.assert_close(logits, plain_xingling(state, ids), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"), [
        ("model.pth", {}),
        ("model.pth", {"prefix": "module."}),
        ("export", {"exported": True}),
        ("export", {"exported": True, "layers": 1, "mlp_width": 128, "vocabulary": 301}),
        ("export", {"exported": True, "layers": 11, "width": 64, "mlp_width": 40}),
    ], ids=str
)
def test_logits(name, options, device, tmp_path):
    assert_matches(tmp_path / name, save_xingling(tmp_path / name, **options), device)


def test_a_folder_with_one_state_dict(tmp_path):
    assert_matches(tmp_path, save_xingling(tmp_path / "model_sft.pth"))


def test_the_whole_context(device, tmp_path):
    state = save_xingling(tmp_path / "model.pth")
    assert warploom.LLM(tmp_path, device).max_context == 768
    assert_matches(tmp_path, state, device, (IDS * 8)[:768])


def test_greedy_decoding(device, tmp_path):
    state, prompt = save_xingling(tmp_path / "model.pth"), IDS[:50]
    answer = greedy(warploom.LLM(tmp_path, device), prompt, 30)
    assert answer == plain_xingling(state, prompt + answer)[49:79].argmax(1).tolist()


@pytest.mark.parametrize(
    ("edit", "message"), [
        (lambda s: s.pop("embedding.weight"), "lacks embedding.weight"),
        (lambda s: s.pop("blocks.1.attn.K.bias"), "lacks the tensor blocks.1.attn.K.bias"),
        (lambda s: s.update({"head.weight": torch.ones(300, 128)}), "holds the tensor head.weight"),
        (lambda s: s["blocks.0.ffn.W2.weight"].t_(), r"W2.weight: expected shape \[128, 192\]"),
    ]
)
def test_a_state_dict_that_does_not_fit(edit, message, tmp_path):
    state = save_xingling(tmp_path / "model.pth")
    edit(state)
    torch.save(state, tmp_path / "model.pth")
    assert_refused(tmp_path / "model.pth", message)


def test_a_width_that_is_no_multiple_of_a_head(tmp_path):
    save_xingling(tmp_path / "model.pth", width=96)
    assert_refused(tmp_path / "model.pth", "heads of 64, got a width of 96")


files = pytest.mark.parametrize(
    "name", [
        "embedding/weight.bin",
        "norm/weight.bin",
        "blocks/0/norm1/weight.bin",
        "blocks/0/ffn/W1/weight.bin",
        "blocks/1/attn/Q/bias.bin",
    ]
)


@files
@pytest.mark.parametrize("change", [-(10**9), -256, -1, 1, 256])
def test_an_exported_file_of_the_wrong_size_is_named(name, change, tmp_path):
    save_xingling(tmp_path, exported=True)
    resize(tmp_path / name, max(0, (tmp_path / name).stat().st_size + change))
    assert_refused(tmp_path, re.escape(f"{tmp_path / name} is truncated or damaged"))


@files
def test_a_missing_exported_file_is_named(name, tmp_path):
    save_xingling(tmp_path, exported=True)
    (tmp_path / name).unlink()
    assert_refused(tmp_path, f"lacks .*{name}")


def test_an_export_that_skips_a_layer(tmp_path):
    save_xingling(tmp_path, exported=True, layers=3)
    shutil.rmtree(tmp_path / "blocks/1")
    assert_refused(tmp_path, "lacks .*blocks/1/")


def test_an_emptied_last_layer_does_not_pass_for_a_shorter_model(tmp_path):
    save_xingling(tmp_path, exported=True)
    for file in list(tmp_path.glob("blocks/1/**/*.bin")):
        file.unlink()
    assert_refused(tmp_path, "lacks .*blocks/1/")


@pytest.mark.parametrize("name", ["model.pth", "export"])
def test_the_released_widths_need_all_their_layers(name, tmp_path):
    save_xingling(tmp_path / name, name == "export", width=1536, mlp_width=4096, layers=1)
    assert_refused(tmp_path / name, r"lacks blocks\.1, and has 1 of the 16 layers")


def test_only_an_export_is_held_to_the_released_vocabulary(monkeypatch, tmp_path):
    monkeypatch.setattr(xingling, "_RELEASED_WIDTHS", (128, 192))
    monkeypatch.setattr(xingling, "_RELEASED_LAYERS", 2)
    save_xingling(tmp_path / "export", exported=True)
    assert_refused(tmp_path / "export", r"truncated.*\[151669, 128\]")
    assert_matches(tmp_path / "model.pth", save_xingling(tmp_path / "model.pth"))
