"""The gated delta rule, and the mixer round it."""

import pytest
import torch

import warploom
from tests.ops import delta_cases
from tests.ops.delta_cases import assert_matches_float64
from tests.ops.harness import Target, assert_close, assert_same, in_float64, targets, traced
from warploom.ops.delta_rule import delta_mixer
from warploom.ops.delta_rule.call import Deferred, Sequences
from warploom.runtime.graph import Graph

KERNELS = ("cpu", "portable")
RULES = {
    "none": ([], {}),
    "no_tokens": ((2, 0), {}),
    "decode": ((3, 1), {"heads": (2, 4), "dims": (128, 128)}),
    "dense": ((2, 65), {"slots": False}),
    "packed": ([63, 0, 1, 129, 4, 5, 64], {}),
    "odd_dims": ([70, 2], {"heads": (1, 1), "dims": (5, 67)}),
    "widest": ([9, 1], {"heads": (1, 1), "dims": (256, 256)}),
    "forgetful": ([70], {"decay": 40.0}),
    "alike_keys": ([128], {"heads": (1, 1), "dims": (128, 128), "alike": 1.0}),
}
MIXERS = {
    "one_request": (1, {"heads": (1, 2), "dims": (128, 128)}),
    "many_requests": (4, {"dims": (16, 64)}),
    "odd_decode": (3, {"heads": (1, 3), "dims": (5, 35), "taps": 3}),
    "prefill": ([130, 2, 1, 17], {"heads": (1, 2)}),
    "odd_prefill": ([1, 64, 5], {"heads": (2, 2), "dims": (5, 35), "taps": 3}),
}


def fastest(device):
    return Target("portable" if device == "cuda" else "cpu", device, torch.bfloat16)


def test_the_reference_is_transformers_own():
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    t = Target("reference", "cpu", torch.float32)
    kwargs = delta_cases.rule(t, (2, 9), heads=(2, 4), slots=False)
    q, k = (kwargs[name].repeat_interleave(2, 2) for name in "qk")
    rest = {"g": kwargs["g"], "beta": kwargs["beta"], "initial_state": kwargs["state"].clone()}
    expected, state = torch_recurrent_gated_delta_rule(q, k, kwargs["v"], **rest, output_final_state=True)
    assert_close(t(warploom.gated_delta_rule, **kwargs), expected)
    assert_close(kwargs["state"], state)


@targets(torch.bfloat16, backends=KERNELS)
@pytest.mark.parametrize("name", RULES)
def test_the_rule_matches_the_reference(name, target):
    lengths, options = RULES[name]
    assert_matches_float64(target, warploom.gated_delta_rule, delta_cases.rule(target, lengths, **options))


@targets(torch.bfloat16, torch.float16, backends=("hopper",))
@pytest.mark.parametrize(
    ("lengths", "options"), [
        ([63, 0, 1, 129, 4, 5, 64, 700], {"heads": (1, 3)}), ((2, 65), {"slots": False}),
        ([70] * 20, {"heads": (2, 4)}), ([70], {"decay": 40.0}), ([128], {"alike": 1.0})
    ], ids=["packed", "dense", "many", "forgetful", "alike_keys"]
)
def test_hopper_s_chunks(lengths, options, target):
    assert_matches_float64(
        target, warploom.gated_delta_rule, delta_cases.rule(target, lengths, dims=(128, 128), **options)
    )


@targets(torch.bfloat16, backends=("hopper",))
@pytest.mark.parametrize("lengths", [[130, 2, 1, 17], [200, 9] * 10, 40, 220], ids=["few", "many", "decode", "waves"])
def test_the_mixer_at_full_width_with_padding_and_checkpoints(lengths, target):
    assert_matches_float64(target, delta_mixer, delta_cases.mixer(target, lengths, dims=(128, 128)))


