"""Many filters that go on from where they stopped."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.core.reader import Data
from jaxhmm.core.records import record
from jaxhmm.core.sequences import Sequences
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, namespace
from jaxhmm.runtime.devices import take_rows
from jaxhmm.runtime.programs import compiled
from jaxhmm.trellis import drift
from jaxhmm.trellis.kernels.potentials import Columns
from jaxhmm.trellis.kernels.semirings import LOG
from jaxhmm.trellis.kernels.structures import AbstractStructure
from jaxhmm.trellis.model import AbstractTrellis, Zeros
from jaxhmm.trellis.results import is_unstarted


class AbstractWrapper(AbstractTrellis):
    """A `chain` that is resumed. It is that chain in all but its start."""

    chain: AbstractTrellis

    @property
    def num_states(self) -> int:
        return self.chain.num_states

    @property
    def varies(self) -> bool:
        return self.chain.varies

    @property
    def allows_nan(self) -> bool:
        return self.chain.allows_nan

    @property
    def initial_varies(self) -> bool:
        return self.chain.initial_varies

    def log_initial(self, columns: Columns) -> Float[Array, "K #T"]:
        return self.chain.log_initial(columns)

    def log_transition(self, columns: Columns) -> AbstractStructure:
        return self.chain.log_transition(columns)

    def log_likelihoods(self, columns: Columns) -> Float[Array, "K T"]:
        return self.chain.log_likelihoods(columns)

    def zeros(self) -> Zeros:
        return self.chain.zeros()

    def mixing_rate(self) -> float:
        return self.chain.mixing_rate()

    def needs_float64(self, data: Data) -> bool:
        return self.chain.needs_float64(data) or drift.remembers(self)

    def check(self, data: Data) -> None:
        self.chain.check(data)

    def why_impossible(self, data: Data) -> str:
        return self.chain.why_impossible(data)


@record
class Resumed(AbstractWrapper):
    """`chain`, with each sequence's own first law. The data holds that, as its "entry".

    The data also marks the first steps of sequences that are still "unstarted".
    """

    chain: AbstractTrellis

    @property
    def initial_varies(self) -> bool:
        return True

    def log_initial(self, columns: Columns) -> Float[Array, "K T"]:
        return columns["entry"]

    def log_scale(self, columns: Columns, first: Bool[Array, " T"]) -> Float[Array, " T"] | None:
        return self.chain.log_scale(columns, columns["unstarted"][0] > 0)


def resume(
    chain: AbstractTrellis, data: Data, log_last: Float[AnyArray, "B K"]
) -> tuple[Resumed, Data]:
    """The chain and the data for sequences whose log filters stand at `log_last`."""
    y, xp = data["y"], namespace(data, chain, log_last)
    size, lengths = len(y.values), xp.asarray(y.lengths)
    starts = xp.cumsum(lengths) - lengths
    rows = {
        name: xp.asarray(part.values)[xp.minimum(starts, size - 1)] for name, part in data.items()
    }
    entries = xp.asarray(_predict(chain, rows, log_last))
    # Empty sequences write to a spare row.
    places, table = xp.where(lengths > 0, starts, size), xp.zeros((size + 1, entries.shape[1]))
    if isinstance(table, np.ndarray):
        table[places] = entries
    else:
        table = table.at[places].set(entries)
    extra = {"entry": table[:size, 1:], "unstarted": table[:size, :1]}
    return Resumed(chain), data | {name: y.with_values(x) for name, x in extra.items()}


def last_rows(
    values: Float[AnyArray, "N K"], y: Sequences, otherwise: Float[AnyArray, "#B K"]
) -> Float[AnyArray, "B K"]:
    """The row of each sequence's last step, or `otherwise` if it has none."""
    xp = namespace(values, y.lengths, otherwise)
    lengths = xp.asarray(y.lengths)
    if len(values) == 0:
        return xp.broadcast_to(xp.asarray(otherwise), (len(y), values.shape[1]))
    ends = xp.maximum(xp.cumsum(lengths) - 1, 0)
    rows = (
        xp.asarray(values)[ends] if is_traced(values, ends) else take_rows(values, np.asarray(ends))
    )
    rows = rows.astype(values.dtype)
    return xp.where(lengths[:, None] > 0, rows, xp.asarray(otherwise))


@compiled
def _predict(
    chain: AbstractTrellis, rows: dict[str, Float[Array, "B _"]], log_last: Float[Array, "B K"]
) -> Float[Array, "B 1+K"]:
    """Whether each sequence is unstarted, and the log law of its next state."""
    columns = {name: part.T.astype(float_dtype()) for name, part in rows.items()}
    transitions = chain.log_transition(columns if chain.varies else {}).convert(LOG)
    unstarted = is_unstarted(log_last)[None]
    laws = transitions.multiply(LOG, log_last.T, reverse=False)
    return jnp.concatenate([unstarted, jnp.where(unstarted, chain.log_initial(columns), laws)]).T
