"""The gated delta rule at Qwen3.5's shape, against FLA and FlashInfer where vLLM is installed.

In decode, FLA's kernel also normalises q and k and computes the gates. "mixer" is the engine's form, which does that,
the convolution and the gated norm too, and writes a state after every eighth token. Its requests are spread evenly over
those eight steps. The peers keep their states transposed.
"""

import functools

import torch
from torch.nn.functional import normalize, softplus

import warploom
from benchmarks import race
from benchmarks.race import Contender
from warploom.engine.limits import STEP_POLICIES
from warploom.ops.delta_rule import delta_mixer
from warploom.ops.delta_rule.call import Deferred, Sequences

KEY_HEADS, HEADS, DIM, TAPS = 16, 32, 128, 4
REQUESTS, PROMPTS = (1, 16, 128), ((1, 2048), (1, 16384), (16, 1024))
TOLERANCE, PERIOD = 0.03, STEP_POLICIES["cuda"].state_period


def exactly(function, *arguments):
    """By the reference, on copies, since states change. The state, which comes last, is first drawn anew.

    Timed calls repeat one token, which leaves a state so near rank one that some results are only rounding errors.
    """
    arguments[-1].normal_()
    with warploom.backend("reference"):
        return function(*(each.clone() for each in arguments))


def states(contest, count):
    return torch.randn(count, HEADS, DIM, DIM, device=contest.device)


def run(contest, case, span, makers, copies, size):
    """A maker gives a function of a copy, and one that computes the same from our operators."""
    contenders = {
        name: Contender([function], copies, functools.partial(exactly, ours, *copies[0]), race.limit(size, 0))
        for name, (function, ours) in contest.prepare(case, makers).items()
    }
    contest.run(case, span, contenders, (), TOLERANCE, ours=("warploom", "mixer"))


def decode_step(contest, batch):
    randn, widths = contest.report.randn, [KEY_HEADS, KEY_HEADS, HEADS]
    qkv, a, b, z = randn(batch, sum(widths), DIM), randn(batch, HEADS), randn(batch, HEADS), randn(batch, HEADS, DIM)
    a_log, dt_bias = randn(2, HEADS).float() - 1
    slots = torch.arange(1, batch + 1, dtype=torch.int32, device=contest.device)  # FLA skips slot 0.
    q, k, v = qkv.split(widths, 1)
    inputs = [normalize(q, dim=-1), normalize(k, dim=-1), v, -a_log.exp() * softplus(a + dt_bias), b.float().sigmoid()]

    def rule(_updates, state):
        return warploom.gated_delta_rule(*(each[:, None] for each in inputs), state, slots=slots)

    grouped = [each.unflatten(1, (KEY_HEADS, -1)) for each in (v, z, a, b)]
    weights = {"conv_weight": randn(sum(widths) * DIM, TAPS), "a_log": a_log, "dt_bias": dt_bias, "norm": randn(DIM)}
    places = {"positions": slots, "conv_state": randn(batch + 1, TAPS, sum(widths) * DIM)}

    pending = (slots + PERIOD // 2 - 1) % PERIOD
    defers = (pending < PERIOD - 1).int()

    def mixer(updates, state):
        steps = {"sequences": Sequences(batch, slots=slots), "deferred": Deferred(updates, pending, defers)}
        return delta_mixer(q, k, *grouped, **weights, **places, eps=1e-6, state=state, **steps)

    def fla():
        from vllm.third_party.flash_linear_attention.ops import fused_recurrent

        out, kernel = randn(batch, 1, HEADS, DIM), fused_recurrent.fused_recurrent_gated_delta_rule_packed_decode

        def step(_updates, state):
            kernel(qkv.flatten(1), a, b, a_log, dt_bias, DIM**-0.5, state, out, slots, True)
            return out

        return step, lambda updates, state: rule(updates, state.mT.contiguous())

    size = 4 * batch * HEADS * DIM * DIM
    shape = (batch + 1, HEADS, PERIOD - 1, 2 * DIM + 1)
    copies = [
        (-0.1 * torch.rand(shape, device=contest.device), states(contest, batch + 1))
        for _ in range(contest.copies(size))
    ]
    makers = {"warploom": lambda: (rule, rule), "mixer": lambda: (mixer, mixer), "FLA": fla}
    run(contest, f"{batch} requests", "decode", makers, copies, 2 * size)


def prefill_step(contest, batch, length):
    tokens, randn = batch * length, contest.report.randn
    g, beta = -0.02 * torch.rand(tokens, HEADS, device=contest.device), randn(tokens, HEADS).float().sigmoid()
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=contest.device) * length
    options = {"output_final_state": True}

    def rule(q, k, v, state):
        return warploom.gated_delta_rule(q, k, v, g, beta, state, cu_seqlens=offsets)

    def transposed(q, k, v, state):
        return rule(q, k, v, state.mT.contiguous())

    def fla():
        from vllm.third_party.flash_linear_attention.ops.chunk import chunk_gated_delta_rule as kernel

        def step(q, k, v, state):
            return kernel(*(x[None] for x in (q, k, v, g, beta)), initial_state=state, cu_seqlens=offsets, **options)[0]

        return step, transposed

    def flashinfer():
        from flashinfer.gdn_prefill import chunk_gated_delta_rule as kernel

        decay, wide_offsets = g.exp(), offsets.long()

        def step(q, k, v, state):
            return kernel(q, k, v, decay, beta, initial_state=state, cu_seqlens=wide_offsets, **options)[0]

        return step, transposed

    def copy():
        return *normalize(randn(2, tokens, KEY_HEADS, DIM), dim=-1), randn(tokens, HEADS, DIM), states(contest, batch)

    size = 4 * tokens * (KEY_HEADS + HEADS) * DIM
    makers = {"warploom": lambda: (rule, rule), "FLA": fla, "FlashInfer": flashinfer}
    run(contest, f"{batch} x {length}", "prefill", makers, [copy() for _ in range(contest.copies(size))], size)


def decode(contest):
    for batch in REQUESTS:
        decode_step(contest, batch)
    contest.summarize()


def prefill(contest):
    for batch, length in PROMPTS:
        prefill_step(contest, batch, length)
    contest.summarize()


def main():
    race.main("delta_rule", __doc__, {"decode": decode, "prefill": prefill}, ["warploom", "mixer", "FLA", "FlashInfer"])


if __name__ == "__main__":
    main()