@targets(torch.bfloat16, backends=("reference", "portable", "hopper"))
@pytest.mark.parametrize("requests", [1, 3, pytest.param(420, marks=pytest.mark.hopper)])
def test_deferring_the_writes_of_states_changes_no_result(requests, target):
    """Rows defer for different counts of steps. A packed step then writes all."""
    dims, rows = (128, 128) if target.backend == "hopper" else (16, 40), torch.arange(requests)
    steps = [delta_cases.mixer(target, requests - 1, (1, 2), dims) for _ in range(6)]
    plain, eager = ({name: steps[0][name].clone() for name in ("state", "conv_state")} for _ in range(2))
    updates, pending = target.nan(len(plain["state"]), 2, 3, sum(dims) + 1, dtype=torch.float32), rows * 0
    for number, step in enumerate(steps):
        is_last, defers = number == len(steps) - 1, (number + rows) % 4 != 3
        sequences = Sequences(requests, slots=target.tensor(rows + 1), sources=target.tensor(rows + 1))
        step["sequences"] = sequences._replace(cu_seqlens=target.tensor(range(requests + 1))) if is_last else sequences
        step["a_log"] -= 2  # So that old updates still count.
        deferred, before = Deferred(updates, target.tensor(pending), target.tensor(defers)), plain["state"].clone()
        actual = target(delta_mixer, **step | plain, deferred=deferred)
        assert_close(actual, target(delta_mixer, **step | eager))
        for slot, waits in enumerate(defers & (not is_last), 1):
            torch.testing.assert_close(plain["state"][slot], (before if waits else eager["state"])[slot])
        pending = (pending + 1) * defers


@targets(torch.bfloat16, backends=("portable", "hopper"))
def test_chunks_stay_stable_where_keys_repeat_and_nothing_decays(target):
    """The worst case of a chunk's system. Each output is a small difference of large sums, whose rounding shows."""
    kwargs = delta_cases.rule(target, [128], (1, 1), (128, 128), slots=False, decay=0.0, alike=3.0)
    exact, unit = in_float64(kwargs), torch.finfo(target.dtype).eps
    out = target(warploom.gated_delta_rule, **kwargs)
    delta_cases.assert_close_in_rows(out, warploom.gated_delta_rule(**exact), 3 * unit)
    delta_cases.assert_close_in_rows(kwargs["state"], exact["state"], unit)


@targets(torch.float16, torch.float32, backends=("portable",))
def test_the_other_dtypes(target):
    assert_matches_float64(target, warploom.gated_delta_rule, delta_cases.rule(target, [70, 1], (1, 1)))
    for lengths in (2, [66, 1]):
        assert_matches_float64(target, delta_mixer, delta_cases.mixer(target, lengths, (1, 1)))


@targets(torch.bfloat16, backends=KERNELS)
@pytest.mark.parametrize("name", MIXERS)
def test_the_mixer_matches_the_reference(name, target):
    lengths, options = MIXERS[name]
    target = target._replace(dtype=torch.float32) if target.backend == "cpu" else target  # One code for all dtypes.
    assert_matches_float64(target, delta_mixer, delta_cases.mixer(target, lengths, **options))


@targets(torch.bfloat16, backends=KERNELS)
def test_sequences_with_sources_and_no_slots_leave_the_states_alone(target):
    target = target._replace(dtype=torch.float32) if target.backend == "cpu" else target
    kwargs = delta_cases.drafts(target)
    before = [kwargs[name].clone() for name in ("state", "conv_state")]
    assert_matches_float64(target, delta_mixer, kwargs)
    assert_same((kwargs["state"], kwargs["conv_state"]), tuple(before))


@targets(torch.bfloat16)
def test_a_skipped_sequence_gives_zeros_and_spoils_nothing(target):
    kwargs = delta_cases.rule(target, [70, 9, 1], (1, 1))
    kwargs["slots"][::2], kwargs["v"][:70], kwargs["k"][79:] = -1, torch.nan, torch.nan
    before = kwargs["state"].clone()
    out = target(warploom.gated_delta_rule, **kwargs)
    assert out.flatten(1).any(1).tolist() == [False] * 70 + [True] * 9 + [False]
    assert out.isfinite().all()
    assert (kwargs["state"] != before).flatten(1).any(1).nonzero().flatten().tolist() == [kwargs["slots"][1]]


