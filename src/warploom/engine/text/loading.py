"""Loads a transformers tokenizer, or says why it cannot."""

import codecs
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from warploom.runtime.errors import CheckpointError
from warploom.runtime.memory import needs_host_memory

_ADVICE = "Name another with `tokenizer`, or work with token ids."


@needs_host_memory("the tokenizer")
def load_tokenizer(name: str, revision: str | None = None) -> Any:
    """`name` is a folder or a hub name."""
    from transformers import AutoTokenizer

    folder = Path(name).expanduser()
    try:
        with _without_boms(folder) if folder.is_dir() else contextlib.nullcontext(name) as source:
            # Beside a tekken.json it would take mistral-common's backend, which has no template.
            tokenizer = AutoTokenizer.from_pretrained(
                source, revision=revision, trust_remote_code=False, mistral_format=False
            )
    except Exception as error:  # transformers raises errors of many types.
        cause = " ".join(str(error).split())[:200]
        raise CheckpointError(f"cannot load a tokenizer from {name} ({cause}). {_ADVICE}") from error
    # Given a config but no vocabulary, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 2:
        raise CheckpointError(f"{name} holds no tokenizer. {_ADVICE}")
    # A tekken.json alone does not say which these are, and prompts would lack them.
    if "tekken" in str(getattr(tokenizer, "vocab_file", "")) and tokenizer.bos_token is None:
        tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
        tokenizer.add_bos_token = True  # type: ignore[misc]
    return tokenizer


@contextlib.contextmanager
def _without_boms(folder: Path) -> Iterator[Path]:
    """transformers opens the files itself, and fails at a byte-order mark or keeps it as text."""
    marked = set(filter(_has_bom, folder.iterdir()))
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as mirror:
        for file in folder.iterdir():
            if file in marked:
                Path(mirror, file.name).write_bytes(file.read_bytes()[len(codecs.BOM_UTF8):])
            else:
                Path(mirror, file.name).symlink_to(file.absolute())
        yield Path(mirror)


def _has_bom(file: Path) -> bool:
    with contextlib.suppress(OSError):
        if file.suffix in (".json", ".jinja", ".txt"):
            with file.open("rb") as content:
                return content.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    return False
