"""Counts of spikes in bins of time."""

from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Int

from jaxhmm.core.checks import finite_array, require
from jaxhmm.core.types import Numbers, SupportsArray
from jaxhmm.runtime.arrays import AnyArray

_MOST_COUNTS = 2**32


def bin_spikes(
    times: Numbers,
    width: float,
    *,
    units: Sequence[Hashable] | SupportsArray | None = None,
    start: float = 0.0,
    stop: float | None = None,
) -> Int[np.ndarray, "n N"]:
    """The number of spikes of each unit in [start + t·width, start + (t + 1)·width).

    A spike on an edge, to rounding, belongs to the later bin. Only whole bins are kept, since a
    shorter one would look like a drop in rate. The cost is O(spikes + nN).

    Args:
        times: spike times in any order, as one array or as a list with one array for each unit.
        width: the length of a bin, in the units of `times`.
        units: a label for each spike of one array. Columns follow `numpy.unique(units)`.
        start: where the first bin starts. Earlier spikes are left out.
        stop: where the recording ends; by default, with the bin of the last spike.

    Returns:
        The counts, of shape (n, N) for n bins and N units.

    Raises:
        ValueError: if a time is not finite, the labels do not match the spikes, or there would be
            more than 2³² counts.

    >>> bin_spikes([0.05, 0.3, 0.31, 0.12], 0.1, units=["a", "a", "a", "b"]).T.tolist()
    [[1, 0, 0, 2], [0, 1, 0, 0]]
    """
    width_, start_ = finite_array(width, "width"), finite_array(start, "start")
    require(width_ > 0, width_, "width", "it must be positive")
    times, columns, num_units = _read_spikes(times, units)

    def bin_of(time: AnyArray) -> np.ndarray:
        # 0.3 / 0.1 is just under 3 in binary.
        rounding = 4 * np.finfo(float).eps * (np.abs(time) + abs(start_))
        return np.floor((time - start_ + rounding) / width_)

    bins = bin_of(times)
    if stop is None:
        num_bins = np.max(bins, initial=-1) + 1
    else:
        stop_ = finite_array(stop, "stop")
        require(stop_ >= start_, stop_, "stop", f"it cannot come before start, {start}")
        num_bins = bin_of(stop_)
    if num_bins * num_units > _MOST_COUNTS:
        raise ValueError(
            f"A width of {width} from {start} on makes {num_bins:.3g} bins for each of {num_units} "
            "units. Check that width and times have the same units, and set start and stop."
        )
    inside = (bins >= 0) & (bins < num_bins)
    counts = np.zeros((int(num_bins), num_units), np.int32)
    np.add.at(counts, (bins[inside].astype(np.intp), columns[inside]), 1)
    return counts


def _read_spikes(
    times: Numbers, units: Sequence[Hashable] | SupportsArray | None
) -> tuple[np.ndarray, np.ndarray, int]:
    """Every spike's time and column, and the number of columns."""
    named, many = {"times": times}, False
    if isinstance(times, list | tuple) and len(times) > 0 and np.asarray(times[0]).ndim > 0:
        named, many = {f"times[{i}]": train for i, train in enumerate(times)}, True
    trains = [np.asarray(finite_array(train, name)) for name, train in named.items()]
    for name, train in zip(named, trains, strict=True):
        if train.ndim != 1:
            raise ValueError(f"{name} must be a flat array, but it has shape {train.shape}.")
    flat = np.concatenate(trains)
    if units is None:
        return flat, np.repeat(np.arange(len(trains)), list(map(len, trains))), len(trains)
    units = np.asarray(units)
    if many or units.shape != flat.shape:
        raise ValueError(
            f"units has shape {units.shape}, but it must label each spike in one flat array of "
            f"times, of which there are {len(flat)}."
        )
    require(units == units, np.full(len(flat), np.nan), "units", "every spike needs a label")
    labels, columns = np.unique(units, return_inverse=True)
    return flat, columns, len(labels)
