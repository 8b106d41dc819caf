"""The models of the race, and their random checkpoints on disk."""

import copy
import dataclasses
import functools
import json
import math
import re
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import PretrainedConfig

from benchmarks import shapes
from benchmarks.side_by_side import schemes
from warploom.engine.benchmark import random_checkpoint
from warploom.engine.cache_layout import state_bytes, token_bytes
from warploom.models.loading import declare

FOLDER = Path(tempfile.gettempdir(), "warploom-checkpoints")
_IN_FLOAT32 = ("A_log", "e_score_correction_bias")  # As released.
_CONTEXT, _WRITERS = 65_536, 8


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    checkpoint: str  # Its folder's name.
    shape: PretrainedConfig
    tolerance: float  # Of `agreement.compare`'s error.
    quantize: str | None = None  # At load.
    scheme: schemes.Scheme | None = None  # Of a quantised checkpoint.
    gains: tuple = ()  # Pairs of the end of a 16-bit tensor's name, and a factor for it.
    wide_activation_bytes: int = 0  # What a long step takes beyond the usual.

    @functools.cached_property
    def settings(self):
        """Its config.json."""
        settings = self.shape.to_diff_dict() | {
            "architectures": [re.sub("(Text)?Config", "ForCausalLM",
                                     type(self.shape).__name__)], "dtype": "bfloat16",
            "max_position_embeddings": max(self.shape.max_position_embeddings, _CONTEXT), "eos_token_id": 1
        }
        if kinds := settings.get("layer_types"):
            settings["layer_types"] = kinds[:self.shape.num_hidden_layers]
        return settings

    def tensors(self, device):
        return random_checkpoint(self.settings, torch.device(device), self.checkpoint).tensors

    @functools.cached_property
    def weight_bytes(self):
        """Once loaded."""
        scheme = schemes.FP8 if self.quantize else self.scheme
        sizes = {name: math.prod(tensor.shape) for name, tensor in self.tensors("cpu").items()}
        return sum(
            size * (scheme.weight_bytes if scheme and scheme.covers(name) else 2) for name, size in sizes.items()
        )

    @functools.cached_property
    def decoder(self):
        """It has no tensors, and tells what the layers keep between steps."""
        return declare(random_checkpoint(self.settings, torch.device("cpu"), self.checkpoint))[0]

    @property
    def token_bytes(self):
        """As if no window gave a page back."""
        return sum(token_bytes(spec, torch.bfloat16) for spec in self.decoder.caches)

    @property
    def state_bytes(self):
        """Of a request's recurrent states."""
        return sum(state_bytes(spec, torch.bfloat16) for spec in self.decoder.states)

    def shallow(self):
        """Its first layers, of every type. They need the same kernels as the whole, and little memory."""
        shape, kinds = copy.deepcopy(self.shape), self.settings.get("layer_types") or [None]
        shape.num_hidden_layers = max(2, 1 + max(map(kinds.index, kinds)))
        return dataclasses.replace(self, checkpoint=f"{self.checkpoint}/shallow", shape=shape)


# Each engine rounds FP8 in its own way, and with experts a rounding error can change a token's route. At these depths
# and a width of 256, right results differ by 0.02 in bf16, 0.05 with experts and 0.19 in FP8. A lost MLP gives 0.25.
MODELS = {
    "8b": Model("8b", shapes.LLAMA_8B, 0.1),
    "8b-fp8": Model("8b", shapes.LLAMA_8B, 0.3, quantize="fp8"),
    "8b-gptq": Model("8b-gptq", shapes.LLAMA_8B, 0.1, scheme=schemes.GPTQ),
    "moe": Model("moe", shapes.QWEN3_MOE, 0.15),
    "0.69b": Model("0.69b", shapes.XINGLING, 0.1),
    "4b": Model("4b", shapes.QWEN3_4B, 0.1),
    "tiny": Model("tiny", shapes.TINY, 0.1),
    # Likewise narrowed, these are off float32 by 0.08, 0.05 and 0.10, and by 0.22 or more without one layer's MLP or
    # experts. The gains damp changes of route, without which gpt-oss's rounding alone gives 0.33.
    "qwen3.5": Model("qwen3.5", shapes.QWEN3_5_4B, 0.18),
    "gpt-oss": Model(
        "gpt-oss", shapes.GPT_OSS_20B, 0.15, scheme=schemes.MXFP4,
        gains=(("embed_tokens.weight", 4), ("q_proj.weight", 0.5), ("router.weight", 4))
    ),
    "deepseek": Model(
        "deepseek", shapes.DEEPSEEK_V3, 0.18, scheme=schemes.FP8,
        gains=(("embed_tokens.weight", 2), ("q_a_layernorm.weight", 0.5)), wide_activation_bytes=2**32
    ),
}


def write(model, folder, device):
    """Writes its checkpoint and that of `model.shallow()`, unless they are there. A layer is a file."""
    path, shallow = folder / model.checkpoint, model.shallow()
    config = path / "config.json"
    if config.exists() and config.read_text() == _config_text(model):
        return
    (folder / shallow.checkpoint).mkdir(parents=True, exist_ok=True)
    config.unlink(missing_ok=True)
    tensors, shards = model.tensors(device), {}
    for name in tensors:
        shards.setdefault(_shard_of(name), []).append(name)

    def write_shard(file):
        stored = {
            key: value.cpu()
            for name in shards[file]
            for key, value in _stored(model, name, tensors[name], device)
        }
        save_file(stored, path / file, {"format": "pt"})
        return [*stored]

    with ThreadPoolExecutor(_WRITERS) as threads:
        written = threads.map(write_shard, shards)
        tokenizer = shapes.made_up_tokenizer(model.shape.vocab_size)
        keys = dict(zip(shards, written, strict=True))
    shared = {_shard_of(name) for name in shallow.tensors(device)}
    for file in shared:
        (link := folder / shallow.checkpoint / file).unlink(missing_ok=True)
        link.hardlink_to(path / file)
    for each, files in ((shallow, shared), (model, shards)):
        path, weight_map = folder / each.checkpoint, {key: file for file in files for key in keys[file]}
        (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        tokenizer.save_pretrained(path)
        (path / "config.json").write_text(_config_text(each))  # Last, as the mark of a whole checkpoint.


def _config_text(model):
    return json.dumps(model.settings | ({"quantization_config": model.scheme.config} if model.scheme else {}), indent=1)


def _shard_of(name):
    return re.match(r"model\.layers\.\d+|.*(?=\.weight)", name)[0] + ".safetensors"


def _stored(model, name, tensor, device):
    """The names and tensors that stand for one weight in the files."""
    if model.scheme and model.scheme.covers(name):
        return model.scheme.tensors(name, tensor.shape, torch.Generator(device).manual_seed(zlib.crc32(name.encode())))
    values = tensor.read()
    for end, gain in model.gains:
        if name.endswith(end):
            values *= gain
    if "embed_tokens" in name and not model.shape.tie_word_embeddings:
        # As large as what a layer adds. Otherwise a prompt's tokens grow alike, and go to the same experts.
        values *= values.shape[1]**0.5
    return [(name, values.float() if name.endswith(_IN_FLOAT32) else values)]
