"""`warploom bench`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from warploom.cli import options
from warploom.cli.progress import blaming, load, note, warm_up, write
from warploom.engine import benchmark
from warploom.engine.benchmark import random_checkpoint
from warploom.engine.cache_layout import PAGE_SIZE, pages_for
from warploom.engine.profile import as_table, profile_decode
from warploom.models.checkpoints.huggingface import read_json
from warploom.runtime.device import resolve_device

_SIZES = {
    "^max_context:": "--prompt-tokens plus --output-tokens:",
    r"\(max_(context|batch).*?\)": "(--batch, --prompt-tokens, --output-tokens)",
}


@options.takes("device", "dtype", "quantize", "kv_dtype")
@blaming(_SIZES)
def bench(
    model: Annotated[
        str | None,
        Argument(help="A model; or a config.json, which gets random weights.", show_default=options.DEFAULT_MODEL),
    ] = None,
    named: Annotated[str | None, Option("--model", help="The same as the argument.")] = None,
    prompt_tokens: Annotated[int, Option(min=1, help="Of each request.")] = 256,
    output_tokens: Annotated[int, Option(min=2, help="Of each request.")] = 128,
    batch: Annotated[int, Option(min=1, help="Requests at once.")] = 1,
    rounds: Annotated[int, Option(min=1, help="Timed runs. The median counts.")] = 3,
    profile: Annotated[bool, Option("--profile", help="Also account for a decode step, kernel by kernel.")] = False,
    **given: Any,
) -> None:
    """Measures prefill and decode without drafts, and the share of the memory's bandwidth that decode uses."""
    if model is not None and named is not None:
        raise BadParameter("expected either MODEL or --model, not both")
    model = next(name for name in (model, named, options.DEFAULT_MODEL) if name is not None)
    source: Any = model
    if model.endswith(".json"):
        name = f"{model}, with random weights"
        source = random_checkpoint(read_json(Path(model)), resolve_device(given["device"]), name)
    context = prompt_tokens + output_tokens
    llm = load(
        source, **given, max_context=context, max_batch=batch, cache_tokens=batch * pages_for(context) * PAGE_SIZE,
        prefix_cache=False, draft=None
    )
    warm_up(llm)
    note(f"Timing {batch:,} x {prompt_tokens:,} tokens in and {output_tokens:,} out")
    prefill = benchmark.generate_seconds(llm, batch, prompt_tokens, 1, rounds)
    whole = benchmark.generate_seconds(llm, batch, prompt_tokens, output_tokens, rounds)
    step = (whole - prefill) / (output_tokens - 1)
    write(f"prefill    {batch * prompt_tokens / prefill:,.0f} tokens/s\n")
    write(f"whole      {batch * output_tokens / whole:,.1f} output tokens/s, prefill included\n")
    most = benchmark.read_bandwidth(llm.device, llm.dtype)
    if step <= 0:
        note("Decode took too little time to tell from noise: raise --output-tokens.")
    else:
        write(f"decode     {batch / step:,.1f} tokens/s, {1e3 * step:.3g} ms a step\n")
        read = benchmark.decode_bytes(llm, batch, prompt_tokens + output_tokens / 2) / step
        write(f"bandwidth  {read / 1e9:,.1f} of {most / 1e9:,.1f} GB/s measured: {read / most:.0%}\n")
    if profile:
        lines = profile_decode(llm, *benchmark.random_requests(llm, batch, prompt_tokens, output_tokens))
        write("\n" + as_table(lines, most, benchmark.flop_rate(llm.device, llm.dtype)))
