"""Each kind of checkpoint, split. Ranks are threads with gloo between them, which costs little."""

import dataclasses
import subprocess

import pytest
import torch

import warploom
from tests.engine.helpers import greedy, held_by
from tests.engine.test_cache import submit
from tests.models.harness import IDS, logits_of, named_weights
from tests.models.tiny import save_tiny
from tests.models.tiny_fp8 import save_fp8
from tests.models.tiny_quantized import CT, Scheme, save_quantized
from tests.parallel.helpers import CPU, in_ranks
from warploom import LLM, DeviceError, InputError
from warploom.engine.cache.allocation import Allocation
from warploom.engine.cache.manager import CacheManager
from warploom.engine.core import EngineCore
from warploom.engine.limits import EngineArgs
from warploom.engine.parallel.place import Place, Settings
from warploom.engine.parallel.rank import RankArgs, RankRunner, join
from warploom.layers.shard import Shard
from warploom.models.checkpoints import open_checkpoint
from warploom.models.loading import load_decoder
from warploom.quant.formats import dequantize

SIX_HEADS = {"hidden_size": 96, "num_attention_heads": 6}
BLOCKS = {"hidden_size": 256, "head_dim": 128, "intermediate_size": 256}


def logits_of_ranks_and_of_one(folder, ranks, quantize=None, dtype=torch.float32, kv_dtype=None):
    order = RankArgs(folder, None, CPU, dtype, quantize, EngineArgs(kv_dtype, max_batch=1))
    checkpoint = open_checkpoint(folder)

    def score(link):
        runner = RankRunner(link, *join(link, order, checkpoint))
        return runner.score(CacheManager(runner.limits, False).alone(Allocation(IDS), 0), len(IDS))

    first, *others = in_ranks(ranks, score)
    assert all(torch.equal(first, other) for other in others)
    return first, LLM(folder, "cpu", dtype, quantize=quantize, kv_dtype=kv_dtype).logits(IDS)


def assert_one_ranks_logits(folder, ranks, quantize=None, atol=5e-5):
    torch.testing.assert_close(*logits_of_ranks_and_of_one(folder, ranks, quantize), atol=atol, rtol=0)


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("llama", 4, {"attention_bias": True, "mlp_bias": True}),  # Each KV head is on two ranks.
        ("qwen2", 2, {"tie_word_embeddings": True, "vocab_size": 301}),
        ("qwen3", 3, SIX_HEADS | {"num_key_value_heads": 3}),
        ("mistral", 2, {"sliding_window": 24}),
        ("granite", 2, {"tie_word_embeddings": True}),
        ("mixtral", 2, {}),
        ("qwen3_5_text", 2, {}),
        ("qwen3_next", 2, {}),
        ("granitemoeshared", 2, {}),
    ]
)
def test_families(tmp_path, family, ranks, settings):
    save_tiny(tmp_path, family, **settings)
    assert_one_ranks_logits(tmp_path, ranks)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3_next", {}), ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1})]
)
def test_states_and_windows_follow_rank_0_s_steps(tmp_path, family, settings, monkeypatch):
    """Quantised, through pre-emption and reused prefixes. Each rank plans the same steps."""
    monkeypatch.setattr("warploom.engine.scheduler._will_grow", lambda _: False)
    save_tiny(tmp_path, family, intermediate_size=128, **settings)
    order, checkpoint = RankArgs(tmp_path, None, CPU, None, "int4",
                                 EngineArgs(cache_tokens=256)), open_checkpoint(tmp_path)
    prompts = [IDS[:60], IDS[1:61], IDS[2:62], IDS[3:63], IDS, IDS[:90]]

    def answers(link):
        core = EngineCore(RankRunner(link, *join(link, order, checkpoint)), prefix_cache=True)
        requests = []
        for turn in (prompts[:5], prompts[5:]):
            requests += [submit(core, prompt, 10) for prompt in turn]
            while core.step():
                pass
        assert min(core.totals.preemptions, core.totals.reused_tokens) > held_by(core.scheduler) == 0
        return [request.answer(0, 10) for request in requests]

    one = LLM(tmp_path, "cpu", quantize="int4")
    first, second = in_ranks(2, answers)
    assert first == second == [each.token_ids for each in one.generate(prompts, greedy(10))]


