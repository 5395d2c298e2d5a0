"""Figures against time."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from matplotlib.axes import Axes

from jaxhmm.core.types import Numbers, Series
from jaxhmm.plot.canvas import (
    BINS,
    COLOURS,
    GREY,
    bin_starts,
    outline,
    own_time,
    read_series,
    side_legend,
    state_colours,
    state_legend,
    time_axes,
)


class HasProbs(Protocol):
    """The result of filtering or smoothing."""

    @property
    def probs(self) -> Series: ...


def states(
    y: Numbers,
    states: Numbers,
    *,
    time: Numbers | None = None,
    names: Sequence[object] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws one column of data, coloured by state.

    Args:
        y: shape (T,).
        states: the state of each step, of shape (T,).
        time: the horizontal positions, of shape (T,); by default any pandas index of the data.
        names: a name for each state.
        ax: the axes to draw on; by default, new ones.

    Returns:
        The axes.

    Raises:
        ValueError: if `y` is not one series, another argument does not match it, or a state is not
            0, 1, 2, ...

    >>> ax = states([0.1, 0.3, 2.0, 2.2], [0, 0, 1, 1], names=["calm", "wild"])
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['calm', 'wild']
    """
    time = own_time(y, states) if time is None else time
    y = read_series(y, "y")
    states = read_series(states, "states", len(y))
    if not np.all((states >= 0) & (states % 1 == 0)):
        raise ValueError("states must hold whole numbers from 0, as decoding gives.")
    ax, time = time_axes(ax, time, len(y))
    count = max(int(states.max()) + 1, 0 if names is None else len(names))
    colours = state_colours(count)
    if len(y) <= 2 * BINS:
        ax.plot(time, y, color=GREY, linewidth=0.5, alpha=0.5, zorder=1)
    # A long series shows an even sample, and each bin's extremes so that no outlier is lost.
    starts = bin_starts(len(y))
    widths = np.diff(starts, append=len(y))
    shown = np.arange(len(y)) % (len(y) // (20 * BINS) + 1) == 0
    for extreme in (np.fmin, np.fmax):
        matches = np.flatnonzero(y == np.repeat(extreme.reduceat(y, starts), widths))
        shown[matches[np.unique(np.searchsorted(starts, matches, "right"), True)[1]]] = True
    size = np.clip(5000 / len(y), 2, 16)
    tints = colours[states[shown].astype(int)]
    ax.scatter(time[shown], y[shown], size, tints, linewidths=0, rasterized=True)
    return state_legend(ax, colours, names)


def state_probabilities(
    probs: "Numbers | HasProbs",
    *,
    time: Numbers | None = None,
    names: Sequence[object] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws filtered or smoothed probabilities as stacked areas.

    Args:
        probs: shape (T, K), or a result that has `.probs`.
        time: the horizontal positions, of shape (T,); by default any pandas index of the data.
        names: a name for each state.
        ax: the axes to draw on; by default, new ones.

    Returns:
        The axes.

    Raises:
        ValueError: if `probs` has another shape, or `time` or `names` does not match it.

    >>> ax = state_probabilities([[0.9, 0.1], [0.2, 0.8]])
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['state 0', 'state 1']
    """
    time = own_time(probs) if time is None else time
    probs = np.asarray(getattr(probs, "probs", probs))
    if probs.ndim != 2 or probs.size == 0:
        raise ValueError(f"probs must have shape (T, K) for one sequence, not {probs.shape}.")
    ax, time = time_axes(ax, time, len(probs))
    starts, colours = bin_starts(len(probs)), state_colours(probs.shape[1])
    sums = np.add.reduceat(probs, starts)
    means = sums / np.diff(starts, append=len(probs))[:, None]
    ax.stackplot(time[starts], means.T, colors=colours, step="mid", linewidth=0)
    ax.set(ylim=(0, 1), ylabel="probability")
    return state_legend(ax, colours, names)


def path(
    mean: Numbers,
    std: Numbers | None = None,
    *,
    truth: Numbers | None = None,
    time: Numbers | None = None,
    label: str = "estimate",
    ax: Axes | None = None,
) -> Axes:
    """Draws one coordinate of a path, with a band of 1.96 `std` on each side.

    Args:
        mean: shape (T,).
        std: its standard deviation, of shape (T,).
        truth: a path to compare it with, of shape (T,).
        time: the horizontal positions, of shape (T,); by default any pandas index of the data.
        label: the path's name in the legend.
        ax: the axes to draw on; by default, new ones.

    Returns:
        The axes.

    Raises:
        ValueError: if `mean` is not one series, or another argument does not match it.

    >>> ax = path([0.0, 0.5, 0.2], [0.1, 0.1, 0.2], truth=[0.1, 0.4, 0.3])
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['95% band', 'truth', 'estimate']
    """
    time = own_time(mean, truth) if time is None else time
    mean = read_series(mean, "mean")
    ax, time = time_axes(ax, time, len(mean))
    colour = COLOURS[sum(line.get_gid() == "path" for line in ax.lines) % len(COLOURS)]
    if std is not None:
        reach, starts = 1.96 * read_series(std, "std", len(mean)), bin_starts(len(mean))
        band = np.fmin.reduceat(mean - reach, starts), np.fmax.reduceat(mean + reach, starts)
        ax.fill_between(time[starts], *band, color=colour, alpha=0.25, lw=0, label="95% band")
    if truth is not None:
        truth = read_series(truth, "truth", len(mean))
        ax.plot(*outline(time, truth), color="#333333", linewidth=0.6, label="truth")
    ax.plot(*outline(time, mean), color=colour, linewidth=1.3, label=label, gid="path")
    ax.set_ylabel("state")
    # Left to itself, matplotlib would drop a label that begins with an underscore.
    entries = ax.get_legend_handles_labels()[0]
    entries += [line for line in ax.lines if line.get_gid() == "path" and line not in entries]
    return side_legend(ax, entries, [entry.get_label() for entry in entries])
