"""The figure of a transition matrix."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import patches, pyplot
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm

from jaxhmm.core.models import AbstractModel
from jaxhmm.core.types import Numbers
from jaxhmm.plot.canvas import COLOURS, state_colours, state_names


def transitions(
    model: "Numbers | AbstractModel",
    *,
    names: Sequence[object] | None = None,
    least: float = 0.001,
    ax: Axes | None = None,
) -> Axes:
    """Draws a transition matrix as a graph.

    Beyond eight states, or eight arrows between them, a heat map takes its place.

    Args:
        model: a chain, an HMM or a (K, K) matrix.
        names: a name for each state.
        least: rarer transitions are left out, but never a state's likeliest way out.
        ax: the axes to draw on; by default, new ones.

    Returns:
        The axes.

    Raises:
        ValueError: if `model` does not have one square matrix, or `names` does not match it.

    >>> [text.get_text() for text in transitions([[0.9, 0.1], [0, 1]], names=["up", "down"]).texts]
    ['up', 'down', '0.900', '0.100', '1.000']
    """
    matrix = np.asarray(getattr(model, "transition", model))
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1]:
        raise ValueError(
            f"model must have one (K, K) transition matrix, not shape {matrix.shape}. If it varies "
            "with time, pass one step's, such as model.transition.matrices(inputs)[t]. For a "
            "semi-Markov chain, pass model.transition.embedded."
        )
    ax = ax or pyplot.subplots(figsize=(4.5, 4), layout="constrained")[1]
    names = state_names(names, len(matrix), "")
    exits = matrix * (1 - np.eye(len(matrix)))
    best = exits.max(1, keepdims=True)
    drawn = (matrix > 0) & (matrix >= np.minimum(least, best))
    if len(matrix) <= 8 and drawn.sum() - drawn.trace() <= 8:
        return _diagram(ax, matrix, names, drawn)
    image = ax.imshow(matrix, cmap="cividis", norm=PowerNorm(0.5, 0, 1))
    ax.figure.colorbar(image, ax=ax, label="probability")
    if len(matrix) <= 24:
        ax.set_xticks(
            range(len(matrix)), names, parse_math=False, rotation=90 * (max(map(len, names)) > 2)
        )
        ax.set_yticks(range(len(matrix)), names, parse_math=False)
    for (source, goal), chance in np.ndenumerate(matrix) if len(matrix) <= 6 else ():
        ink = "white" if chance < 0.3 else "black"
        ax.text(goal, source, _caption(chance), color=ink, fontsize=8, ha="center", va="center")
    ax.set(xlabel="to", ylabel="from")
    return ax


def _diagram(ax: Axes, matrix: np.ndarray, names: list[str], drawn: np.ndarray) -> Axes:
    # Points of the plane are complex numbers here: the states lie on the unit circle.
    places, radius = -np.exp(-2j * np.pi * np.arange(len(matrix)) / len(matrix)), 0.24
    centred: dict[str, Any] = {"ha": "center", "va": "center", "parse_math": False}
    box = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    for place, colour, name in zip(places, state_colours(len(matrix)), names, strict=True):
        ax.add_patch(patches.Circle(_xy(place), radius, fc=(*colour[:3], 0.35), ec=colour, lw=2))
        ax.text(*_xy(place), textwrap.fill(name, 10), size=10 if len(name) < 7 else 7, **centred)
    for source, goal in np.argwhere(drawn):
        start, end, chance = places[source], places[goal], matrix[source, goal]
        if source == goal:
            tail, head = (start * (1 + radius * np.exp(turn)) for turn in (-0.7j, 0.7j))
            bend, caption = 1.7, start * 1.62
        else:
            heading = (end - start) / abs(end - start)
            tail = start + radius * heading * np.exp(-0.35j)
            head = end - radius * heading * np.exp(0.35j)
            bend, caption = 0.12, tail + (head - tail) * (0.36 - 0.055j)
        style = {"connectionstyle": f"arc3,rad={bend}", "arrowstyle": "-|>", "mutation_scale": 12}
        colour, width = COLOURS[source], 0.8 + 2.2 * chance
        ax.add_patch(patches.FancyArrowPatch(_xy(tail), _xy(head), color=colour, lw=width, **style))
        ax.text(*_xy(complex(caption)), _caption(float(chance)), fontsize=8, bbox=box, **centred)
    height = 1.62 * abs(np.imag(places)).max() + 0.45
    ax.set(xlim=(-1.85, 1.85), ylim=(-height, height), aspect="equal")
    ax.set_axis_off()
    return ax


def _caption(chance: float) -> str:
    """Three decimals, unless they would pass a rare transition off as impossible or as certain."""
    if 0 < chance < 0.001:
        return f"{chance:.1g}"
    return ">0.999" if 0.999 < chance < 1 else f"{chance:.3f}"


def _xy(point: complex) -> tuple[float, float]:
    return point.real, point.imag
