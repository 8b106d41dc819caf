"""Whole, sharded and damaged weight files, as safetensors and as pickles."""

import json

import pytest
import torch

import warploom
from tests.models.harness import IDS, assert_refused, assert_same_logits, logits_of, resize
from tests.models.tiny import save_tiny


@pytest.fixture
def model(tmp_path):
    """Its config is in `tmp_path`; its weights are not."""
    model = save_tiny(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    return model


def save_as(layout, model, folder):
    """Returns the last weight file."""
    state = model.state_dict()
    if "safetensors" in layout:
        model.save_pretrained(folder, max_shard_size="100KB" if "sharded" in layout else "1GB")
    elif "sharded" in layout:
        homes = {name: f"part-{index % 2}.bin" for index, name in enumerate(state)}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
        for shard in set(homes.values()):
            torch.save({n: t for n, t in state.items() if homes[n] == shard}, folder / shard)
    else:
        zipped = layout == "bin"
        torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    files = [*folder.glob("*.safetensors"), *folder.glob("*.bin")]
    assert (len(files) > 1) == ("sharded" in layout)
    return max(files)


layouts = pytest.mark.parametrize(
    "layout", ["safetensors", "sharded safetensors", "bin", "sharded bin", "unzipped bin"]
)


@layouts
def test_loads(layout, model, device, tmp_path):
    save_as(layout, model, tmp_path)
    assert_same_logits(tmp_path, model, device)


@layouts
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.9999])
def test_a_truncated_file_is_named(layout, kept, model, tmp_path):
    path = save_as(layout, model, tmp_path)
    resize(path, int(kept * path.stat().st_size))
    assert_refused(tmp_path, rf"(?s){path.name} is .*damaged.*[^:\s]$")


@layouts
def test_a_missing_file_is_named(layout, model, tmp_path):
    path = save_as(layout, model, tmp_path)
    path.unlink()
    assert_refused(tmp_path, f"cannot find .*{path.name}")


def test_an_index_without_a_map(model, tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    assert_refused(tmp_path, "index.json has no weight_map")


def test_safetensors_come_before_a_pickle(model, tmp_path):
    save_as("sharded safetensors", model, tmp_path)
    (tmp_path / "pytorch_model.bin").write_text("not read")
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize("layout", ["safetensors", "bin"])
def test_a_loaded_model_no_longer_needs_its_file(layout, model, tmp_path):
    path = save_as(layout, model, tmp_path)
    llm = warploom.LLM(tmp_path, "cpu")
    path.write_bytes(bytes(path.stat().st_size))
    torch.testing.assert_close(llm.logits(IDS), logits_of(model))


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "xingling.pth"])
def test_pickled_code_is_never_run(name, model, tmp_path):
    torch.save({"weight": CreatesFile(tmp_path / "ran")}, tmp_path / name)
    assert_refused(tmp_path / name if name.endswith(".pth") else tmp_path, "never run")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"), [
        ([torch.ones(1)], "expected a state dict, got a list"),
        ({"model": {}, "step": 7}, "'model' is no tensor"),
        ({"w": torch.ones(1, dtype=torch.int8)}, "w is stored as I8"),
        ({"w": torch.ones(1, dtype=torch.int16)}, "w is stored as torch.int16"),
        ({"w": torch.ones(1, device="meta")}, "w holds no dense data"),
    ]
)
def test_a_pickle_that_is_no_state_dict_of_floats(content, message, model, tmp_path):
    torch.save(content, tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, message)
