"""Quantised checkpoints. A scheme's reader joins the tensors of each matrix into one `weight` with an `Encoding`.

It checks `quantization_config` first, before any weights are downloaded. Which modules are quantised is then decided by
the tensors that are stored, so lists such as `ignore` and `modules_to_not_convert` need no reading.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from warploom.layers.parameter import StoredTensor
from warploom.models.checkpoints.quantized import awq, compressed_tensors, fp8, gptq, mxfp4
from warploom.models.checkpoints.quantized.reading import Reader, Settings, Tensors

_SCHEMES: dict[str, Callable[[Settings], Reader]] = {
    "awq": awq.reader, "compressed-tensors": compressed_tensors.reader, "fp8": fp8.reader, "gptq": gptq.reader,
    "mxfp4": mxfp4.reader
}

# Calibrated scales of activations and of the KV cache. We scale both as they come, where we round them at all.
_IGNORED = re.compile(r"\.((input|output|q|k|v|kv|prob)_(scale|zero_point)|activation_scale|(q|[qkv]_cache)\.scale)$")


def reader_for(config: dict[str, Any]) -> Reader | None:
    """`config` is the content of config.json."""
    if not config.get("quantization_config"):
        return None
    settings = Settings("quantization_config", config["quantization_config"])
    return _SCHEMES[settings.one_of("quant_method", *_SCHEMES)](settings)


def join_tensors(reader: Reader, source: str, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    tensors = Tensors(source, {name: tensor for name, tensor in stored.items() if not _IGNORED.search(name)})
    reader(tensors)
    return tensors.by_name
