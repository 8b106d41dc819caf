"""Opens a model by name or path. Only configs, file headers and what describes a quantised matrix are read here."""

import os
from pathlib import Path

from warploom.models.checkpoints import huggingface, xingling
from warploom.models.checkpoints.checkpoint import Checkpoint
from warploom.runtime.errors import CheckpointError, InputError


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """A folder or hub name in transformers' layout, or XingLing's `.pth` file or export."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise InputError(f"model: expected a hub name or a path, got {model!r}")
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if revision is not None and not (isinstance(revision, str) and revision):
        raise InputError(f"revision: expected a branch, a tag or a commit, got {revision!r}")
    try:
        if revision is not None and path.exists():
            raise InputError(f"revision: only a hub model has one, and {model} is a local path")
        if path.is_file():
            if path.suffix in (".pth", ".pt"):
                return xingling.open_state_dict(path)
            raise CheckpointError(f"{path}: expected a model's folder, or XingLing's .pth file")
        if not path.is_dir():
            if isinstance(model, str) and model[0] != "~" and path.suffix != ".pth":
                return huggingface.open_hub(model, revision)
            raise CheckpointError(f"cannot find {model}: no such file or folder")
        if (path / "config.json").exists():
            return huggingface.open_folder(path)
        if (path / "blocks").is_dir() or (path / "embedding").is_dir():
            return xingling.open_export(path)
        if len(state_dicts := list(path.glob("*.pth"))) == 1:
            return xingling.open_state_dict(state_dicts[0])
    except OSError as error:
        raise CheckpointError(f"cannot read {model}: {error}") from error
    raise CheckpointError(f"{path} holds no model: expected config.json, one .pth file, or XingLing's blocks/ folder")
