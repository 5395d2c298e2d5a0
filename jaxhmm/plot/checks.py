"""Figures that check a fit or an approximation."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from jaxhmm.core.sequences import read_sequences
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


def history(fit: Any, *, ax: Axes | None = None) -> Axes:
    """The log-likelihood at each step of a fit.

    >>> history([-30.0, -12.0, -11.5]).get_ylabel()
    'log-likelihood'
    """
    values = read_series(getattr(fit, "history", fit), "history")
    ax, steps = time_axes(ax, None, len(values))
    ax.plot(*outline(steps, values), color=COLOURS[0], marker="." if len(values) < 50 else "")
    ax.set(ylabel="log-likelihood", xmargin=0.02)
    return ax


def residuals(values: Any, *, ax: Axes | None = None) -> Axes:
    """Pseudo-residuals against normal quantiles, with the 95% band of a model that is right.

    >>> residuals([-1.2, 0.1, 0.4, 1.5]).get_xlabel()
    'normal quantile'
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
    overlaps: Any,
    errors: Any,
    *,
    rate: float | None = None,
    bounds: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The error of windows against their overlap δ, beside `bounds` and a fall like `rate`^δ.

    >>> window_error([0, 5, 10], [1.0, 0.1, 0.01], rate=0.63).get_yscale()
    'log'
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
