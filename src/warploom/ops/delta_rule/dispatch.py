"""The delta rule on a GPU: which kernels a call launches."""

from warploom.ops.delta_rule import sm90_scan, sm90_solve
from warploom.ops.delta_rule.call import Deferred, Mixer, Rule
from warploom.ops.delta_rule.select import RECURRENT_TOKENS, Sm90Chunks, sm90_chunks
from warploom.ops.delta_rule.triton.conv import convolve
from warploom.ops.delta_rule.triton.decode import decode
from warploom.ops.delta_rule.triton.gated_norm import gated_norm
from warploom.ops.delta_rule.triton.recurrent import recur
from warploom.ops.delta_rule.triton.scan import scan
from warploom.ops.delta_rule.triton.solve import solve
from warploom.runtime import modes
from warploom.runtime.checks import HALVES
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import dtypes_of, run_config


def gated_delta_rule(call: Rule, sm90: bool, deferred: Deferred | None = None) -> None:
    """Packed lengths are on the device, so there each kernel picks the sequences that are its own."""
    has_drafts = modes.verifying.get() or not call.sequences.writes  # They are short, and may have pending updates.
    if has_drafts or call.q.dtype not in HALVES:  # Tensor cores would round float32.
        recur(call, len(call.q), sm90, deferred)
        return

    def launch(config: Sm90Chunks | str) -> None:
        if isinstance(config, Sm90Chunks):
            sm90_scan.scan(call, sm90_solve.solve(call, config.together), config.consumers)
        elif config == "chunks":
            scan(call, solve(call))
        else:
            recur(call, RECURRENT_TOKENS, sm90, deferred)

    on_hopper = sm90_chunks(call, gpu(call.q.device)) if sm90 else []
    chunked: list[Sm90Chunks | str] = [*on_hopper] or ["chunks"]
    is_packed = call.cu_seqlens is not None or call.counts is not None
    if is_packed:
        launch("tokens")
    dtypes = dtypes_of(call.q, call.g, call.beta, *call.sequences[2:])
    key = __name__, sm90, call.q.device, call.q.shape[1], call.state.shape[1:], dtypes, bool(on_hopper), bool(deferred)
    run_config(
        launch, chunked[0] if is_packed or call.length > RECURRENT_TOKENS else "tokens", ["tokens", *chunked], key
    )


def delta_mixer(call: Mixer, sm90: bool) -> None:
    if call.decodes:
        decode(call, sm90)
    else:
        convolve(call, rule := call.rule())
        gated_delta_rule(rule, sm90, call.deferred)
        gated_norm(call)
