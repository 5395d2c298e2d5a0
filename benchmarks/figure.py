"""The figure of the speed-ups."""

from matplotlib.figure import Figure


def draw(rows, path):
    """A dot for each row that has a peer, on one line for each group."""
    groups = {}
    for row in rows:
        if row.peers:
            groups.setdefault(row.group, []).append(row.speed_up)
    figure = Figure(figsize=(8, 1 + 0.32 * len(groups)), layout="constrained")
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
