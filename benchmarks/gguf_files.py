"""A model as llama.cpp's files, converted and rounded by llama.cpp itself, and their logits."""

import ctypes
import subprocess
import sys
from pathlib import Path

import llama_cpp
import numpy as np
import torch
from llama_cpp._internals import LlamaBatch, LlamaContext
from transformers.utils import cached_file


def gguf_file(model, kind, folder, converter):
    """For a model of the hub in bfloat16, and a kind such as "BF16" or "Q4_0". It is made if it is missing.

    `converter` is llama.cpp's `convert_hf_to_gguf.py`, or None.
    """
    path = folder / f"{model.rpartition('/')[2]}-{kind}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".part")
        if kind == "BF16":
            _convert(model, converter, partial)
        else:
            _quantize(gguf_file(model, "BF16", folder, converter), kind, partial)
        partial.rename(path)
    return str(path)


def _convert(model, converter, path):
    if converter is None:
        raise SystemExit(f"{model} has no GGUF file in {path.parent}: pass --converter")
    download = Path(cached_file(model, "config.json")).parent
    subprocess.run([sys.executable, converter, download, "--outtype", "bf16", "--outfile", path], check=True)


def _quantize(source, kind, path):
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(source.encode(), bytes(path), ctypes.byref(params)):
        raise SystemExit(f"llama.cpp could not make {path}")


def open_llama(path, **options):
    threads = torch.get_num_threads()
    return llama_cpp.Llama(path, n_threads=threads, n_threads_batch=threads, verbose=False, **options)


def llama_logits(path, texts):
    llama = open_llama(path, logits_all=True)
    for ids in texts:
        llama.reset()
        llama.eval(ids)
        yield torch.from_numpy(np.array(llama.scores[:len(ids)]))


class Sequences:
    """A context for several sequences, which `Llama` does not offer. It shares that one's model and settings."""
    def __init__(self, llama, count, length, flash, unified):
        params = llama_cpp.llama_context_params.from_buffer_copy(llama.context_params)
        params.n_seq_max, params.n_ctx, params.kv_unified = count, count * length, unified
        params.flash_attn_type = getattr(llama_cpp, f"LLAMA_FLASH_ATTN_TYPE_{'EN' if flash else 'DIS'}ABLED")
        self._llama, self._context = llama, LlamaContext(model=llama._model, params=params, verbose=False)
        self._batch = LlamaBatch(n_tokens=params.n_batch, embd=0, n_seq_max=1, verbose=False)

    def rewind(self, length):
        """Keeps this many tokens of every sequence."""
        for sequence in range(self._context.params.n_seq_max):
            self._context.kv_cache_seq_rm(sequence, length, -1)

    def evaluate(self, pieces, start):
        """`pieces` gives sequences their ids from position `start` on. The last of each gets logits."""
        batch, at = self._batch.batch, 0
        for sequence, ids in pieces.items():
            for offset, token in enumerate(ids):
                batch.token[at], batch.pos[at], batch.logits[at] = token, start + offset, offset == len(ids) - 1
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
                at += 1
        batch.n_tokens = at
        self._context.decode(self._batch)

    def logits(self, count):
        """Of the latest call, which had this many pieces."""
        return torch.from_numpy(
            np.ctypeslib.as_array(self._context.get_logits(), (count, self._llama.n_vocab())).copy()
        )
