"""Checkpoints in transformers' layout, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from warploom.layers.parameter import StoredTensor
from warploom.models.checkpoints import config_json, quantized, text_model
from warploom.models.checkpoints.checkpoint import Checkpoint
from warploom.models.checkpoints.tensor_files import list_tensors
from warploom.ops.sample import check_setting
from warploom.runtime.errors import CheckpointError, InputError

# Gives the local path of one of the model's files, or None if it has no such file.
Finder = Callable[[str], Path | None]

_GENERATION = "generation_config.json"
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class _MissingWeightsError(CheckpointError):
    """A weight file that the `Finder` did not find."""


def open_folder(folder: Path) -> Checkpoint:
    def find(name: str) -> Path | None:
        return folder / name if (folder / name).is_file() else None

    # The tokenizer loads later, when the working directory may be another.
    return _open(str(folder), find, tokenizer=str(folder.absolute()))


def open_hub(repository: str, revision: str | None) -> Checkpoint:
    from huggingface_hub import errors, hf_hub_download

    unreachable = False

    def find(name: str) -> Path | None:
        nonlocal unreachable
        try:
            return Path(hf_hub_download(repository, name, revision=revision))
        except errors.EntryNotFoundError as error:
            # Offline, a file that is not cached looks like one that the model does not have.
            offline = isinstance(error, errors.LocalEntryNotFoundError)
            unreachable |= offline
            if offline and name == _GENERATION and not _known_to_lack(repository, name, revision):
                raise CheckpointError(
                    f"{repository}: {name}, which may list stop ids, is not cached, and the hub "
                    "cannot be reached. Load the model once online; or, if it has no such file, "
                    "pass the folder of its cached snapshot"
                ) from None
            if name != "config.json":
                return None
            cause = (f"the hub has no such {'revision' if revision else 'model'}, or cannot be reached")
        except errors.HFValidationError:
            cause = "it is no valid hub name either"
        except errors.RevisionNotFoundError:
            raise CheckpointError(f"{repository} has no revision {revision!r}") from None
        except errors.GatedRepoError:
            cause = "the hub's model is gated: accept its terms, then run `hf auth login`"
        except errors.RepositoryNotFoundError:
            cause = "the hub has no such model, or it is private"
        except Exception as error:  # Each release of the hub client has its own HTTP library.
            raise CheckpointError(f"cannot download {repository}/{name}: {error}") from error
        raise CheckpointError(f"cannot find {repository}: no such file or folder, and {cause}")

    try:
        return _open(repository, find, tokenizer=repository)
    except _MissingWeightsError as error:
        if unreachable:
            raise CheckpointError(f"{error}; the hub cannot be reached") from None
        raise


def _known_to_lack(repository: str, name: str, revision: str | None) -> bool:
    """Whether the hub's cache has a record that the model has no such file.

    Asking for the file online leaves one, and so does a download of the whole model.
    """
    import huggingface_hub as hub

    if hub.try_to_load_from_cache(repository, name, revision=revision) is hub._CACHED_NO_EXIST:
        return True
    if not hasattr(hub, "get_cached_repo_tree"):  # Older clients keep no list of a model's files.
        return False
    try:
        files = hub.get_cached_repo_tree(repository, revision=revision)
        return all(file.path != name for file in files)
    except hub.errors.CachedRepoTreeNotFoundError:
        return False


def _open(source: str, find: Finder, tokenizer: str) -> Checkpoint:
    settings = read_json(find("config.json"))
    try:
        text = text_model.text_settings(settings)
        reader = quantized.reader_for(text)
        family, config = config_json.decoder_config(text)  # Before the weights are downloaded.
    except CheckpointError as error:
        raise CheckpointError(f"{source}: config.json: {error}") from error
    generation = read_json(find(_GENERATION))
    stop_ids, defaults = _stop_ids(source, text, generation), _sampling(source, generation)
    tensors = text_model.text_tensors(_list_weights(source, find), config.hf)
    if reader is not None:
        tensors = quantized.join_tensors(reader, source, tensors)
    return Checkpoint(
        source, family, config, family.arrange(tensors), stop_ids, tokenizer, may_have_tokenizer=True,
        sampling_defaults=defaults
    )


def read_json(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path}: expected a JSON object, got a {type(content).__name__}")
    return content


def _stop_ids(source: str, *configs: dict[str, Any]) -> frozenset[int]:
    ids = []
    for config in configs:
        if (eos := config.get("eos_token_id")) is not None:
            ids += eos if isinstance(eos, list) else [eos]
    if not all(isinstance(token, int) for token in ids):
        raise CheckpointError(f"{source}: eos_token_id: expected whole numbers, got {ids}")
    return frozenset(ids)


def _sampling(source: str, generation: dict[str, Any]) -> dict[str, float]:
    """What the file states, and none of transformers' own defaults."""
    stated = {name: generation[name] for name in _SAMPLING if generation.get(name) is not None}
    if stated.get("top_k") == -1:  # vLLM's word for all tokens.
        del stated["top_k"]
    if generation.get("do_sample") is False:
        stated["temperature"] = 0.0
    try:
        for name, value in stated.items():
            check_setting(name, value)
    except InputError as error:
        raise CheckpointError(f"{source}: {_GENERATION}: {error}") from error
    return stated


def _list_weights(source: str, find: Finder) -> dict[str, StoredTensor]:
    for name in _WEIGHT_FILES:
        if path := find(name):
            return list_tensors(path)
        if index := find(f"{name}.index.json"):
            return _list_shards(source, index, find)
    raise _MissingWeightsError(f"{source}: cannot find {' or '.join(_WEIGHT_FILES)}, nor an index of their shards")


def _list_shards(source: str, index: Path, find: Finder) -> dict[str, StoredTensor]:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict):
        raise CheckpointError(f"{index} has no weight_map")
    tensors: dict[str, StoredTensor] = {}
    for shard in sorted(set(map(str, homes.values()))):
        path = find(shard) if Path(shard).name == shard else None
        if path is None:
            raise _MissingWeightsError(f"{source}: cannot find {shard}, which {index.name} lists")
        listed = list_tensors(path).items()
        tensors |= {name: tensor for name, tensor in listed if homes.get(name, shard) == shard}
    return tensors
