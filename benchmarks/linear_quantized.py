"""`linear` over quantised weights, against vLLM's kernels where vLLM is installed. Needs a GPU.

Under a bf16 x, "int4-128" and its peers multiply the same real weights, and our other formats run beside them. In the
FP8 parts x is FP8 too, with a scale for each row. CUTLASS keeps sums in the tensor cores' narrow accumulator, as we do
with `fast_accum`.
"""

import functools

import torch

import warploom
from benchmarks import race, vllm_kernels
from benchmarks.race import Contender
from warploom.quant import QuantizedWeight
from warploom.quant.formats import dequantize, format_named, pack_nibbles

# Depth and columns.
LLAMA = [(4096, 4096), (4096, 6144), (14336, 4096), (4096, 28672)]  # Llama-3.1-8B.
OTHERS = [
    *[(3584, 4608), (3584, 37888), (18944, 3584)],  # Qwen2.5-7B.
    *[(5120, 6144), (14336, 5120)],  # Mistral-Nemo.
    (2880, 5120),  # gpt-oss, which groups of 128 do not divide.
]
ROWS, FP8_ROWS = [1, 4, 16, 32, 64, 128, 256, 2048], [1, 16, 64, 128, 256, 2048]
ODD_ROWS = [3, 11, 23, 50, 100, 200, 777]

RACED = "int4-128"
INT4_PEERS = {"Marlin": vllm_kernels.marlin, "Machete": vllm_kernels.machete, "Humming": vllm_kernels.humming}
FORMATS = {  # Name, group size and zero points.
    "int4-128-zero": ("int4", 128, True), "int4-32": ("int4", 32, False), "mxfp4": ("mxfp4", None, False),
    "int8": ("int8", None, False), "fp8": ("fp8", None, False)
}


def size_of(*tensors):
    return sum(tensor.nbytes for tensor in tensors)


def ours(*weight):
    def call(x, stored, scale):
        return warploom.linear(x, QuantizedWeight(stored, scale))

    return [call], lambda: tuple(tensor.clone() for tensor in weight)


def ours_in_fp8(*weight, fast_accum=False):
    def call(x, x_scale, stored, scale):
        return warploom.linear(x, stored, x_scale=x_scale, w_scale=scale, fast_accum=fast_accum)

    return [call], lambda: tuple(tensor.clone() for tensor in weight)


def entrant(contest, kernel, weight, real, size):
    """All of a `Contender` but its limit, and its bytes. `real` gives the weight's real values."""
    functions, make = kernel(*weight)

    def exact(x, x_scale=1.0):
        return (x.float() * x_scale) @ real().T

    return functions, [make() for _ in range(contest.copies(size))], exact, size


def symmetric_int4(contest, depth, columns):
    """What makes the entrant of each kernel for groups of 128."""
    codes = torch.randint(16, (columns, depth), dtype=torch.uint8, device=contest.device)
    scale = ((0.5 + torch.rand(columns, depth // 128, device=contest.device)) / 100).bfloat16()
    weight = pack_nibbles(codes), torch.stack([scale, -8 * scale], -1)

    @functools.cache
    def real():
        return ((codes.float() - 8).unflatten(1, (-1, 128)) * scale[..., None]).flatten(1)

    makers = {RACED: functools.partial(entrant, contest, ours, weight, real, size_of(*weight))}
    for name, kernel in INT4_PEERS.items():
        makers[name] = functools.partial(entrant, contest, kernel, (codes, scale), real, size_of(weight[0], scale))
    return makers


def rounded(contest, kernel, weight, name, group_size=None, zero_points=False):
    packed = warploom.quantize_weight(weight, name, group_size=group_size, zero_points=zero_points)
    return entrant(contest, kernel, packed, functools.cache(lambda: dequantize(*packed)), size_of(*packed))


def uneven(contest, rows, depth):
    """Rows differ in size, so that a misplaced scale shows."""
    return contest.report.randn(rows, depth) * (0.5 + torch.rand(rows, 1, device=contest.device)).bfloat16()


def run(contest, entrants, inputs, columns, rate, tolerance, raced):
    rows, depth = inputs[0].shape
    contenders = {
        name: Contender(*rest, race.limit(size, 2 * rows * depth * columns, rate))
        for name, (*rest, size) in entrants.items()
    }
    span = "1 to 256 rows" if rows <= 256 else f"{rows:,} rows"
    contest.run(f"{rows} x {depth} -> {columns}", span, contenders, inputs, tolerance, raced)


def under_bf16(shapes, row_counts, contest):
    for depth, columns in shapes:
        weight = uneven(contest, columns, depth) / 50
        makers = symmetric_int4(contest, depth, columns) if depth % 128 == 0 else {}
        for name, format in FORMATS.items():
            if format_named("format", *format).fits(depth):
                makers[name] = functools.partial(rounded, contest, ours, weight, *format)
        entrants = contest.prepare(f"{depth} -> {columns}", makers)
        for rows in row_counts:
            run(contest, entrants, [contest.report.randn(rows, depth)], columns, race.BF16_RATE, 0.01, [RACED])
    contest.summarize()


def under_fp8(shapes, row_counts, contest):
    for depth, columns in shapes:
        weight = uneven(contest, columns, depth) / 50
        fast = functools.partial(ours_in_fp8, fast_accum=True)
        kernels = {"warploom": ours_in_fp8, "fast_accum": fast, "CUTLASS": vllm_kernels.cutlass}
        makers = {name: functools.partial(rounded, contest, kernel, weight, "fp8") for name, kernel in kernels.items()}
        entrants = contest.prepare(f"{depth} -> {columns}", makers)
        for rows in row_counts:
            x = warploom.quantize_weight(uneven(contest, rows, depth), "fp8")
            run(contest, entrants, x, columns, race.FP8_RATE, 0.02, ["warploom", "fast_accum"])
    contest.summarize()


def main():
    parts = {
        "llama": functools.partial(under_bf16, LLAMA, ROWS),
        "others": functools.partial(under_bf16, OTHERS, ODD_ROWS),
        "fp8-llama": functools.partial(under_fp8, LLAMA, FP8_ROWS),
        "fp8-others": functools.partial(under_fp8, OTHERS, ODD_ROWS),
    }
    race.main("linear_quantized", __doc__, parts, [RACED, *INT4_PEERS, *FORMATS, "warploom", "fast_accum", "CUTLASS"])


if __name__ == "__main__":
    main()
