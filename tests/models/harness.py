"""Edits saved checkpoints, and compares what loads with transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import warploom
from warploom.layers.mlp import MoE

# Longer than a KV page, and than every window and unscaled RoPE length in these tests.
IDS = torch.randint(300, (100,), generator=torch.Generator().manual_seed(0)).tolist()

ABSENT = object()


def edit_config(folder, **changes):
    """Sets keys of config.json, and removes those given as `ABSENT`."""
    path = folder / "config.json"
    path.write_text(json.dumps(_changed(json.loads(path.read_text()), changes)))


def edit_tensors(folder, changes):
    """Sets tensors of model.safetensors, and removes those given as `ABSENT`."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(_changed(tensors, changes), path, {"format": "pt"})


def _changed(mapping, changes):
    return {key: value for key, value in (mapping | changes).items() if value is not ABSENT}


def resize(path, size):
    """Cuts a file, or pads it with zeros."""
    path.write_bytes(path.read_bytes()[:size].ljust(size, b"\0"))


@torch.no_grad()
def logits_of(model, ids=IDS):
    return model(torch.tensor([ids]), use_cache=False).logits[0].float()


def assert_same_logits(source, model, device="cpu", ids=IDS, **options):
    """In float32, on logits of about 1."""
    logits = warploom.LLM(source, device, "float32", **options).logits(ids)
    assert logits.device.type == device
    torch.testing.assert_close(logits.cpu(), logits_of(model, ids), atol=5e-5, rtol=0)


def assert_refused(source, match, **options):
    with pytest.raises(warploom.CheckpointError, match=match):
        warploom.LLM(source, "cpu", **options)


def greedy(llm, prompt, count):
    params = warploom.SamplingParams(max_tokens=count, temperature=0, repetition_penalty=1)
    return llm.generate(prompt, params)[0].token_ids


def named_weights(decoder):
    """Its tensors as "embedding", "norm", "head" unless it is tied, and "<layer>.<role>", each with its "_scale"."""
    parameters = {"embedding": decoder.embedding.table, "norm": decoder.norm.weight}
    if decoder.head.weight is not decoder.embedding.table:
        parameters["head"] = decoder.head.weight
    for index, block in enumerate(decoder.blocks):
        roles = {"attention_norm": block.attention_norm.weight, "mlp_norm": block.mlp_norm.weight}
        roles |= {f"{letter}_norm": norm.weight for letter, norm in zip("qk", block.attention.qk_norms, strict=False)}
        linears, mlp = {"qkv": block.attention.qkv, "o": block.attention.o}, block.mlp
        if isinstance(mlp, MoE):
            roles |= {"router": mlp.router, "experts_gate_up": mlp.gate_up, "experts_down": mlp.down}
            mlp = mlp.shared
        for role, linear in (linears | ({"gate_up": mlp.gate_up, "down": mlp.down} if mlp else {})).items():
            roles |= {role: linear.weight, f"{role}_bias": linear.bias}
        parameters |= {f"{index}.{role}": parameter for role, parameter in roles.items() if parameter}
    assert {*parameters.values()} == {*decoder.parameters}
    return {
        name + end: tensor
        for name, each in parameters.items()
        for end, tensor in zip(("", "_scale"), each.tensors, strict=False)
    }
