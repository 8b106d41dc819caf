"""A benchmark's JSON file as rows to pick from and to print."""

import dataclasses
import json
import re
import statistics


def number(value):
    """Three figures, or all that stand before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 1 else f"{value:.2f}"


@dataclasses.dataclass(frozen=True)
class Results:
    """Each case's figures by name. Those of a missing file have no rows, and are false."""

    rows: dict = dataclasses.field(default_factory=dict)
    unit: str = ""
    hardware: str = ""
    versions: dict = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, path):
        content = json.loads(path.read_text(encoding="utf-8"))
        rows = {row.pop("case"): row for row in content["rows"]}
        return cls(rows, content["unit"], content["hardware"], content["versions"])

    def __len__(self):
        return len(self.rows)

    @property
    def card(self):
        return " and ".join(dict.fromkeys(re.findall(r"NVIDIA (\w+)", self.hardware))) or "CPU"

    def where(self, pattern="", having=None):
        """The rows whose case matches, and that have the figure `having`."""
        rows = {case: row for case, row in self.rows.items() if re.search(pattern, case)}
        return dataclasses.replace(self, rows={case: row for case, row in rows.items() if not having or having in row})

    def column(self, name):
        return {case: row[name] for case, row in self.rows.items() if name in row}

    def one(self, pattern, name):
        """A figure of the first row that matches, or None."""
        return next(iter(self.where(pattern).column(name).values()), None)

    def speedups(self, ours, *peers):
        """Our speed over that of the best of `peers`, in each case that has both."""
        return {
            case: min(theirs) / row[ours] if self.unit == "us" else row[ours] / max(theirs)
            for case, row in self.rows.items() if ours in row and case != "geometric mean"
            if (theirs := [row[peer] for peer in peers if peer in row])
        }

    def table(self, first, columns):
        """`columns` gives each heading a figure's name, or a text for each case."""
        cells = {
            heading: {case: number(x)
                      for case, x in self.column(source).items()} if isinstance(source, str) else source
            for heading, source in columns.items()
        }
        return table(first, self.rows, cells)

    def joined(self, *names):
        """Several figures in one cell."""
        return {
            case: " / ".join(number(row[name]) for name in names)
            for case, row in self.rows.items() if all(name in row for name in names)
        }

    def grid(self, first, pattern, *names):
        """A table by the groups `row` and `column` that `pattern` finds in the cases."""
        return _grid(first, pattern, self.joined(*names))

    def race(self, first, pattern, ours, peers, loss, *others):
        """A grid of our time, the best peer's and `others`. Bold where our speed over the peer's is below `loss`."""
        cells = {}
        for case, row in self.where(having=ours).rows.items():
            best = min((row[peer] for peer in peers if peer in row), default=None)
            cell = " / ".join(number(time) if time else "-" for time in (row[ours], best, *map(row.get, others)))
            cells[case] = f"**{cell}**" if best and best / row[ours] < loss else cell
        return _grid(first, pattern, cells)

    def shares(self, first, pattern, headings):
        """Each figure's share of its limit, by geometric mean over the cases with one `row` of `pattern`."""
        rows, columns = {}, {}
        for name, heading in headings.items():
            shares = {}
            for case, share in self.speedups(name, f"{name} limit").items():
                shares.setdefault(re.fullmatch(pattern, case)["row"], []).append(share)
            rows |= shares
            columns[heading] = {row: f"{statistics.geometric_mean(each):.0%}" for row, each in shares.items()}
        return table(first, rows, columns)


def _grid(first, pattern, cells):
    rows, columns = {}, {}
    for case, cell in cells.items():
        match = re.fullmatch(pattern, case)
        rows[match["row"]] = columns.setdefault(match["column"], {})[match["row"]] = cell
    return table(first, rows, columns)


def table(first, cases, columns):
    """Markdown, without the columns that have nothing for these cases."""
    columns = {name: cells for name, cells in columns.items() if cells.keys() & set(cases)}
    rows = [[case, *(cells.get(case, "") for cells in columns.values())] for case in cases]
    head, *body = (f"| {' | '.join(row)} |".replace("  ", " ") for row in [[first, *columns], *rows])
    return "\n".join([head, "|---|" + "--:|" * len(columns), *body])
