"""Figures that check a fit or an approximation."""

from typing import Protocol, runtime_checkable

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from jaxhmm.core.sequences import read_sequences
from jaxhmm.core.types import Numbers, Series
from jaxhmm.plot.canvas import (
    BINS,
    COLOURS,
    GREY,
    new_axes,
    outline,
    read_series,
    side_legend,
    time_axes,
)


@runtime_checkable
class HasHistory(Protocol):
    """The result of a fit."""

    @property
    def history(self) -> Numbers: ...


def history(fit: "Numbers | HasHistory", *, ax: Axes | None = None) -> Axes:
    """Draws the log-likelihood at each step of a fit.

    Args:
        fit: a `Fit`, or its `history`.
        ax: the axes to draw on; by default, new ones.

    Returns:
        The axes.

    Raises:
        ValueError: if the history is empty, or is not one series.

    >>> history([-30.0, -12.0, -11.5]).lines[0].get_ydata().tolist()
    [-30.0, -12.0, -11.5]
    """
    values = read_series(fit.history if isinstance(fit, HasHistory) else fit, "history")
    ax, steps = time_axes(ax, None, len(values))
    ax.plot(*outline(steps, values), color=COLOURS[0], marker="." if len(values) < 50 else "")
    ax.set(ylabel="log-likelihood", xmargin=0.02)
    return ax


def residuals(values: Series, *, ax: Axes | None = None) -> Axes:
    """Draws pseudo-residuals against normal quantiles, with the 95% band of a model that is right.

    Args:
        values: what `HMM.residuals` gives. All sequences and columns are pooled.
        ax: the axes to draw on; by default, new ones.

    Returns:
        The axes.

    Raises:
        ValueError: if every residual is missing.

    >>> residuals([1.5, -1.2]).lines[-1].get_xydata().round(2).tolist()
    [[-0.67, -1.2], [0.67, 1.5]]
    """
    values = np.asarray(read_sequences(values, "values")[0].values, float)
    ordered = np.sort(values[~np.isnan(values)])
    count = len(ordered)
    if count == 0:
        raise ValueError("values holds no residual that is not missing.")
    # Ranks that are even on the horizontal axis keep every point of the tails.
    ranks = np.unique((special.ndtr(np.linspace(-6, 6, 4 * BINS)) * count).astype(int))
    ranks = ranks[ranks < count]
    quantiles = special.ndtri((ranks + 0.5) / count)
    band = (special.ndtri(special.betaincinv(ranks + 1, count - ranks, p)) for p in (0.025, 0.975))
    ax = ax or new_axes(4.5, 4)
    ax.fill_between(quantiles, *band, color=GREY, alpha=0.25, linewidth=0)
    ax.plot(quantiles, quantiles, color=GREY, linewidth=1)
    ax.plot(quantiles, ordered[ranks], ".", color=COLOURS[0], markersize=4)
    for end, marker, height in ((-np.inf, "v", 0.02), (np.inf, "^", 0.98)):
        # Data that the model rules out has no place on the axis, and is marked at its edge.
        if len(places := quantiles[ordered[ranks] == end]):
            edge = {"transform": ax.get_xaxis_transform(), "color": COLOURS[5]}
            ax.plot(places, np.full(len(places), height), marker, **edge)
    ax.set(xlabel="normal quantile", ylabel="pseudo-residual")
    return ax


def window_error(
    overlaps: Numbers,
    errors: Numbers,
    *,
    rate: float | None = None,
    bounds: Numbers | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws the error of windows against their overlap δ, on a logarithmic scale.

    Args:
        overlaps: the values of δ, of shape (N,).
        errors: the error at each, of shape (N,).
        rate: if given, a line falls like rate^δ from the first error.
        bounds: a bound at each overlap, of shape (N,).
        ax: the axes to draw on; by default, new ones.

    Returns:
        The axes.

    Raises:
        ValueError: if `overlaps` is not one series, or `errors` or `bounds` does not match it.

    >>> window_error([0, 2, 4], [1.0, 0.2, 0.05], rate=0.5).lines[-1].get_ydata().tolist()
    [1.0, 0.25, 0.0625]
    """
    overlaps = read_series(overlaps, "overlaps")
    errors = read_series(errors, "errors", len(overlaps))
    ax = ax or new_axes(5.5, 4)
    if bounds is not None:
        bounds = read_series(bounds, "bounds", len(overlaps))
        ax.plot(overlaps, bounds, "s-", color=COLOURS[1], markersize=4, label="bound")
    ax.plot(overlaps, errors, "o-", color=COLOURS[0], markersize=4, label="error")
    if rate is not None:
        fall = errors[0] * float(rate) ** (overlaps - overlaps[0])
        ax.plot(overlaps, fall, "--", color=GREY, label=f"rate {rate:.3g}")
    ax.set(xlabel="overlap δ", ylabel="distance from the unwindowed path", yscale="log")
    return side_legend(ax)
