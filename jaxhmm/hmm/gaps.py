"""The rows that a chain in continuous time reads: each step's gap, and what was seen at its end."""

import numpy as np
from jaxtyping import Bool, Shaped

from jaxhmm.core.reader import Data
from jaxhmm.core.sequences import Sequences
from jaxhmm.core.times import check_order, in_unit, is_dated, time_before
from jaxhmm.hmm.transitions.continuous import ContinuousTime
from jaxhmm.hmm.transitions.gap_weights import MISSING, SEEN, UNWATCHED
from jaxhmm.runtime.arrays import AnyArray, is_traced, known, namespace
from jaxhmm.trellis.results import Clock


def read_gaps(
    transition: ContinuousTime,
    times: Sequences,
    data: Data,
    clock: Clock | None,
    name: str = "times",
) -> tuple[Sequences, Clock]:
    """The rows for `data`, which goes on from `clock`, and the clock after it."""
    times, clock = known((times, clock))
    xp, count = namespace(times, clock), len(times)
    values, lengths = xp.asarray(times.values), xp.asarray(times.lengths)
    if clock is not None and len(clock.time) != count:
        raise ValueError(f"previous is for {len(clock.time)} sequences, but there are {count}.")
    if not len(values):
        no = np.zeros(count, bool)
        return times.with_values(np.zeros((0, 2))), clock or Clock(np.zeros(count), no, no)
    if clock is not None and xp is np and not clock.started.any():
        clock = None
    if clock is not None and is_dated(values) != is_dated(clock.time):
        raise ValueError(f"{name} and the times before must be both dates, or both numbers.")
    ends, some = xp.cumsum(lengths), lengths > 0
    first, last = xp.minimum(ends - lengths, len(values) - 1), (ends - 1).clip(0)
    before = time_before(times, clock and xp.where(clock.started, clock.time, values[first]))
    if xp is np:
        check_order(times, np.asarray(before), name)
    gaps = in_unit(values - before, transition.unit, name)
    # Spare rows follow traced lengths, and repeat the first.
    gaps = xp.where(xp.arange(len(values)) < ends[-1], xp.where(values < before, np.nan, gaps), 0)

    kinds = _kinds(data) if transition.exact else np.full(len(values), UNWATCHED)
    xp = namespace(gaps, kinds)
    unseen = (xp.asarray(kinds)[last] != SEEN) & bool(transition.exact)
    after = Clock(values[last], some, unseen & some)
    if clock is not None:
        watched = xp.asarray(kinds)[first] != UNWATCHED
        gaps = gaps + _unless_contradicted(clock.unseen & some & watched)
        after = Clock(
            *(namespace(a, b, some).where(some, a, b) for a, b in zip(after, clock, strict=True))
        )
    return times.with_values(xp.stack([gaps, kinds], 1)), after


def _kinds(data: Data) -> Shaped[AnyArray, " N"]:
    """Whether each step is seen; and if not, whether a later one shows that no entry took place."""
    data = known(data)
    y, xp = data["y"], namespace(data)
    seen = ~xp.isnan(y.values).all(1)
    if "labels" in data:
        seen |= data["labels"].values[:, 0] >= 0
    ends, rows = xp.cumsum(xp.asarray(y.lengths)), xp.arange(len(seen))
    counts = xp.cumsum(seen)
    last = ends[xp.minimum(xp.searchsorted(ends, rows, side="right"), len(ends) - 1)] - 1
    return xp.where(seen, SEEN, xp.where(counts[last] > counts, MISSING, UNWATCHED))


def _unless_contradicted(flags: Bool[AnyArray, " B"]) -> AnyArray | int:
    """A filter that ended unseen has allowed for entries, which a later record rules out."""
    if is_traced(flags):
        return namespace(flags).where(flags.any(), np.nan, 0)
    if flags.any():
        raise ValueError(
            "The steps before ended with missing ones, so an exact state may have been entered "
            "unseen. To go on from them, leave out the steps at which nothing was seen."
        )
    return 0