@targets(torch.bfloat16, backends=KERNELS)
def test_states_of_over_two_billion_elements(target):
    kwargs = delta_cases.rule(target, [9, 1])
    small, slots = kwargs["state"], kwargs["slots"]
    large = torch.empty((2**31 // small[0].numel() + len(small), *small.shape[1:]), device=target.device)
    large[-len(small):] = small
    far = kwargs | {"state": large, "slots": slots + (len(large) - len(small))}
    assert_same(target(warploom.gated_delta_rule, **far), target(warploom.gated_delta_rule, **kwargs))
    assert_same(large[-len(small):], small)


def test_a_graph_follows_lengths_and_slots_that_change_in_place(device):
    t = fastest(device)
    kwargs = delta_cases.rule(t, [70, 70, 70])
    graph = Graph(lambda: warploom.gated_delta_rule(**kwargs), torch.device(device))
    kwargs["cu_seqlens"].copy_(t.tensor([0, 1, 1, 210])), kwargs["slots"].copy_(t.tensor([4, 0, 2]))
    state = kwargs["state"].clone()
    assert_same(graph.replay(), warploom.gated_delta_rule(**kwargs | {"state": state}))
    assert_same(kwargs["state"], state)


def test_one_trace_serves_any_lengths(device):
    t, compiled = fastest(device), traced(warploom.gated_delta_rule, device)
    for lengths, stance in (([70, 9, 3, 1, 1, 1, 1], "default"), ([1, 130, 2, 2, 7, 7, 7, 7], "fail_on_recompile")):
        kwargs = {name: tensor.contiguous() for name, tensor in delta_cases.rule(t, lengths).items()}
        state = kwargs["state"].clone()
        with torch.compiler.set_stance(stance):
            assert_same(compiled(**kwargs), warploom.gated_delta_rule(**kwargs | {"state": state}))
        assert_same(kwargs["state"], state)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[70, 1], (3, 1), (1, 70)], ids=str)
def test_repeated_calls_run_from_a_plan_without_waiting(lengths, replays, no_waiting):
    kwargs = delta_cases.rule(fastest("cuda"), lengths)
    calls = [kwargs | {"state": kwargs["state"].clone()} for _ in range(4)]
    first = warploom.gated_delta_rule(**calls[0])
    with no_waiting():
        last = [warploom.gated_delta_rule(**call) for call in calls[1:]][-1]
    assert replays
    assert_same((last, calls[-1]["state"]), (first, calls[0]["state"]))


@pytest.mark.parametrize(
    ("name", "change", "message"), [
        ("k", lambda k: k[..., 1:], r"k: expected shape \[7, 2, 32\]"),
        ("v", lambda v: v[:, :3], "v: expected a multiple of q's 2 heads, got 3"),
        ("g", lambda g: g.half(), "g: expected torch.bfloat16 or torch.float32"),
        ("state", lambda state: state.bfloat16(), "state: expected torch.float32"),
        ("state", lambda state: state.mT, r"state: expected shape \[slots, 4, 32, 16\]"),
        ("slots", lambda _: None, r"state: expected shape \[2, 4, 32, 16\]"),
        ("slots", lambda slots: slots + 4, "slots: expected values from -1 to 3"),
        ("slots", torch.ones_like, "slots: expected each slot once, got 1 again"),
        ("cu_seqlens", lambda _: None, r"q: expected shape \[batch, length, key_heads, key_dim\]"),
        ("cu_seqlens", lambda offsets: offsets.flip(0), "cu_seqlens: expected offsets that rise from 0"),
        ("cu_seqlens", lambda offsets: offsets.clamp(max=6), "cu_seqlens: expected offsets that end at 7, got 6"),
        ("scale", lambda _: -1.0, "scale: expected a positive number"),
    ]
)
def test_bad_arguments_are_named(name, change, message):
    kwargs = delta_cases.rule(fastest("cpu"), [3, 4], (2, 4))
    with pytest.raises(warploom.InputError, match=message):
        warploom.gated_delta_rule(**kwargs | {name: change(kwargs.get(name))})
