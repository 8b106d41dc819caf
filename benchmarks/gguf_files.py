"""A Llama-shaped transformers model as llama.cpp's files, rounded by llama.cpp itself, and their logits."""

import ctypes
import json

import gguf
import llama_cpp
import numpy as np
import torch
from llama_cpp._internals import LlamaBatch, LlamaContext


def gguf_file(model, tokenizer, kind, folder):
    """`folder / "<kind>.gguf"`, for a kind such as "F16" or "Q4_0". It is made if it is missing."""
    source, path = folder / "F32.gguf", folder / f"{kind}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        _write(model, tokenizer, source)
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        partial = path.with_suffix(".part")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(params)):
            raise SystemExit(f"llama.cpp could not make {path}")
        partial.rename(path)
        source.unlink()
    return str(path)


def _write(model, tokenizer, path):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves.
            weight = (weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2))
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
    def __init__(self, llama, count, length, unified):
        params = llama_cpp.llama_context_params.from_buffer_copy(llama.context_params)
        params.n_seq_max, params.n_ctx, params.kv_unified = count, count * length, unified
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
