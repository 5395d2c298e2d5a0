"""Semi-Markov filters that go on from where they stopped, in the middle of a stay."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.core.reader import Data
from jaxhmm.core.records import record
from jaxhmm.core.sequences import Sequences
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace
from jaxhmm.runtime.devices import take_rows
from jaxhmm.runtime.programs import compiled
from jaxhmm.trellis.ages import rounded
from jaxhmm.trellis.kernels.segments import for_each_step
from jaxhmm.trellis.kernels.semirings import LOG
from jaxhmm.trellis.kernels.stays import Stays
from jaxhmm.trellis.model import AbstractTrellis, StayLengths
from jaxhmm.trellis.resumption import AbstractWrapper

LogFilters = Float[AnyArray, "B C K A"]
# A filter under `jit` cannot add ages later, so each starts with so many, if they fit in all.
_SPARE_AGES, _SPARE_IN_ALL = 1024, 2**20


@record
class Ongoing(AbstractWrapper):
    """`chain`, with the filters that its sequences go on from."""

    chain: AbstractTrellis
    filters: LogFilters

    @property
    def log_ongoing(self) -> Float[Array, "B C K A"]:
        return jnp.asarray(self.filters)

    def stay_lengths(self) -> StayLengths | None:
        stays = self.chain.stay_lengths()
        return stays and stays._replace(spent=self.filters.shape[-1])


def go_on(chain: AbstractTrellis, data: Data, filters: LogFilters) -> tuple[Ongoing, Data]:
    """The chain and the data for sequences whose log filters stand at `filters`."""
    y, xp = data["y"], namespace(filters, data["y"].lengths)
    index = xp.where(_unstarted(xp.asarray(filters)), -1, xp.arange(len(y)))
    if xp is np:
        column = np.repeat(index, np.asarray(y.lengths))
    else:
        column = for_each_step(jnp.asarray(index), y.lengths, len(y.values))
    return Ongoing(chain, filters), data | {"resumes": y.with_values(column[:, None])}


def count_ages(needed: int, sequences: int, stays: StayLengths) -> int:
    """The ages of a filter that is to be resumed, given those that its own steps needed."""
    spare = min(_SPARE_AGES, _SPARE_IN_ALL // max(sequences, 1))
    return rounded(min(max(needed, spare), stays.longest))


def last_filters(
    chain: AbstractTrellis,
    rows: tuple[Float[AnyArray, "N K"], Float[AnyArray, "N K"]],
    y: Sequences,
    before: LogFilters,
) -> LogFilters:
    """Each sequence's last log filter, from the `StayFiltering` rows and the filter `before`."""
    xp, count = namespace(y.lengths), before.shape[-1]
    lengths = xp.asarray(y.lengths)
    places = (xp.cumsum(lengths)[:, None] - 1 - np.arange(count)[None]).clip(0).ravel()
    traced = is_traced(rows, places)
    entering, growth = (
        (jnp.asarray(x)[places] if traced else take_rows(x, places)).reshape(len(y), count, -1)
        for x in rows
    )
    return _last_filters(chain, entering, growth, lengths, before)


@compiled
def _last_filters(
    chain: AbstractTrellis,
    entering: Float[Array, "B A K"],
    growth: Float[Array, "B A K"],
    lengths: Int[Array, " B"],
    before: Float[Array, "B C K A"],
) -> Float[Array, "B C K A"]:
    """Row a of `entering` and of `growth` is that of the step a before the last."""
    _, laws, _, count = before.shape
    ages, steps = np.arange(count)[None, None, None], lengths[:, None, None, None]
    stays = chain.log_transition({"ages": jnp.arange(count, dtype=float)[None]})
    assert isinstance(stays, Stays)
    survival = jnp.pad(stays.survival[:, :, 0, :-1], [(0, 0), (0, 0), (1, 0)])
    lasting = jnp.broadcast_to(jnp.cumsum(survival, -1), before.shape)
    entering, growth = (jnp.swapaxes(x, 1, 2)[:, None].astype(float) for x in (entering, growth))
    grown = jnp.cumsum(jnp.where(ages < steps, growth, 0), -1)

    unstarted = _unstarted(before)[:, None, None, None]
    law = jnp.where(unstarted & (ages == steps - 1), laws - 1, 0)
    new = jnp.where(law == np.arange(laws)[None, :, None, None], entering + lasting, -jnp.inf)
    then = jnp.broadcast_to((ages - steps).clip(0), before.shape)
    old, lasted = (jnp.take_along_axis(x, then, -1) for x in (before, lasting))
    old = jnp.where(unstarted, -jnp.inf, old + LOG.divide(lasting, lasted))
    return jnp.where(steps > 0, jnp.where(ages < steps, new, old) + grown, before)


def with_ages(filters: LogFilters, count: int) -> LogFilters:
    """With at least so many ages."""
    widths = [(0, 0)] * 3 + [(0, max(count - filters.shape[-1], 0))]
    return namespace(filters).pad(filters, widths, constant_values=-np.inf)


def _unstarted(filters: LogFilters) -> Bool[AnyArray, " B"]:
    return filters[:, 0, 0, 0] == 1
