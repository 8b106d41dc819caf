"""The delta rule in Triton: which kernels a call launches."""

from warploom.ops.delta_rule.call import Mixer, Rule
from warploom.ops.delta_rule.select import RECURRENT_TOKENS
from warploom.ops.delta_rule.triton.conv import convolve
from warploom.ops.delta_rule.triton.decode import decode
from warploom.ops.delta_rule.triton.gated_norm import gated_norm
from warploom.ops.delta_rule.triton.recurrent import recur
from warploom.ops.delta_rule.triton.scan import scan
from warploom.ops.delta_rule.triton.solve import solve
from warploom.runtime.checks import HALVES
from warploom.runtime.gpu_kernel import dtypes_of, run_config


def gated_delta_rule(call: Rule) -> None:
    """Packed lengths are on the device, so there each kernel picks the sequences that are its own."""
    if call.q.dtype not in HALVES:  # Tensor cores would round it.
        recur(call, len(call.q))
        return

    def launch(in_chunks: bool) -> None:
        if in_chunks:
            scan(call, solve(call))
        else:
            recur(call, RECURRENT_TOKENS)

    if call.cu_seqlens is None and call.counts is None:
        form = call.q.device, call.q.shape[1], call.state.shape[1:], dtypes_of(call.q, call.g, call.beta, call.slots)
        run_config(launch, call.length > RECURRENT_TOKENS, (False, True), (gated_delta_rule, *form))
    else:
        launch(False)
        launch(True)


def delta_mixer(call: Mixer) -> None:
    if call.cu_seqlens is None and call.length == 1:
        decode(call)
    else:
        convolve(call, rule := call.rule())
        gated_delta_rule(rule)
        gated_norm(call)
