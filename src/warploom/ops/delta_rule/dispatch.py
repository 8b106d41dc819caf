"""The delta rule on a GPU: which kernels a call launches."""

from warploom.ops.delta_rule import sm90_scan, sm90_solve
from warploom.ops.delta_rule.call import Mixer, Rule
from warploom.ops.delta_rule.select import RECURRENT_TOKENS, sm90_consumers
from warploom.ops.delta_rule.triton.conv import convolve
from warploom.ops.delta_rule.triton.decode import decode
from warploom.ops.delta_rule.triton.gated_norm import gated_norm
from warploom.ops.delta_rule.triton.recurrent import recur
from warploom.ops.delta_rule.triton.scan import scan
from warploom.ops.delta_rule.triton.solve import solve
from warploom.runtime.checks import HALVES
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import dtypes_of, run_config


def gated_delta_rule(call: Rule, sm90: bool) -> None:
    """Packed lengths are on the device, so there each kernel picks the sequences that are its own."""
    if call.q.dtype not in HALVES:  # Tensor cores would round it.
        recur(call, len(call.q))
        return

    def launch(config: int | None) -> None:
        """None is a token at a time. The rest are `sm90_consumers`."""
        if config is None:
            recur(call, RECURRENT_TOKENS)
        elif config:
            sm90_scan.scan(call, sm90_solve.solve(call), config)
        else:
            scan(call, solve(call))

    chunks, is_packed = sm90 and sm90_consumers(
        call, gpu(call.q.device)
    ), call.cu_seqlens is not None or call.counts is not None
    if is_packed:
        launch(None)
    dtypes = dtypes_of(call.q, call.g, call.beta, *call.sequences[2:])
    key = __name__, call.q.device, call.q.shape[1], call.state.shape[1:], dtypes, bool(chunks)
    run_config(
        launch, chunks if is_packed or call.length > RECURRENT_TOKENS else None, (None, 1, 2) if chunks else (None, 0),
        key
    )


def delta_mixer(call: Mixer, sm90: bool) -> None:
    if call.cu_seqlens is None and call.length == 1:
        decode(call)
    else:
        convolve(call, rule := call.rule())
        gated_delta_rule(rule, sm90)
        gated_norm(call)
