"""The times of users' observations, as numbers or dates, and the gaps between them."""

import datetime

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Shaped

from jaxhmm.core.containers import as_array, split_sequences
from jaxhmm.core.frames import Table, joined_groups
from jaxhmm.core.sequences import Sequences, concatenate
from jaxhmm.core.types import Series
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace

_DAY = 86400.0
_SECONDS = {
    "years": 365.25 * _DAY,
    "months": 365.25 * _DAY / 12,
    "weeks": 7 * _DAY,
    "days": _DAY,
    "hours": 3600.0,
    "minutes": 60.0,
    "seconds": 1.0,
    "milliseconds": 1e-3,
    "microseconds": 1e-6,
    "nanoseconds": 1e-9,
}


def check_unit(unit: str | None) -> None:
    if unit is not None and not (isinstance(unit, str) and unit in _SECONDS):
        raise ValueError(f"unit is {unit!r}, but it must be one of: {', '.join(_SECONDS)}.")


def read_times(times: Series, name: str = "times") -> Sequences:
    """Numbers, or NumPy's dates or durations. They keep their type, for exact differences."""
    if hasattr(times, "ngroups"):  # pandas' groupby
        table, rows = joined_groups(times)
        times = Sequences.packed(as_times(table, name), rows.lengths)
    elif not isinstance(times, Sequences):
        parts = [as_times(part, name) for part in split_sequences(times) or [times]]
        if len({part.dtype.kind if is_dated(part) else "" for part in parts if part.size}) > 1:
            raise ValueError(f"{name} mixes numbers, dates and durations. Use one kind throughout.")
        kind = next((part.dtype for part in parts if part.size), np.dtype(float))
        times = concatenate([part if part.size else np.zeros(0, kind) for part in parts], name)
    if (shape := times.values.shape[1:]) not in ((), (1,)):
        raise ValueError(f"{name} must hold one time for each step, but a step has shape {shape}.")
    return times.with_values(times.values.reshape(-1) if shape else times.values)


def as_times(times: Table, name: str) -> AnyArray:
    """One array of them. Dates with a time zone are taken to UTC."""
    kind = getattr(times, "dtype", None)
    if is_traced(times):
        return jnp.asarray(times)
    values = np.asanyarray(times, kind.base if getattr(kind, "tz", None) else None)  # pyright: ignore
    sample = next((x for x in values.flat if x is not None), None)
    if values.dtype.kind == "O" and isinstance(sample, datetime.date | datetime.timedelta):
        plain = np.frompyfunc(_without_zone, 1, 1)(values)
        values = np.asarray(plain, "m8[us]" if isinstance(sample, datetime.timedelta) else "M8[us]")
    if is_dated(values):
        # Months and years are no fixed number of seconds, but they begin on days.
        coarse = values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in "YM"
        return values.astype("M8[D]") if coarse else values
    if isinstance(sample, str) or hasattr(sample, "start_time"):
        raise ValueError(
            f"{name} holds {sample!r}, but it must hold numbers or dates. Convert text with "
            "pandas.to_datetime, and periods with to_timestamp."
        )
    return np.asarray(as_array(times, name))


def is_dated(values: AnyArray) -> bool:
    return values.dtype.kind in "mM"


def in_unit(gaps: AnyArray, unit: str | None, name: str) -> Float[AnyArray, "..."]:
    """Differences of times, as numbers."""
    if not is_dated(gaps):
        return gaps.astype(float)
    if unit is None:
        raise ValueError(
            f"{name} holds dates or durations, so the rates need a unit: give ContinuousTime one, "
            'such as unit="days" or unit="years".'
        )
    return np.asarray(gaps) / np.timedelta64(1, "s") / _SECONDS[unit]


def typical_gap(gaps: Float[AnyArray, " N"]) -> float:
    """The median of the positive gaps, or 1 if there are none."""
    return float(np.median(gaps[gaps > 0])) if np.any(gaps > 0) else 1


def time_before(times: Sequences, earlier: Shaped[AnyArray, " B"] | None) -> Shaped[AnyArray, " N"]:
    """The time of the step before each. A first step has its own, or else the `earlier` one."""
    xp = namespace(times, earlier)
    values, lengths = xp.asarray(times.values), xp.asarray(times.lengths)
    starts = xp.cumsum(lengths) - lengths
    if xp is np:
        before, some = np.roll(values, 1), lengths > 0
        heads = values[starts[some]] if earlier is None else earlier[some]
        before = before.astype(np.result_type(before, heads))
        before[starts[some]] = heads
        return before
    heads = values[starts] if earlier is None else earlier
    before = jnp.roll(values, 1).astype(jnp.result_type(values, heads))
    return before.at[jnp.where(lengths > 0, starts, len(values))].set(heads, mode="drop")


def check_order(times: Sequences, before: Shaped[np.ndarray, " N"], name: str) -> None:
    """Raises `ValueError` for the first known time that is missing or goes backwards."""
    values = np.asarray(times.values)
    if not (finite := np.isfinite(values)).all():
        row = int(np.argmin(finite))
        raise ValueError(
            f"{times.place(row, name)} is {values[row]}, but every step needs a time. Leave out "
            "the step, or fill in its time."
        )
    if (backwards := values < before).any():
        row = int(np.argmax(backwards))
        raise ValueError(
            f"{times.place(row, name)} is {values[row]}, which is earlier than the step before, at "
            f"{before[row]}. Sort by time, and give each subject a sequence of its own."
        )


def _without_zone(time: Table) -> Table:
    if time is None or time != time:
        return None
    if getattr(time, "tzinfo", None) is None:
        return time
    return time.astimezone(datetime.UTC).replace(tzinfo=None)
