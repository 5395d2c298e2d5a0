"""What the figures share: axes, colours, legends, and the reduction of long series."""

import datetime
from collections.abc import Sequence
from typing import cast

import matplotlib as mpl
import numpy as np
from matplotlib import dates, patches, pyplot, ticker
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba_array

from jaxhmm.core.frames import Table
from jaxhmm.core.sequences import read_sequences
from jaxhmm.core.types import Numbers, Series

# The colours of Okabe and Ito, which stay apart under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")
GREY = "#777777"
BINS = 1000
_MOST_IN_LEGEND = 12


def read_series(values: Series, name: str, length: int | None = None) -> np.ndarray:
    data, _ = read_sequences(values, name)
    series = np.asarray(data.values, float)
    if len(data) != 1 or not 0 < series.size == len(series) == (length or len(series)):
        raise ValueError(
            f"{name} must be one series of shape ({length or 'T'},), but it holds {len(data)} with "
            f"shape {series.shape} in all. Pick one sequence and one column."
        )
    return series.ravel()


def bin_starts(length: int) -> np.ndarray:
    return np.arange(0, length, max(length // BINS, 1))


def outline(time: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A line that looks like the whole series: it visits the extremes of each bin."""
    starts = bin_starts(len(values))
    if len(values) <= 4 * BINS:
        return time, values
    extremes = [extreme.reduceat(values, starts) for extreme in (np.fmin, np.fmax)]
    return np.repeat(time[starts], 2), np.ravel(extremes, order="F")


def new_axes(width: float, height: float) -> Axes:
    ax = pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def own_time(*sources: object) -> Numbers | None:
    """The pandas index of the first of the `sources` that has one of numbers or of dates."""
    for source in sources:
        rows = getattr(source, "_rows", None)
        index = getattr(source, "index", None) if rows is None else rows.index
        if hasattr(index, "is_monotonic_increasing"):
            index = cast(Table, index)
            timed = index.dtype.kind in "iufM" or hasattr(index, "start_time")
            counting = index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))
            return index if timed and index.is_monotonic_increasing and not counting else None
    return None


def time_axes(ax: Axes | None, time: Numbers | None, length: int) -> tuple[Axes, np.ndarray]:
    # pandas' periods, such as months, are drawn where they begin.
    starts = getattr(getattr(time, "dt", time), "start_time", time)
    places = np.arange(length) if time is None else np.asarray(starts)
    if len(places) != length:
        raise ValueError(f"time has {len(places)} entries, but the series has {length} steps.")
    ax = ax or new_axes(8, 2.8)
    ax.set_xmargin(0.005)
    if time is None:
        ax.set_xlabel("step")
        ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        ax.xaxis.set_major_formatter("{x:,.0f}")
    elif places.dtype.kind == "M" or isinstance(places[0], datetime.date):
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator())
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    return ax, places


def state_colours(count: int) -> np.ndarray:
    if count <= len(COLOURS):
        return to_rgba_array(COLOURS[:count])
    return mpl.colormaps["viridis"](np.linspace(0, 1, count))


def state_names(names: Sequence | None, count: int, prefix: str) -> list[str]:
    if names is not None and len(names) != count:
        raise ValueError(f"names has {len(names)} entries, but there are {count} states.")
    return [f"{prefix}{k}" for k in range(count)] if names is None else list(map(str, names))


def state_legend(ax: Axes, colours: np.ndarray, names: Sequence | None) -> Axes:
    names = state_names(names, len(colours), "state ")
    if len(names) <= _MOST_IN_LEGEND:
        return side_legend(ax, [patches.Patch(color=colour) for colour in colours], names)
    scale = ScalarMappable(Normalize(0, len(names) - 1), "viridis")
    ax.figure.colorbar(
        scale, ax=ax, label="state", pad=0.01, ticks=ticker.MaxNLocator(integer=True)
    )
    return ax


def side_legend(ax: Axes, *entries: Sequence) -> Axes:
    legend = ax.legend(*entries, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A name with dollar signs is not a formula.
    return ax