@pytest.mark.parametrize("fused", [False, True])
def test_fp8_checkpoints(tmp_path, fused):
    """The dense layer's matrices and the head are cut between blocks. Experts stay whole."""
    kept = ("embed_tokens", "mlp.gate.")
    mixed = BLOCKS | {"moe_intermediate_size": 128, "mlp_only_layers": [0], "num_hidden_layers": 2}
    save_fp8(tmp_path, "qwen3_moe", kept=kept, fused=fused, **mixed)
    checkpoint = open_checkpoint(tmp_path)
    whole = named_weights(load_decoder(checkpoint, CPU, None))
    shards = [named_weights(load_decoder(checkpoint, CPU, None, shard=Shard(r, 2))) for r in range(2)]
    for name, axis in (("head", 0), ("0.down", 1), ("1.experts_gate_up", 0), ("1.experts_down", 0)):
        for each in (name, f"{name}_scale"):
            joined = torch.cat([shard[each].float() for shard in shards], axis)
            assert torch.equal(joined, whole[each].float()), each


def test_logits_of_an_fp8_checkpoint(tmp_path):
    save_fp8(tmp_path, **BLOCKS)
    assert_one_ranks_logits(tmp_path, 2)


def test_ranks_round_activations_to_fp8_as_one_does(tmp_path, monkeypatch):
    """Their parts are whole blocks. A value may fall on the other side of a tie, so the median token is judged."""
    monkeypatch.setattr("warploom.layers.activation.prefers_fp8", lambda *_: True)
    unrounded = logits_of(save_fp8(tmp_path, **BLOCKS))
    split, whole = logits_of_ranks_and_of_one(tmp_path, 2)
    assert (split - whole).std(1).median() <= (unrounded - whole).std(1).median() / 10


@pytest.mark.parametrize(
    ("scheme", "family", "ranks", "settings"), [
        (Scheme("gptq", symmetric=False, act_order=True), "llama", 2, {"mlp_bias": True, "kept": "router"}),
        (Scheme(CT, group=64, act_order=True, scale_dtype=torch.bfloat16), "mixtral", 2, {}),
        (Scheme("awq", group=128, symmetric=False), "qwen2", 2, {"intermediate_size": 200}),
        (Scheme(CT, "mxfp4"), "qwen2", 2, {"intermediate_size": 96}),
        (Scheme(CT, "int8", "channel"), "qwen2", 2, {"kept": "router"}),
        (Scheme("gptq", "int8", 128), "qwen2", 2, {"intermediate_size": 384}),
        (Scheme("fp8", "fp8", "tensor"), "qwen2", 4, {}),
    ], ids=lambda value: str(value) if isinstance(value, Scheme) else ""
)
def test_quantized_checkpoints(tmp_path, scheme, family, ranks, settings):
    """Cuts fall inside groups, chunks of 32 and AWQ's words."""
    save_quantized(tmp_path, scheme, family, vocab_size=304, **settings)
    assert_one_ranks_logits(tmp_path, ranks)


