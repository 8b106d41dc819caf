"""How a name or a path becomes a checkpoint. The hub here is a folder."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import errors

import warploom
from tests.engine.helpers import byte_tokenizer
from tests.models.harness import assert_refused, assert_same_logits, edit_config
from tests.models.tiny import save_tiny
from warploom.models.checkpoints import open_checkpoint

GENERATION, COMMIT = "generation_config.json", "a" * 40


class Hub:
    """Serves the files in `folder`, and raises `error` for any other."""
    def __init__(self, folder):
        self.folder, self.asked = folder, []
        self.error = errors.EntryNotFoundError("no such file")

    def download(self, repository, name, revision):
        self.asked.append(name)
        if not (self.folder / name).exists():
            raise self.error
        return str(self.folder / name)


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    hub = Hub(tmp_path / "hub")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", hub.download)
    monkeypatch.chdir(tmp_path)
    return hub


@pytest.mark.parametrize("offline", [False, True])
def test_a_sharded_model_on_the_hub_or_in_its_cache(offline, hub):
    model = save_tiny("whole")
    model.save_pretrained(hub.folder, max_shard_size="100KB")
    if offline:
        hub.error = errors.LocalEntryNotFoundError("no connection")
    assert_same_logits("owner/model", model)


def test_a_refused_config_downloads_no_weights(hub):
    save_tiny(hub.folder)
    edit_config(hub.folder, hidden_act="gelu")
    assert_refused("owner/model", "hidden_act")
    assert hub.asked == ["config.json"]


@pytest.mark.parametrize(
    ("error", "message"), [
        (errors.LocalEntryNotFoundError("no connection"), "cannot be reached"),
        (errors.HFValidationError("bad name"), "no valid hub name"),
        (OSError("disk full"), "cannot download owner/model/config.json: disk full"),
    ]
)
def test_a_failed_download(error, message, hub):
    hub.error = error
    assert_refused("owner/model", message)


def test_weights_that_are_not_cached_while_the_hub_is_away(hub):
    save_tiny(hub.folder)
    (hub.folder / "model.safetensors").unlink()
    hub.error = errors.LocalEntryNotFoundError("no connection")
    assert_refused("owner/model", "model.safetensors.*cannot be reached")


@pytest.fixture
def cached(hub, monkeypatch, tmp_path):
    """The model's entry in the hub's cache. The hub is away, and generation_config.json absent."""
    save_tiny(hub.folder)
    (hub.folder / GENERATION).unlink()
    hub.error = errors.LocalEntryNotFoundError("no connection")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    entry = tmp_path / "cache" / "models--owner--model"
    (entry / "refs").mkdir(parents=True)
    (entry / "refs" / "main").write_text(COMMIT)
    return entry


def test_stop_ids_are_not_lost_while_the_hub_is_away(cached):
    assert_refused("owner/model", f"{GENERATION}, which may list stop ids, is not cached")


def test_a_file_that_the_cache_has_recorded_as_absent(cached):
    (cached / ".no_exist" / COMMIT).mkdir(parents=True)
    (cached / ".no_exist" / COMMIT / GENERATION).touch()
    assert open_checkpoint("owner/model").stop_ids == set()


def test_a_file_that_the_cached_listing_lacks(cached, monkeypatch):
    files = [SimpleNamespace(path="config.json")]
    monkeypatch.setattr("huggingface_hub.get_cached_repo_tree", lambda *_, **__: files, raising=False)
    assert open_checkpoint("owner/model").stop_ids == set()
    files.append(SimpleNamespace(path=GENERATION))
    assert_refused("owner/model", f"{GENERATION}.* is not cached")


@pytest.mark.parametrize("path", ["model_sft.pth", Path("out/model"), "~no-such-user/model"])
def test_a_missing_path_is_not_looked_for_on_the_hub(path, hub):
    assert_refused(path, "no such file or folder")
    assert hub.asked == []


def test_a_folder_comes_before_a_hub_name(hub):
    assert_same_logits("owner/model", save_tiny("owner/model"))
    assert hub.asked == []


def test_the_tokenizer_is_still_found_from_another_directory(monkeypatch, tmp_path):
    save_tiny("model")
    checkpoint = open_checkpoint("model")
    monkeypatch.chdir("model")
    assert Path(checkpoint.tokenizer).samefile(tmp_path / "model")


def test_a_path_that_is_no_model(tmp_path):
    (tmp_path / "model.gguf").touch()
    assert_refused(tmp_path, "holds no model")
    assert_refused(tmp_path / "model.gguf", "expected a model's folder")


@pytest.mark.parametrize("model", ["", None, 7])
def test_neither_a_name_nor_a_path(model):
    with pytest.raises(warploom.InputError, match="model: expected a hub name or a path"):
        warploom.LLM(model, "cpu")


def test_a_revision_reaches_every_file_and_the_models_own_tokenizer(hub, monkeypatch):
    save_tiny(hub.folder)
    asked = set()

    def download(repository, name, revision):
        asked.add((repository, revision))
        return hub.download(repository, name, revision)

    def load_tokenizer(name, revision, **_):
        asked.add((f"the tokenizer of {name}", revision))
        return byte_tokenizer()

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", load_tokenizer)
    for tokenizer in (None, "c/d"):
        assert warploom.LLM("a/b", "cpu", tokenizer=tokenizer, revision="v2").can_chat
    assert asked == {("a/b", "v2"), ("the tokenizer of a/b", "v2"), ("the tokenizer of c/d", None)}
