"""Models that a server can chat with: released ones, also rounded to 4 bits, and random ones with a tokenizer."""

import dataclasses
import inspect
import json
import shutil
import textwrap
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.side_by_side import models, schemes
from warploom.models.checkpoints import open_checkpoint

FORMS = {"real": {}, "real-fp8": {"quantize": "fp8"}, "real-gptq": {"scheme": schemes.GPTQ}}

_TOOL = (
    '({"name": tool.function.name, "description": tool.function.description, "parameters": tool.function.parameters}'
    " | tojson)"
)
# ChatML with Hermes's calls, for a tokenizer whose own template has no place for tools.
TEMPLATE = """\
<|im_start|>system
{% if messages[0].role == "system" %}{{ messages[0].content }}{% endif %}{% if tools %}

<tools>
{% for tool in tools %}{{ TOOL }}
{% endfor %}</tools>
To call one, write:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>{% endif %}<|im_end|>
{% for message in messages if message.role != "system" %}\
<|im_start|>{{ "user" if message.role == "tool" else message.role }}
{{ message.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}""".replace("TOOL", _TOOL)


def released(source, form):
    """`source` is a folder or a hub name. Its weights are not read."""
    shape, how = AutoConfig.from_pretrained(source), FORMS[form]
    return models.Model(Path(source).name + "-gptq" * ("scheme" in how), shape, tolerance=0, **how)


def folder_of(source):
    """A hub model is downloaded if need be."""
    if Path(source).is_dir():
        return Path(source).absolute()
    open_checkpoint(source)
    return Path(hf_hub_download(source, "config.json")).parent


def write_gptq(source, path, device):
    """The weights in the folder `source` as GPTQ's, each rounded to the nearest code. An earlier result is kept."""
    settings = json.loads((source / "config.json").read_text()) | {"quantization_config": schemes.GPTQ.config}
    config, text = path / "config.json", json.dumps(settings | {"rounded_from": str(source)}, indent=1)
    if config.exists() and config.read_text() == text:
        return
    path.mkdir(parents=True, exist_ok=True)
    config.unlink(missing_ok=True)
    stored = {}
    for file in source.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 (it is no dict)
                weight = tensors.get_tensor(name)
                parts = schemes.round_to_gptq(name, weight.to(device)) if schemes.GPTQ.covers(name) else [
                    (name, weight)
                ]
                stored |= {key: value.cpu() for key, value in parts}
    save_file(stored, path / "model.safetensors", {"format": "pt"})
    for file in source.glob("generation_config.json"):
        shutil.copy(file, path)
    config.write_text(text)  # Last, as the mark of a whole checkpoint.


def link(weights, tokenizer, path):
    """Makes `path` a checkpoint with this tokenizer, and links to all else in the folder `weights`."""
    path.mkdir(parents=True, exist_ok=True)
    for file in [*path.iterdir()]:
        file.unlink()
    for pattern in ("*.safetensors", "*.safetensors.index.json", "config.json", "generation_config.json"):
        for file in weights.glob(pattern):
            (path / file.name).symlink_to(file.absolute())
    tokenizer.save_pretrained(path)


def load_tokenizer(source):
    """With a template from which every server makes the same prompt. Each has its own way to write a whole tool."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    if "<tool_call>" not in (tokenizer.chat_template or ""):
        tokenizer.chat_template = TEMPLATE
    tokenizer.chat_template = tokenizer.chat_template.replace("(tool | string)", _TOOL)
    return tokenizer


def small_tokenizer(size):
    """Byte-level BPE, trained on the spot. A turn ends with id 1, as `models.write` declares."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    marks = ["<tool_call>", "</tool_call>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size - len(marks), special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet()
    )
    core.train_from_iterator(map(inspect.getsource, (inspect, dataclasses, shutil, textwrap)), trainer)
    core.add_tokens(marks)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=TEMPLATE)
