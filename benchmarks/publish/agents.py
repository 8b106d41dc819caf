"""The race on an agent's traffic: which servers count, and Warploom's leads over vLLM's settings."""

import dataclasses
import re

from benchmarks.publish import engines
from benchmarks.publish.results import number, table

# A file does not record `--real-model`, so these name its default.
MODELS = {
    "real": "SmolLM3-3B, bf16", "real-fp8": "SmolLM3-3B, FP8", "real-gptq": "SmolLM3-3B, GPTQ int4",
    "8b": "8B with random weights, bf16"
}
OURS, DEFAULTS = "warploom", "vllm+defaults"
RATE, BUSY = "turns a second", "busy seconds"


def label(server):
    if server == OURS:
        return "Warploom"
    engine, _, setting = server.partition("+")
    return f"vLLM, {setting}" + (f" with {engines.VARIANTS[engine]}" if engine in engines.VARIANTS else "")


@dataclasses.dataclass
class Race:
    """One model's servers that count, each with its figures."""

    model: str
    ours: dict
    peers: dict

    @property
    def turns(self):
        return round(self.ours["seconds"] * self.ours[RATE])

    @property
    def fastest(self):
        return max(self.peers, key=lambda server: self.peers[server][RATE])

    @property
    def over_defaults(self):
        return self._leads([DEFAULTS]) if DEFAULTS in self.peers else {}

    @property
    def over_best(self):
        """Empty if vLLM ran only at its defaults, which says nothing of its best."""
        return self._leads(self.peers) if self.peers.keys() - {DEFAULTS} else {}

    @property
    def best(self):
        """What `over_best` may be called: one setting alone is not known to be the best."""
        first, *others = self.peers.keys() - {DEFAULTS}
        return "best" if others else f"{first.partition('+')[2]} setting"

    @property
    def has_later_first_tokens(self):
        return self.ours["TTFT p99"] > self.peers[self.fastest]["TTFT p99"]

    def _leads(self, servers):
        """Each is over the best server by that measure. Device time counts only if the fastest server has it."""
        rows = sorted((self.peers[server] for server in servers), key=lambda row: -row[RATE])
        leads = {"wall time": self.ours[RATE] / rows[0][RATE]}
        if BUSY in self.ours and BUSY in rows[0]:
            leads["device time"] = min(row[BUSY] for row in rows if BUSY in row) / self.ours[BUSY]
        return leads

    def pair(self, name):
        """Our figure and that of the fastest peer, or None if either lacks it."""
        rows = self.ours, self.peers[self.fastest]
        return " / ".join(number(row[name]) for row in rows) if all(name in row for row in rows) else None


def _servers(results):
    """Each timed server's model, name and figures, and why they do not count, if they do not."""
    for case, row in results.rows.items():
        if not (match := re.fullmatch(r"(.*), (.*): agents", case)):
            continue
        model, server = match.groups()
        check = results.rows.get(f"{model}: check against {server}")
        if row["faults"]:
            reason = "some answers were wrong"
        elif server != OURS and check is None:
            reason = "its answers were not compared with Warploom's"
        elif server != OURS and not check["agrees"]:
            reason = "its prompts or answers differ in length from Warploom's"
        else:
            reason = None
        if not (row.get("idle before and after") and row.get(BUSY)):  # NVML counts other processes too.
            row = {name: value for name, value in row.items() if name != BUSY}
        yield (engines.MODELS | MODELS).get(model, model), server, row, reason


def races(results):
    """Those in which both sides have a server that counts."""
    models = {}
    for model, server, row, reason in _servers(results):
        if reason is None:
            models.setdefault(model, {})[server] = row
    places = {model: place for place, model in enumerate(MODELS.values())}
    found = [Race(model, rows.pop(OURS), rows) for model, rows in models.items() if OURS in rows and len(rows) > 1]
    return sorted(found, key=lambda race: places.get(race.model, len(places)))


def left_out(results):
    return [f"{label(server)}, on {model}: {reason}" for model, server, _, reason in _servers(results) if reason]


def leads(races, loss):
    columns = {"Turns": {race.model: str(race.turns) for race in races}}
    for race in races:
        for heading, found in (("Over its defaults", race.over_defaults), ("Over its best", race.over_best)):
            for measure, cell in engines.cells(found, loss).items():
                columns.setdefault(f"{heading}, {measure}", {})[race.model] = cell
    order = sorted(columns, key=lambda heading: (heading != "Turns", "best" in heading, "device" in heading))
    return table("Lead over vLLM", [race.model for race in races], {heading: columns[heading] for heading in order})


def figures(race):
    rows = {label(server): row for server, row in ({OURS: race.ours} | race.peers).items()}

    def cells(*names):
        return {
            server: " / ".join(number(row[name]) for name in names)
            for server, row in rows.items() if all(name in row for name in names)
        }

    columns = {
        "Turns a second": cells(RATE), "First token, ms": cells("TTFT p50", "TTFT p99"),
        "Turn, ms": cells("turn p50", "turn p99"), "Wall time, s": cells("seconds"), "Device busy, s": cells(BUSY),
        "Output tokens": cells("tokens")
    }
    return table(race.model, rows, columns)
