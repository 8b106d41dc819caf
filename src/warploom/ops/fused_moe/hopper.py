"""`fused_moe` on Hopper's grouped product."""

from typing import Any

from warploom.ops.fused_moe.call import Call
from warploom.ops.fused_moe.pipeline import run_stages
from warploom.ops.grouped_gemm.hopper import declines_weight, declines_x, multiply


def declines(*args: Any) -> str | None:
    call = Call(*args)
    return (
        declines_x(call.x, call.gate_up, call.topk_ids.numel())
        or declines_weight(call.gate_up, call.gate_up_scale)
        or declines_weight(call.down, call.down_scale)
    )


def run(*args: Any) -> None:
    run_stages(Call(*args), multiply)
