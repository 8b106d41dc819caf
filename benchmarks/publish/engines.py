"""The races of whole engines and servers against vLLM's, as tables and as curves."""

import re

from benchmarks.publish.results import number, table

MODELS = {
    "8b": "8B, bf16", "8b-fp8": "8B, FP8", "8b-gptq": "8B, GPTQ int4", "moe": "16 layers of Qwen3-30B-A3B",
    "0.69b": "0.69B, bf16", "4b": "Qwen3-4B's shape", "qwen3.5": "Qwen3.5-4B's shape",
    "gpt-oss": "gpt-oss-20b's shape, MXFP4", "deepseek": "4 layers of DeepSeek-V3, FP8"
}
GAP_MS = 25  # A server holds a load if 99% of the gaps between a stream's chunks are shorter.
VARIANTS = {"vllm-humming": "Humming", "vllm-deepgemm": "DeepGEMM", "vllm-replayssm": "ReplaySSM"}
_VLLM = ("vllm", *VARIANTS)


def _parts(results):
    """Each model's rows, by their cases without its name."""
    found = {}
    for case, row in results.rows.items():
        model, _, rest = case.partition(": ")
        found.setdefault(MODELS.get(model, model), {})[rest] = row
    return found


def _agreeing(rows):
    """The checks that Warploom passed, by whom they were against."""
    checks = {case.removeprefix("check against "): row for case, row in rows.items() if case.startswith("check")}
    return {peer: row for peer, row in checks.items() if row["agrees"]}


def checked(results):
    """The timed cases of each model that passed a check, with the figures of the engines that agree."""
    found = {}
    for model, rows in _parts(results).items():
        if peers := _agreeing(rows):
            cases = sorted((case for case in rows if case.startswith(("decode", "prefill"))), key=_order)
            found[model] = {
                case: {name: x
                       for name, x in rows[case].items() if name.partition(",")[0] in ("warploom", *peers)}
                for case in cases
            }
    return found


def unchecked(results):
    return [model for model, rows in _parts(results).items() if not _agreeing(rows)]


def variants(results):
    """The variants of vLLM that count for each model, beside its plain settings."""
    found = {
        model: " or ".join(label for name, label in VARIANTS.items() if name in _agreeing(rows))
        for model, rows in _parts(results).items()
    }
    return {model: labels for model, labels in found.items() if labels}


def _order(case):
    phase, batch, _, length = case.split()
    return phase, int(length), int(batch)


def _pair(row, suffix=""):
    """Our speed and the best of vLLM's. Either may be None."""
    return row.get(f"warploom{suffix}"), max(
        (row[name + suffix] for name in _VLLM if name + suffix in row), default=None
    )


def lead(case, row):
    """In decode the smaller of the leads in wall time and in the device's time. None if a figure is missing."""
    pairs = [_pair(row, suffix) for suffix in (("", ", device") if case.startswith("decode") else ("",))]
    return min(ours / theirs for ours, theirs in pairs) if all(map(all, pairs)) else None


def leads(cases):
    return {case: ratio for case, row in cases.items() if (ratio := lead(case, row))}


def all_leads(results):
    """Of every model that passed a check, in one dict."""
    return {(model, case): x for model, cases in checked(results).items() for case, x in leads(cases).items()}


def speeds(model, cases, loss):
    def cell(pair):
        return " / ".join(number(each) if each else "-" for each in pair)

    def steps(case, suffix):
        return cell(speed and 1e3 * int(case.split()[1]) / speed for speed in _pair(cases[case], suffix))

    decodes = [case for case in cases if case.startswith("decode")]
    columns = {
        "Tokens a second": {case: cell(_pair(row))
                            for case, row in cases.items()},
        "A step, ms": {case: steps(case, "")
                       for case in decodes},
        "On the device, ms": {case: steps(case, ", device")
                              for case in decodes},
        "Lead": cells(leads(cases), loss),
    }
    return table(model, cases, columns)


