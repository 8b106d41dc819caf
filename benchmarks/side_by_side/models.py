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
from warploom.engine.benchmark import random_checkpoint

FOLDER = Path(tempfile.gettempdir(), "warploom-checkpoints")
GROUP_SIZE = 128
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": True, "desc_act": False}
_CONTEXT, _WRITERS = 65_536, 8


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    checkpoint: str  # Its folder's name.
    shape: PretrainedConfig
    tolerance: float  # Of `agreement.compare`'s error.
    quantize: str | None = None  # At load.
    is_gptq: bool = False

    @functools.cached_property
    def settings(self):
        """Its config.json."""
        settings = self.shape.to_diff_dict() | {
            "architectures": [type(self.shape).__name__.replace("Config", "ForCausalLM")], "dtype": "bfloat16",
            "max_position_embeddings": _CONTEXT, "eos_token_id": 1
        }
        if kinds := settings.get("layer_types"):
            settings["layer_types"] = kinds[:self.shape.num_hidden_layers]
        return settings

    def tensors(self, device):
        return random_checkpoint(self.settings, torch.device(device), self.checkpoint).tensors

    @functools.cached_property
    def weight_bytes(self):
        """Once loaded."""
        packed = 0.52 if self.is_gptq else 1 if self.quantize else 2
        sizes = {name: math.prod(tensor.shape) for name, tensor in self.tensors("cpu").items()}
        return sum(size * (packed if name.endswith("proj.weight") else 2) for name, size in sizes.items())

    @property
    def token_bytes(self):
        return 4 * self.shape.num_hidden_layers * self.shape.num_key_value_heads * self.shape.head_dim

    def shallow(self):
        """Its first two layers. They need the same kernels as the whole, and little memory."""
        shape = copy.deepcopy(self.shape)
        shape.num_hidden_layers = 2
        return dataclasses.replace(self, checkpoint=f"{self.checkpoint}/shallow", shape=shape)


# Each engine rounds FP8 in its own way, and with experts a rounding error can change a token's route. At these depths
# and a width of 256, right results differ by 0.02 in bf16, 0.05 with experts and 0.19 in FP8. A lost MLP gives 0.25.
MODELS = {
    "8b": Model("8b", shapes.LLAMA_8B, 0.1),
    "8b-fp8": Model("8b", shapes.LLAMA_8B, 0.3, quantize="fp8"),
    "8b-gptq": Model("8b-gptq", shapes.LLAMA_8B, 0.1, is_gptq=True),
    "moe": Model("moe", shapes.QWEN3_MOE, 0.15),
    "0.69b": Model("0.69b", shapes.XINGLING, 0.1),
    "4b": Model("4b", shapes.QWEN3_4B, 0.1),
    "tiny": Model("tiny", shapes.TINY, 0.1),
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
        stored = {key: value.cpu() for name in shards[file] for key, value in _stored(model, name, tensors, device)}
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
    return json.dumps(model.settings | ({"quantization_config": _GPTQ} if model.is_gptq else {}), indent=1)


def _shard_of(name):
    return re.match(r"model\.layers\.\d+|.*(?=\.weight)", name)[0] + ".safetensors"


def _stored(model, name, tensors, device):
    """The names and tensors that stand for one weight in the files."""
    if model.is_gptq and name.endswith("proj.weight"):
        return _gptq(name.removesuffix("weight"), *tensors[name].shape, device).items()
    tensor = tensors[name].read()
    if "embed_tokens" in name and not model.shape.tie_word_embeddings:
        # As large as what a layer adds. Otherwise a prompt's tokens grow alike, and go to the same experts.
        tensor *= tensor.shape[1]**0.5
    return [(name, tensor)]


def _gptq(module, rows, columns, device):
    """Codes are even from 1 to 15, so that weights have a mean of 0, and the scales keep activations near 1."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(module.encode()))
    codes = torch.randint(1, 16, (2, columns // 8, rows * 4), generator=generator, dtype=torch.uint8, device=device)
    groups, code_std = columns // GROUP_SIZE, math.sqrt((15**2 - 1) / 12)
    scales = (0.75 + torch.rand((groups, rows), generator=generator, device=device) / 2) / code_std / columns**0.5
    return {
        f"{module}qweight": (codes[0] | codes[1] << 4).view(torch.int32),
        f"{module}qzeros": torch.full((groups, rows // 8), 0x77777777, dtype=torch.int32),  # The format stores 8 as 7.
        f"{module}scales": scales.half(),  # As released checkpoints have them.
        f"{module}g_idx": torch.arange(columns, dtype=torch.int32) // GROUP_SIZE,
    }
