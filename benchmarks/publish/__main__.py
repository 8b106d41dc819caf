"""Rewrites docs/performance.md, its plots and other pages' tables from benchmarks/results.

The prose is in the templates beside this file. A missing file of results leaves its rows out.
"""

import re
import statistics
import tomllib
import zlib
from pathlib import Path

import jinja2

from benchmarks.publish import agents, engines, interfaces, plot, ratios
from benchmarks.publish.results import Results, number, table

ROOT = Path(__file__).parents[2]
REGION = re.compile(r"(?s)(<!-- `python -m benchmarks.publish` .*?-->\n).*?(<!-- End\. -->)")


def span(ratios, form="{:.2f}"):
    ends = (form.format(end(ratios.values())) for end in (min, max))
    return " to ".join(dict.fromkeys(ends))


def with_region(name, text):
    """A page of the tree, with `text` between its marks."""
    inside = f"\n{text}\n\n" if text else ""
    page, count = REGION.subn(lambda marks: marks[1] + inside + marks[2], (ROOT / name).read_text(encoding="utf-8"))
    if count != 1:
        raise SystemExit(f"{name} must have one region that matches {REGION.pattern}")
    return page


def current_remarks(folder):
    """Each remark's text, with the names of the files that are still those of the run that it is about."""
    runs = {path.stem: f"{zlib.crc32(path.read_bytes()):08x}" for path in folder.glob("*.json")}
    remarks = tomllib.loads(Path(__file__).with_name("remarks.toml").read_text(encoding="utf-8")).get("remark", [])
    found = {each["text"]: [name for name, run in each["files"].items() if runs.get(name) == run] for each in remarks}
    return {text: names for text, names in found.items() if names}


def render(folder):
    """The text of each file that comes from the results in `folder`, by its path in the tree."""
    paths = sorted(folder.glob("*.json"))
    files = {path.stem: Results.read(path) for path in paths}
    machines = {}
    for name, results in files.items():
        versions = ", ".join(" ".join(pair) for pair in results.versions.items())
        machines.setdefault((results.hardware, versions), []).append(name.rpartition("-")[0])

    def load(name, device="cuda"):
        return files.get(f"{name}-{device}", Results())

    peers, limits = ratios.against_peers(load), ratios.against_limits(load)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), undefined=jinja2.StrictUndefined, trim_blocks=True,
        lstrip_blocks=True, keep_trailing_newline=True
    )
    templates.globals |= {
        "load": load, "machines": machines, "peers": peers, "limits": limits, "ratios": ratios, "table": table,
        "engines": engines, "agents": agents, "interfaces": interfaces, "remarks": current_remarks(folder)
    }
    templates.filters |= {
        "n": number, "span": span, "percent": "{:.0%}".format,
        "mean": lambda ratios: statistics.geometric_mean(ratios.values())
    }
    templates.tests["matching"] = lambda name, pattern: re.match(pattern, name)

    def fill(name, **values):
        text = templates.get_template(f"{name}.md.jinja").render(values)
        return re.sub(r"\n{3,}", "\n\n", text).strip()

    regions = {"README.md": fill("headlines"), "docs/quantization.md": fill("quantization")}
    for path in sorted(ROOT.glob("docs/tutorial-*.md")):
        regions[f"docs/{path.name}"] = fill("tutorial", topic=path.stem.removeprefix("tutorial-").replace("-", "_"))
    pages = {name: with_region(name, text) for name, text in regions.items()}
    pages["docs/performance.md"] = fill("performance") + "\n"
    pages["docs/plots/peers.svg"] = plot.speedups("Warploom's speed over the peer's", peers, ratios.LOSS)
    pages["docs/plots/vllm.svg"] = plot.speedups("Warploom's speed over vLLM's", ratios.against_vllm(load), ratios.LOSS)
    if curves := {label: each["loads"] for label, each in engines.servers(load("online")).items()}:
        pages["docs/plots/online.svg"] = plot.latencies(curves, engines.GAP_MS)
    return pages


if __name__ == "__main__":
    for name, text in render(ROOT / "benchmarks/results").items():
        (ROOT / name).write_text(text, encoding="utf-8")
        print(name)
