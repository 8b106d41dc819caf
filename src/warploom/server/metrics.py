"""What `/metrics` reports, in Prometheus's text format."""

from dataclasses import dataclass, field

from warploom.server.messages import Status

CONTENT_TYPE = "text/plain; version=0.0.4"

_OUTCOMES = ("answered", "refused", "failed", "abandoned")
_WAITS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, float("inf"))


@dataclass
class Metrics:
    outcomes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_OUTCOMES, 0))
    prompt_tokens: int = 0
    completion_tokens: int = 0
    _waits: dict[float, int] = field(default_factory=lambda: dict.fromkeys(_WAITS, 0))
    _waited: float = 0.0

    def note_first_token(self, seconds: float) -> None:
        self._waited += seconds
        for bound in _WAITS:
            self._waits[bound] += seconds <= bound

    def text(self, engine: Status) -> str:
        totals = engine.totals
        outcomes = {f'{{outcome="{name}"}}': count for name, count in self.outcomes.items()}
        waits: dict[str, float] = {
            f'_bucket{{le="{bound:g}"}}'.replace("inf", "+Inf"): count
            for bound, count in self._waits.items()
        }
        waits |= {"_sum": self._waited, "_count": self._waits[_WAITS[-1]]}
        families = [
            ("calls_total", "counter", "Calls for completions that have ended.", outcomes),
            ("prompt_tokens_total", "counter", "In accepted prompts.", self.prompt_tokens),
            ("completion_tokens_total", "counter", "In answers.", self.completion_tokens),
            ("computed_tokens_total", "counter", "Run by the model.", totals.computed_tokens),
            ("reused_tokens_total", "counter", "Found in the cache.", totals.reused_tokens),
            ("drafted_tokens_total", "counter", "Of drafts that were verified.", totals.drafted_tokens),
            ("accepted_tokens_total", "counter", "Of those, accepted.", totals.accepted_tokens),
            ("steps_total", "counter", "Steps of the model.", totals.steps),
            ("preemptions_total", "counter", "Requests that lost their pages.", totals.preemptions),
            ("requests_running", "gauge", "In the batch.", engine.running),
            ("requests_waiting", "gauge", "For a place or for pages.", engine.waiting),
            ("cache_pages", "gauge", "In the KV cache.", engine.pages),
            ("cache_pages_used", "gauge", "By running requests.", engine.used_pages),
            ("gpu_memory_bytes", "gauge", "In the engine's tensors on the GPU.", engine.gpu_bytes),
            ("first_token_seconds", "histogram", "From a call to its first token.", waits),
        ]
        lines = []
        for name, kind, meaning, value in families:
            samples = value if isinstance(value, dict) else {"": value}
            lines += [f"# HELP warploom_{name} {meaning}", f"# TYPE warploom_{name} {kind}"]
            lines += [f"warploom_{name}{suffix} {number}" for suffix, number in samples.items()]
        return "\n".join(lines) + "\n"
