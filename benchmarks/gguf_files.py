"""A Llama-shaped transformers model as llama.cpp's files, rounded by llama.cpp itself, and their logits."""

import ctypes
import json

import gguf
import llama_cpp
import numpy as np
import torch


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
