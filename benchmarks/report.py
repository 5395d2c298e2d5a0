"""The tables of results, and their place in the docs."""

import re
import statistics
from pathlib import Path

from benchmarks.harness import duration

DOCS = Path(__file__).parents[1] / "docs"
COLUMNS = {
    "Case": ("---", lambda row: row.case),
    "jaxhmm": ("--:", lambda row: duration(row.seconds)),
    "First call": ("--:", lambda row: duration(row.first_call)),
    "Peers": ("---", lambda row: ", ".join(f"{x} {duration(t)}" for x, t in row.peers.items())),
    "Speed-up": ("--:", lambda row: ratio(row.speed_up) if row.peers else ""),
    "Note": ("---", lambda row: row.note),
}


def ratio(value):
    return f"{value:.{2 if value < 1 else 1 if value < 100 else 0}f}×"


def table(group, rows):
    """One group's rows as Markdown, without the columns that are empty."""
    columns = [[name, rule, *map(cell, rows)] for name, (rule, cell) in COLUMNS.items()]
    lines = zip(*(column for column in columns if any(column[2:])), strict=True)
    text = f"### {group}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)
    ratios = [row.speed_up for row in rows if row.peers]
    if len(ratios) > 2:
        mean = statistics.geometric_mean(ratios)
        text += f"\n\nGeometric mean {ratio(mean)}, least {ratio(min(ratios))}."
    return text


def update(suite, tables):
    """Puts a suite's tables between its marks in the performance page, and redraws the figure."""
    page = DOCS / "performance.md"
    before, rest = page.read_text("utf-8").split(start := f"<!-- {suite} -->")
    after = rest.split(end := "<!-- end -->", 1)[1]
    text = "\n\n".join([before + start, *tables, end + after])
    page.write_text(text, "utf-8")
    draw(text, DOCS / "images" / "speed.png")


def draw(page, path):
    """A dot for each speed-up in the page, on one line for each table."""
    from matplotlib.figure import Figure

    groups = {
        title: [float(x) for x in found]
        for title, body in re.findall(r"^### (.*)\n\n((?:\|.*\n)+)", page, re.MULTILINE)
        if (found := re.findall(r"\| ([\d.]+)× \|", body))
    }
    figure = Figure(figsize=(9, 1 + 0.3 * len(groups)), layout="constrained")
    ax = figure.subplots()
    for line, ratios in enumerate(groups.values()):
        ax.plot(ratios, [line] * len(ratios), "o", color="#0072B2", alpha=0.55, markeredgewidth=0)
    ax.axvline(1, color="black", linewidth=1)
    ax.set_xscale("log")
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.set_yticks(range(len(groups)), groups)
    ax.set(ylim=(len(groups) - 0.5, -0.5), xlabel="speed-up over the fastest peer")
    ax.grid(alpha=0.25)
    figure.savefig(path, dpi=110)
