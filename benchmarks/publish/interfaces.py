"""The results of `benchmarks.interfaces`: for each interface, its speed over a yardstick's, case by case."""

_PLAIN = "Plain `generate`"


def _shares(results, *names):
    return {
        case if len(names) == 1 else f"{case}, {name}": share
        for name in names
        for case, share in results.column(name).items()
    }


def ratios(load, device):
    """Rows of an interface, its yardstick, and the ratio of each case; and the card."""
    operators, hpc, transformers, llm, options, stepper, cli, server = (
        load(f"interfaces_{part}", device)
        for part in ("operators", "hpc", "transformers", "llm", "options", "inference_engine", "cli", "server")
    )
    rows = [
        ("Operators, eager", "Plain PyTorch", operators.speedups("eager", "torch")),
        ("Operators under `torch.compile`", "Eager", operators.speedups("compiled", "eager")),
        ("HPC-Ops' calls", "The direct call", hpc.speedups("adapter", "direct")),
        ("transformers", "Its defaults", transformers.speedups("warploom", "transformers")),
        ("`LLM`'s features", _PLAIN, _shares(llm, "generate", "chat", "stream")),
        ("`LLM`'s formats and drafts", _PLAIN, _shares(options, "generate")),
        ("`InferenceEngine`", _PLAIN, _shares(stepper, "next_token")),
        ("Command line", _PLAIN, _shares(cli, "--input", "generate", "chat")),
        ("Server", _PLAIN, _shares(server, "whole", "chat stream", "chat, n", "responses")),
    ]
    return [row for row in rows if row[2]], llm.card
