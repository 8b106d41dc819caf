"""The benchmarks that race vLLM, at tiny sizes on the CPU, with stand-ins that read each peer's layout."""

import argparse
import json
import os
import statistics
import sys
import types

import pytest
import torch

import warploom
from benchmarks import delta_rule, engines, linear_quantized, moe_quantized, online, race, shapes, stream_client, timer
from benchmarks.publish.__main__ import ROOT, render
from benchmarks.side_by_side import agreement, models, schedule, schemes, vllm_settings, worker
from benchmarks.side_by_side.step_trace import covered
from warploom.layers.shard import Part
from warploom.models.checkpoints import open_checkpoint
from warploom.models.loading import load_decoder
from warploom.models.repacking import real_rows


def codes_product(x, codes, scale):
    return (x.float() @ ((codes - 8) * scale.float().repeat_interleave(128, 1)).T).bfloat16()


def marlin_gemm(x, _out, packed, _bias, scales, *_args, **_options):
    places = torch.tensor([column // 8 + column % 8 * 8 for column in range(64)])
    k, n = torch.arange(x.shape[1]), torch.arange(scales.shape[1])[:, None]
    word = n // 64 * 128 + (n % 8 * 4 + k % 8 // 2) * 4 + n % 64 // 16
    codes = packed[k // 16, word] >> 4 * (k % 2 * 4 + n % 16 // 8 * 2 + k % 16 // 8) & 15
    return codes_product(x, codes, scales.view(-1, 64)[:, places].view_as(scales).T)


def machete_mm(x, packed, _kind, b_group_scales, b_group_size, schedule):
    codes = (packed.T[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)
    return codes_product(x, codes, b_group_scales.T) * (2 if schedule == "wrong" else 1)


def cutlass_scaled_mm(x, weight, x_scale, w_scale, dtype):
    return (x.float() @ weight.float() * x_scale * w_scale).to(dtype)


@pytest.fixture
def ops(monkeypatch):
    """vLLM's dense kernels. Humming and the experts' kernel are missing."""
    ops = types.SimpleNamespace(
        marlin_gemm=marlin_gemm, machete_mm=machete_mm, machete_prepack_B=lambda words, *_: words,
        machete_supported_schedules=lambda *_: ["wrong", "right"], cutlass_scaled_mm=cutlass_scaled_mm
    )
    modules = {
        "vllm": types.SimpleNamespace(_custom_ops=ops), "vllm.config": None, "humming.layer": None,
        "vllm.scalar_type": types.SimpleNamespace(scalar_types=types.SimpleNamespace(uint4b8=None))
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return ops


@pytest.fixture
def run(monkeypatch, tmp_path, ops):
    """Runs a benchmark, and gives the rows of each file by the name of its part."""
    settings = {
        linear_quantized: {
            "LLAMA": [(256, 128)], "OTHERS": [(96, 64)], "ROWS": [1, 300], "FP8_ROWS": [1], "ODD_ROWS": [3]
        },
        moe_quantized: {"EXPERTS": 4, "HIDDEN": 256, "INNER": 128, "TOP_K": 2, "TOKENS": [3]},
        delta_rule: {"KEY_HEADS": 1, "HEADS": 2, "DIM": 16, "REQUESTS": [2], "PROMPTS": [(2, 5)]},
        race: {"_ROUNDS": 1, "_MOST_CALLS": 2},
        timer: {"COLD_BYTES": 20_000},
    }
    for module, values in settings.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)

    def run(benchmark, *options):
        common = "--device", "cpu", "--threads", str(torch.get_num_threads()), "--out", str(tmp_path)
        monkeypatch.setattr(sys, "argv", ["benchmark", *common, *options])
        with warploom.backend("reference"):
            benchmark.main()
        files = {path.stem[:-4].rpartition("_")[2]: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
        return {part: {row.pop("case"): row for row in content["rows"]} for part, content in files.items()}

    return run


def test_the_delta_rule_is_checked_and_timed_without_its_peers(run):
    parts = run(delta_rule)
    assert {*parts["decode"]["2 requests"]} == {"warploom", "warploom limit", "mixer", "mixer limit"}
    assert {*parts["prefill"]["2 x 5"]} == {"warploom", "warploom limit"}


def test_peers_that_are_right_are_raced_and_published(run, tmp_path, capsys):
    run(moe_quantized)
    parts = run(linear_quantized)
    ours = {"int4-128", *linear_quantized.FORMATS}
    assert {*parts["llama"]["1 x 256 -> 128"]} == {"Marlin", "Machete", *ours, *(f"{name} limit" for name in ours)}
    assert not any("128" in name for name in parts["others"]["3 x 96 -> 64"])
    assert parts["llama"]["best peer's time over ours, 1 to 256 rows"]["cases"] == 1
    assert "CUTLASS" in parts["fp8-llama"]["1 x 256 -> 128"]
    assert all("warploom" in parts[format]["3 tokens"] for format in moe_quantized.FORMATS)
    output = capsys.readouterr().out
    for text in ("Humming is left out", "vLLM is left out", "Machete goes on without 1 of its schedules"):
        assert text in output

    for path in list(tmp_path.iterdir()):
        path.rename(path.with_name(path.name.replace("-cpu", "-cuda")))
    page = render(tmp_path)["docs/performance.md"]
    for text in ("### Quantised weights", "### FP8 on both sides", "## Experts by format", "| Linear, int4 |"):
        assert text in page


def test_a_peer_that_is_wrong_or_raises_is_left_out(run, ops, capsys):
    ops.marlin_gemm = lambda *args, **options: 1.05 * marlin_gemm(*args, **options)
    ops.machete_mm = None
    rows = run(linear_quantized, "--parts", "llama", "--only", "int4-128", "Marlin", "Machete")["llama"]
    assert [[*row] for row in rows.values()] == [["int4-128", "int4-128 limit"]] * 2
    assert "Marlin is wrong" in capsys.readouterr().out


def test_a_wrong_result_of_ours_stops_the_run(run, monkeypatch, tmp_path):
    linear = warploom.linear
    monkeypatch.setattr(warploom, "linear", lambda *args: 1.05 * linear(*args))
    with pytest.raises(SystemExit, match="int4-128 is wrong"):
        run(linear_quantized)
    assert not any(tmp_path.iterdir())


def test_an_error_of_ours_fails_the_run_at_its_end(run, monkeypatch, tmp_path):
    monkeypatch.setattr(warploom, "linear", None)
    with pytest.raises(SystemExit, match="Warploom failed in: 1 x 256 -> 128: int4-128"):
        run(linear_quantized, "--parts", "llama", "fp8-llama")
    assert len([*tmp_path.iterdir()]) == 2


def test_warming_writes_no_results(run):
    assert not run(linear_quantized, "--warm", "--without", "Humming")


def test_an_engine_that_cannot_start_fails_alone(run, tmp_path, capsys):
    (tmp_path / "vllm.py").write_text("raise ImportError('a broken install')")
    options = "--models", "tiny", "--cases", "decode:3x16", "prefill:2x16", "--checkpoints", str(tmp_path / "models")
    with pytest.raises(SystemExit, match=r"^failed: Engine vllm tiny$"):
        run(engines, *options, "--vllm-env", f"PYTHONPATH={tmp_path}{os.pathsep}{ROOT}")
    assert "ImportError: a broken install" in capsys.readouterr().out
    rows = {row.pop("case"): row for row in json.loads((tmp_path / "engines-cpu.json").read_text())["rows"]}
    assert rows["tiny: check against reference"]["agrees"]
    assert [*rows["tiny: decode 3 x 16"]] == [*rows["tiny: prefill 2 x 16"]] == ["warploom"]


def test_a_server_streams_a_word_for_each_token_of_a_random_checkpoint(monkeypatch, tmp_path):
    monkeypatch.setattr(online, "PROMPTS", (16, 0.5, 4, 256))
    monkeypatch.setattr(online, "ANSWERS", (8, 0.5, 2, 16))
    model, options = models.MODELS["tiny"], argparse.Namespace(checkpoints=tmp_path, logs=None)
    models.write(model, tmp_path, "cpu")
    server = online.Server("warploom", "tiny", model, options, "cpu", None)
    bodies, _ = online.workload(4, 1)
    try:
        server.start(is_warm=False)
        streams = stream_client.stream_all(server.port, bodies)
        with pytest.raises(RuntimeError, match=r"a stream was lost.*model_not_found"):
            stream_client.stream_all(server.port, [bodies[0] | {"model": "another"}])
    finally:
        server.stop()
    assert [len("".join(stream.texts).split()) for stream in streams] == [body["max_tokens"] for body in bodies]


def test_a_gptq_checkpoint_and_its_first_layers_load_with_weights_of_a_sensible_size(tmp_path):
    model = models.Model("gptq", shapes.TINY, 0.1, scheme=schemes.GPTQ)
    models.write(model, tmp_path, "cpu")
    for each in (model, model.shallow()):
        weight = open_checkpoint(tmp_path / each.checkpoint, None).tensors["model.layers.1.mlp.down_proj.weight"]
        assert (weight.encoding.name, weight.encoding.group_size,
                weight.encoding.zero().unique().item()) == ("int4", 128, 8)
        codes = weight.encoding.unpack(weight.read(), slice(0, 128), torch.device("cpu"))
        values = (codes - 8.0) * weight.encoding.scale().repeat_interleave(128, 1) * 256**0.5
        assert (float(values.mean()), float(values.std())) == pytest.approx((0, 1), abs=0.03)
        assert warploom.LLM(tmp_path / each.checkpoint, "cpu").max_context > 32_768


@pytest.mark.parametrize(
    ("name", "sizes", "stored"), [
        ("gpt-oss", {"num_local_experts": 4, "num_key_value_heads": 1}, "experts.gate_up_proj_blocks"),
        ("deepseek", {"n_routed_experts": 16, "moe_intermediate_size": 128}, "experts.15.up_proj.weight_scale_inv"),
    ]
)
def test_experts_are_stored_as_released_with_weights_of_a_sensible_size(tmp_path, name, sizes, stored):
    model = models.MODELS[name].shallow()
    narrow = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    model.shape.update(narrow | {"num_key_value_heads": 2} | sizes)
    models.write(model, tmp_path, "cpu")
    path = tmp_path / model.checkpoint
    assert f"model.layers.1.mlp.{stored}" in (path / "model.safetensors.index.json").read_text()
    checkpoint = open_checkpoint(path, None)
    load_decoder(checkpoint, torch.device("cpu"), None)
    weight = next(each for key, each in checkpoint.tensors.items() if "experts" in key and each.encoding)
    values = torch.cat([*real_rows(weight, Part(weight.shape), torch.device("cpu"))]).float() * 128**0.5
    assert (float(values.mean()), float(values.std())) == pytest.approx((0, 1), abs=0.25)


def test_vllm_gets_the_variants_that_suit_a_model_and_pages_for_its_states():
    options = argparse.Namespace(models=engines.FAMILIES, cases=None, untuned=None, engines=vllm_settings.PEERS)
    jobs = engines.jobs(options, types.SimpleNamespace(device="cuda"))
    assert [job.engine for job in jobs[1::2]] == ["vllm-replayssm", "vllm-humming", "vllm-deepgemm"]
    # As vLLM lays out Qwen3.5 with ReplaySSM: a request has four pages of 640 tokens in 8 layers, and one is spare.
    assert jobs[1].vllm_options()["kv_cache_memory_bytes"] >= (128 * 4 + 1) * 640 * 8 * 4096


def test_the_plugin_races_only_if_named_and_is_never_published_as_a_peer(tmp_path):
    schedule.add_options(parser := argparse.ArgumentParser())
    usual, named = parser.parse_args([]), parser.parse_args(["--engines", "warploom", "vllm-plugin"])
    assert not vllm_settings.PLUGINS.keys() & usual.engines
    assert schedule.report_name("engines", usual) == "engines"
    rows = {"8b: decode 4 x 256": {"warploom": 2, "vllm": 1}, "8b: check against vllm": {"agrees": 1}}
    rows |= {
        "8b: prefill 1 x 64": {"vllm-plugin": 3, "vllm": 2}, "8b: check of vllm-plugin against vllm": {"agrees": 1}
    }
    rows["8b: decode 4 x 256"] |= {"vllm-plugin, device": 1, "vllm, device": 2}
    page = published(tmp_path, schedule.report_name("engines", named), rows)["docs/performance.md"]
    assert "| decode 4 x 256 | **0.50** |\n| prefill 1 x 64 | 1.50 |" in page
    assert "### Against vLLM" not in page


def test_the_plugin_is_checked_against_stock_vllm():
    rows, right, wrong = {}, [([0], [dict.fromkeys(range(20), -3.0)])], [([0], [dict.fromkeys(range(20), -4.0)])]
    scores = engines.Scores("tiny", types.SimpleNamespace(add=rows.__setitem__))
    assert scores.add_answers("vllm-plugin", wrong) == scores.add_answers("warploom", right) == []
    assert not scores.has_peer
    assert scores.add_answers("vllm", right) == ["vllm-plugin"]
    assert [*rows] == ["tiny: check against vllm", "tiny: check of vllm-plugin against vllm"]


def test_answers_are_compared_until_they_part():
    best, others = {token: -token / 10 for token in range(20)}, dict.fromkeys(range(20, 40), -1.0)
    near = {token: value + 0.05 for token, value in best.items()}
    ours = [([0, 0, 0], [best] * 3)]
    parting = agreement.compare(ours, [([0, 1, 20], [near, near, others])], 0.1)
    assert parting == pytest.approx({"positions": 2, "shared": 1, "tolerance": 0.1, "error": 0.05, "agrees": True})
    assert not agreement.compare(ours, [([0, 0, 0], [near] * 3)], 0.04)["agrees"]
    assert not agreement.compare(ours, [([20, 20, 20], [others] * 3)], 0.1)["agrees"]


class Stepper:
    """Its last prompt takes 10 slow steps, and its clock is made up."""
    def submit(self, prompts, tokens):
        self.steps, self.now, self.tokens, self.is_cancelled = 0, 0, tokens, False

    def advance(self):
        self.steps += 1
        self.now += 50 if self.steps <= 10 else 3
        return max(self.steps - 9, 0), self.steps >= self.tokens

    def cancel(self):
        self.is_cancelled = True


def test_only_steps_of_the_full_batch_are_timed(monkeypatch):
    engine = Stepper()
    monkeypatch.setattr(worker, "time", types.SimpleNamespace(perf_counter=lambda: engine.now, sleep=lambda _: None))
    assert worker.step_seconds(engine, [], 200, 64) == worker.step_seconds(engine, [], 40, 64) == 3
    for tokens, message in ((20, "full for only 7 steps"), (8, "ended before the batch was full")):
        with pytest.raises(RuntimeError, match=message):
            worker.step_seconds(engine, [], tokens, 64)
        assert engine.is_cancelled


def test_kernels_that_overlap_count_once():
    assert covered([(20, 25), (0, 10), (2, 4), (8, 12)]) == 17


def test_engines_that_do_not_fit_together_start_in_groups():
    ours, theirs, more = (types.SimpleNamespace(is_ours=size == 1, memory=size) for size in (1, 4, 5))
    assert schedule.plan([ours, theirs, more], 10) == [[ours, theirs, more]]
    assert schedule.plan([ours, theirs, more], 9) == [[theirs, more], [ours]]
    assert schedule.plan([ours, theirs, more], 6) == [[theirs], [more], [ours]]


def test_a_chunk_has_the_time_of_the_read_that_completed_it():
    events = [json.dumps({"choices": [{"text": text}]}) for text in ("one", " two")]
    events += [json.dumps({"choices": [], "usage": {"completion_tokens": 2}}), "[DONE]"]
    body = "".join(f"data: {event}\n\n" for event in events)
    chunks = "".join(f"{len(part):x}\r\n{part}\r\n" for part in (body[:20], body[20:], ""))
    raw = f"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n{chunks}"
    cut = raw.index("\n\n") + 1
    reads = [(1, raw[:cut]), (2, raw[cut]), (3, raw[cut + 1:])]
    stream = stream_client.checked({"max_tokens": 2}, 0, (0, reads))
    assert (stream.times, stream.texts) == ([2, 3], ["one", " two"])
    with pytest.raises(RuntimeError, match="cut short"):
        stream_client.checked({"max_tokens": 3}, 0, (0, reads))
    with pytest.raises(RuntimeError, match="lost"):
        stream_client.checked({"max_tokens": 2}, 0, (0, reads[:2]))


def test_a_workload_is_repeatable_and_has_its_means():
    bodies, arrivals = online.workload(20, 4)
    assert (bodies, arrivals) == online.workload(20, 4)
    assert len(arrivals) == 80
    assert statistics.mean(len(body["prompt"].split()) for body in bodies) == pytest.approx(512, rel=0.03)
    assert statistics.mean(body["max_tokens"] for body in bodies) == pytest.approx(128, rel=0.03)


@pytest.mark.parametrize(("gap", "backlog", "holds"), [(0.02, 0, True), (0.03, 0, False), (0.02, 0.2, False)])
def test_a_load_is_held_with_short_gaps_and_a_steady_queue(gap, backlog, holds):
    times = {due / 10: [due / 10 * (1 + backlog) + gap * step for step in range(1, 21)] for due in range(40)}
    found = online.figures([stream_client.Stream(due, due, at[-1], at, [" a b"] * 20) for due, at in times.items()], 4)
    assert (found["holds"], found["queue grows"]) == (holds, backlog > 0)
    assert (found["gap p99"], found["tokens a second"]) == pytest.approx((1e3 * gap, 400 / (1 + backlog)), rel=0.02)


@pytest.mark.parametrize(
    ("limit", "tried", "result"), [
        (47, [20, 40, 60, 80, 50, 45], (45, 50)),
        (3, [20, 40, 60, 80, 10, 5], (0, 5)),
    ]
)
def test_a_sweep_stops_at_saturation_and_narrows_down_the_crossing(limit, tried, result):
    loads = []

    def measure(load):
        loads.append(load)
        return {"holds": load < limit, "queue grows": load > 70}

    assert online.sweep(measure, [20, 40, 60, 80, 100], 2) == result
    assert loads == tried


def published(folder, name, rows):
    content = {"unit": "", "hardware": "NVIDIA H200", "versions": {}}
    content["rows"] = [{"case": case, **row} for case, row in rows.items()]
    (folder / f"{name}-cuda.json").write_text(json.dumps(content))
    return render(folder)


def test_the_smaller_lead_is_published_and_only_for_engines_that_agree(tmp_path):
    speeds = {"warploom": 2000, "vllm": 1000, "vllm-humming": 9000, "warploom, device": 2000, "vllm, device": 2500}
    rows = {f"{model}: decode 4 x 256": speeds for model in ("8b-gptq", "moe")}
    for case, agrees in (("8b-gptq: check against vllm", 1), ("8b-gptq: check against vllm-humming", 0),
                         ("moe: check against vllm", 0)):
        rows[case] = {"agrees": agrees, "error": 0.02, "tolerance": 0.1}
    files = published(tmp_path, "engines", rows)
    page = files["docs/performance.md"]
    assert page.count("| decode 4 x 256 | 2,000 / 1,000 | 2.00 / 4.00 | 2.00 / 1.60 | **0.80** |") == 1
    assert "| Engine, 8B, GPTQ int4 | H200 | vLLM | decode 4 x 256 (**0.80**) |" in page
    assert "did not run: 16 layers of Qwen3-30B-A3B." in page
    assert "docs/plots/online.svg" not in files


def test_families_are_published_from_a_file_of_their_own(tmp_path):
    check = {"agrees": 1, "error": 0.1, "tolerance": 0.3}
    rows = {f"deepseek: check against {peer}": check for peer in ("vllm", "vllm-deepgemm")}
    rows["deepseek: prefill 16 x 1024"] = {"warploom": 3000, "vllm": 1000, "vllm-deepgemm": 2000}
    files = published(tmp_path, "engines_families", rows)
    assert "DeepSeek-V3, FP8 | H200 | 1.50 times the speed of vLLM" in files["README.md"]
    assert "the better of those settings and DeepGEMM" in files["docs/performance.md"]


def test_latencies_are_published_even_from_a_run_that_was_cut_off(tmp_path):
    figures = {"tokens a second": 5000, "tokens a chunk": 1, "TTFT p50": 20, "TTFT p99": 90, "gap p50": 0, "gap p99": 9}
    rows = {}
    for server, load in (("warploom", 60), ("vllm-1024", 40), ("vllm-512", 20)):
        rows[f"8b-fp8, {server}: start"] = {"seconds": 1}
        rows[f"8b-fp8, {server}: {load} requests a second"] = {"load": load, "holds": 1, "queue grows": 0, **figures}
        rows[f"8b-fp8, {server}: load held"] = {"load": load, "next tried": load + 5}
    rows.popitem()
    files = published(tmp_path, "online", rows)
    for text in ("Warploom holds 60 requests a second, and fails at 65", "| Server | H200 | vLLM | 1 | 1.50 |",
                 "| 20 | 5,000 | 20.0 / 90.0 | 0.00 / 9.00 | 1.00 | yes |"):
        assert text in files["docs/performance.md"]
    assert files["docs/plots/online.svg"].count("<polyline") == 12
