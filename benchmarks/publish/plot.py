"""Plots as SVG: a dot for each case of a series, and latency against load."""

import itertools
import math
from html import escape

WIDTH, LEFT, RIGHT, TOP, LINE = 880, 430, 24, 68, 20
AHEAD, BEHIND = "#0969da", "#cf222e"
CURVES = (AHEAD, "#bc4c00", "#8250df", "#1a7f37")


def text(at, y, words, attributes=""):
    return f'<text x="{at}" y="{y}" {attributes}>{escape(words)}</text>'


def _opening(title, note, height):
    return [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"'
        ' font-family="sans-serif" font-size="12" fill="#1f2328">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        text(12, 22, title, 'font-size="15" font-weight="bold"'),
        text(12, 40, note, 'fill="#59636e"'),
    ]


def dots(title, note, series, ticks, behind):
    """`ticks` labels values, of which the first and last end the logarithmic axis. 1 gets a darker rule."""
    low, high = math.log2(min(ticks)), math.log2(max(ticks))
    bottom = TOP + LINE * len(series)

    def x(value):
        return round(LEFT + (WIDTH - LEFT - RIGHT) * (math.log2(value) - low) / (high - low), 1)

    parts = _opening(title, note, bottom + 8)
    for value, label in ticks.items():
        colour = "#59636e" if value == 1 else "#d1d9e0"
        parts.append(f'<path d="M{x(value)} {TOP}V{bottom}" stroke="{colour}"/>')
        parts.append(text(x(value), TOP - 6, label, 'text-anchor="middle"'))
    for index, each in enumerate(series):
        y = TOP + LINE * index + LINE // 2
        parts.append(text(12, y + 4, f"{each.card}: {each.work} / {each.against}"))
        parts.append(f'<path d="M{LEFT} {y}H{WIDTH - RIGHT}" stroke="#eff2f5"/>')
        for ratio in each.ratios.values():
            colour = BEHIND if ratio < behind else AHEAD
            paint = f'stroke="{colour}" fill="{colour if each.same_run else "none"}"'
            parts.append(f'<circle cx="{x(ratio)}" cy="{y}" r="3.5" {paint} fill-opacity=".5"/>')
    return "\n".join([*parts, "</svg>\n"])


def speedups(title, series, behind):
    powers = [0, 1, *(math.log2(ratio) for each in series for ratio in each.ratios.values())]
    steps = 2 if max(powers) - min(powers) <= 3 else 1  # Ticks in a doubling.
    marks = [2**power * (1 + step / steps) for power in range(-20, 20) for step in range(steps)]
    low = max(mark for mark in marks if math.log2(mark) <= min(powers))
    high = min(mark for mark in marks if math.log2(mark) >= max(powers))
    note = f"A dot is a case. Red: Warploom loses by over {1 - behind:.0%}."
    if not all(each.same_run for each in series):
        note += " Hollow: the peer ran earlier, on an H100."
    return dots(title, note, series, {mark: f"{mark:g}x" for mark in marks if low <= mark <= high}, behind)


def latencies(servers, gap_ms):
    """`servers` gives each label its figures by rising load."""
    note = f"Solid: the 99th percentile. Dashed: the median. The red rule is at {gap_ms} ms."
    parts = _opening("Latency against load", note, 400)
    curves = [*zip(servers.values(), itertools.cycle(CURVES))]
    for index, (label, (_, colour)) in enumerate(zip(servers, curves, strict=True)):
        parts.append(text(12 + 215 * index, 62, f"● {label}", f'fill="{colour}"'))
    parts += _panel(56, "Time to the first token, ms", "TTFT", curves, [])
    parts += _panel(496, "Gap between a stream's chunks, ms", "gap", curves, [gap_ms])
    return "\n".join([*parts, "</svg>\n"])


def _panel(left, title, figure, curves, rules):
    """Times are on a logarithmic axis, from a tenth of a millisecond at the least."""
    width, top, bottom, lines = 360, 104, 356, {"p99": "", "p50": ' stroke-dasharray="4 3"'}
    times = [row[f"{figure} {rank}"] for rows, _ in curves for row in rows.values() for rank in lines] + rules
    marks = [digit * 10**power for power in range(-1, 7) for digit in (1, 2, 5)]
    low = max(mark for mark in marks if mark <= max(min(times), marks[0]))
    high = min(mark for mark in marks if mark > max(*times, low))
    most = max(load for rows, _ in curves for load in rows)
    stride = min(mark for mark in marks if 8 * mark >= most)
    strides = math.ceil(most / stride)

    def x(load):
        return round(left + width * load / (strides * stride), 1)

    def y(time):
        return round(bottom - (bottom - top) * math.log(max(time, low) / low) / math.log(high / low), 1)

    parts = [text(left, top - 12, title, 'font-weight="bold"')]
    parts.append(text(left + width // 2, bottom + 34, "Requests a second", 'text-anchor="middle"'))
    for mark in (mark for mark in marks if low <= mark <= high):
        parts.append(f'<path d="M{left} {y(mark)}h{width}" stroke="#d1d9e0"/>')
        parts.append(text(left - 6, y(mark) + 4, f"{mark:,g}", 'text-anchor="end"'))
    for load in (stride * step for step in range(strides + 1)):
        parts.append(text(x(load), bottom + 16, f"{load:g}", 'text-anchor="middle"'))
    parts += [f'<path d="M{left} {y(rule)}h{width}" stroke="{BEHIND}"/>' for rule in rules]
    for (rows, colour), (rank, dashes) in itertools.product(curves, lines.items()):
        points = [(x(load), y(row[f"{figure} {rank}"])) for load, row in rows.items()]
        path = " ".join(f"{across},{up}" for across, up in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"{dashes}/>')
        parts += [f'<circle cx="{across}" cy="{up}" r="2.5" fill="{colour}"/>' for across, up in points]
    return parts