def test_only_a_split_o_proj_is_padded(tmp_path):
    save_quantized(tmp_path, Scheme("gptq", group=128, act_order=True), head_dim=64, intermediate_size=384)
    block = load_decoder(open_checkpoint(tmp_path), CPU, None, shard=Shard(1, 2)).blocks[0]
    o, down = block.attention.o.weight, block.mlp.down.weight
    assert (down.orders, down.value.shape, down.format.group_size) == (None, (128, 192 // 2), 64)
    assert sorted(o.orders[0].tolist()) == [-1] * 32 + [*range(128)]
    assert not dequantize(o.value, o.scale)[:, o.orders[0] < 0].any()


def test_int4_rounds_as_on_one_rank(tmp_path):
    save_tiny(tmp_path, intermediate_size=128, tie_word_embeddings=True)
    assert_one_ranks_logits(tmp_path, 2, "int4")


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_a_split_row_has_a_scale_for_each_part(tmp_path, quantize):
    down = save_tiny(tmp_path).model.layers[0].mlp.down_proj.weight
    weights = named_weights(load_decoder(open_checkpoint(tmp_path), CPU, None, quantize, Shard(1, 2)))
    expected = warploom.quantize_weight(down[:, 48:], quantize)
    assert torch.equal(weights["0.down"].float(), expected.stored.float())
    assert torch.equal(weights["0.down_scale"], expected.scale)


def test_a_rank_reads_only_its_part(tmp_path):
    """What is split is only mapped, and other ranks' experts are not touched at all."""
    save_tiny(tmp_path, "mixtral")
    checkpoint, read = open_checkpoint(tmp_path), set()
    tensors = {
        name: tensor._replace(read=lambda name=name, t=tensor: read.add(name) or t.read())
        for name, tensor in checkpoint.tensors.items()
    }
    load_decoder(dataclasses.replace(checkpoint, tensors=tensors), CPU, None, shard=Shard(1, 2))
    own = ("norm", ".gate.", "experts.3.", "experts.4.", "experts.5.")
    assert read == {name for name in tensors if any(part in name for part in own)}


@pytest.mark.parametrize(
    ("save", "settings", "options", "reason"), [
        (save_tiny, {}, {"tensor_parallel": 3}, "do not divide the 4 query heads"),
        (save_tiny, SIX_HEADS, {"tensor_parallel": 3}, "neither divide the 2 KV heads nor"),
        (save_tiny, {"intermediate_size": 97}, {}, "do not divide the 97 columns of the MLP"),
        (save_tiny, {"model_type": "mixtral"}, {"tensor_parallel": 4}, "divide the 6 experts"),
        (save_tiny, {"vocab_size": 8}, {}, "leaves the last one no tokens"),
        (save_tiny, {}, {"quantize": "int4"}, "48 columns of .*down_proj.* int4 groups of 32"),
        (save_fp8, {}, {}, "32 rows of .*q_proj.* FP8 blocks of 128"),
        (save_tiny, {}, {"tensor_parallel": 0}, "tensor_parallel: expected a whole number"),
    ]
)
def test_refusals_start_no_process(tmp_path, monkeypatch, save, settings, options, reason):
    save(tmp_path, **settings)
    monkeypatch.setattr(subprocess, "Popen", None)
    with pytest.raises(InputError, match=reason):
        LLM(tmp_path, "cpu", **{"tensor_parallel": 2} | options)


@pytest.mark.parametrize("name", ["WARPLOOM_RANK_TIMEOUT", "WARPLOOM_COLLECTIVES"])
def test_bad_settings(monkeypatch, name):
    monkeypatch.setenv(name, "-1")
    with pytest.raises(InputError, match=f"{name}: expected"):
        Settings.from_environment()


def test_places(monkeypatch):
    for name, value in {"RANK": 3, "WORLD_SIZE": 4, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    assert Place.from_torchrun(4) is None
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    assert Place.from_torchrun(1) is None
    with pytest.raises(InputError, match="the 4 ranks that torchrun started, got 2"):
        Place.from_torchrun(2)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    place, gpus = Place.from_torchrun(4), [torch.device("cuda", index) for index in range(4)]
    assert place.device(gpus[2], Settings(1, "nccl")) == (gpus[3], 1)
    assert place.device(gpus[3], Settings(1, "gloo")) == (gpus[3], 2)
    with pytest.raises(DeviceError, match="2 ranks need a GPU each from cuda:3 on"):
        place.device(gpus[3], Settings(1, "nccl"))