def plugin(results, shared):
    """By model and case, the plugin's speed over stock vLLM's, where they agree. Decode counts by the device's time."""
    found = {}
    for each, name, note in ((results, "vllm-plugin", ""), (shared, "vllm-plugin-cascade", ", on a shared prefix")):
        for model, rows in _parts(each).items():
            if rows.get(f"check of {name} against vllm", {}).get("agrees"):
                for case in sorted((case for case in rows if case.startswith(("decode", "prefill"))), key=_order):
                    suffix = ", device" * case.startswith("decode")
                    found.setdefault(model, {})[case + note] = rows[case][name + suffix] / rows[case]["vllm" + suffix]
    return found


def plugin_leads(models, loss):
    cases = dict.fromkeys(sorted((case for leads in models.values() for case in leads), key=lambda case: "," in case))
    return table("Case", cases, {model: cells(leads, loss) for model, leads in models.items()})


def cells(leads, loss):
    return {case: f"**{x:.2f}**" if x < loss else f"{x:.2f}" for case, x in leads.items()}


def starts_and_checks(results):
    columns, parts = {}, _parts(results)
    for model, rows in parts.items():
        start, found = rows.get("start", {}), {}
        if "warploom" in start:
            found["Warploom's start, s"] = number(start["warploom"]) + " ‡" * bool(start["rehearsed"])
        if "vllm" in start:
            found["vLLM's start, s"] = number(start["vllm"]) + " §" * ("short warm-up" in start)
        if checks := [*_agreeing(rows).values()]:
            found["RMS difference"] = f"{max(row['error'] for row in checks):.3f}"
            found["Allowed"] = f"{checks[0]['tolerance']:g}"
        for heading, cell in found.items():
            columns.setdefault(heading, {})[model] = cell
    return table("Model", parts, columns)


def servers(results):
    """For each server, its "model", its rows by rising load under "loads", and its other rows by their cases."""
    found = {}
    for case, row in sorted(results.rows.items(), key=lambda item: item[1].get("load", 0)):
        model, server, rest = re.fullmatch(r"(.*), (.*): (.*)", case).groups()
        name, _, setting = server.partition("-")
        label = "Warploom" if name == "warploom" else f"vLLM, {setting} tokens a step"
        found.setdefault(label, {"model": MODELS.get(model, model), "loads": {}})
        if "holds" in row:
            found[label]["loads"][row["load"]] = row
        else:
            found[label][rest] = row
    return dict(sorted(((label, each) for label, each in found.items() if each["loads"]), key=lambda item: item[0]))


def loads(label, server):
    rows = {f"{load:g}": row for load, row in server["loads"].items()}

    def joined(*names):
        return {load: " / ".join(number(row[name]) for name in names) for load, row in rows.items()}

    verdicts = {
        load: "yes" if row["holds"] else "no: the queue grows" if row["queue grows"] else "no"
        for load, row in rows.items()
    }
    columns = {
        "Output tokens a second": joined("tokens a second"), "First token, ms": joined("TTFT p50", "TTFT p99"),
        "Gap, ms": joined("gap p50", "gap p99"), "Tokens a chunk": joined("tokens a chunk"), "Held": verdicts
    }
    return table(f"{label}: requests a second", rows, columns)


def has_longer_light_gaps(servers):
    """Whether, at the lightest load that both ran, Warploom's median gap is longer than some vLLM's."""
    ours = servers.get("Warploom", {}).get("loads", {})
    theirs = [
        (load, row["gap p50"]) for label, each in servers.items() if label != "Warploom"
        for load, row in each["loads"].items() if load in ours
    ]
    return bool(theirs) and min(theirs)[1] < ours[min(theirs)[0]]["gap p50"]


def held_ratio(servers):
    """The load that Warploom holds over the best of vLLM's, where both hold some."""
    held = {label: each["load held"]["load"] for label, each in servers.items() if "load held" in each}
    ours, theirs = held.pop("Warploom", 0), max(held.values(), default=0)
    return {"load held": ours / theirs} if ours and theirs else {}
