"""Binary neurons of which two groups fire together."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.core import densities
from jaxhmm.core.checks import finite_array, require
from jaxhmm.core.records import replace
from jaxhmm.core.types import Numbers
from jaxhmm.runtime import devices, mapped
from jaxhmm.runtime.arrays import AnyArray, is_traced, to_device
from jaxhmm.statespace.algebra.matrices import Path, Stack, where_rows
from jaxhmm.statespace.observations.base import AbstractObservation, Data
from jaxhmm.statespace.observations.families import Bernoulli
from jaxhmm.statespace.spiking.normaliser import SILENT, Fields, log_normaliser, sample_groups


class CoupledSpiking(AbstractObservation):
    """p(y | x) ∝ exp(Σ ηᵢ yᵢ + θ S_P S_Q), for N neurons and the spike counts S of two groups.

    The state is x = (x¹, ..., xᴺ, x^PQ, x^z), with ηᵢ = offsetᵢ + xⁱ + x^z z and
    θ = coupling_scale · x^PQ. The stimulus z is passed as `inputs=`, and is zero without it.
    The normaliser is exact to rounding. A step costs O(N) times the largest likely count while
    firing is sparse, which is checked at run time, and O(N²) otherwise.

    Args:
        group_p, group_q: the columns of y in each group. They must not overlap.
        offset: a scalar or (N,). `None` fixes it at zero.
        coupling_scale: a fixed number, by default 1 / √(N_P N_Q).

    Raises:
        ValueError: if a group is empty, or a column is in the groups twice.

    >>> CoupledSpiking(group_p=[0, 1, 2], group_q=[3, 4], offset=-2.0).state_dim(6)
    8
    """

    group_p: tuple[int, ...] = eqx.field(static=True)
    group_q: tuple[int, ...] = eqx.field(static=True)
    offset: Float[Array, "*N"] | None
    coupling_scale: float = eqx.field(static=True)
    # Whether the data is known to hold no step at which the groups are only partly missing.
    _complete: bool = eqx.field(static=True, repr=False)

    def __init__(
        self,
        group_p: Numbers,
        group_q: Numbers,
        offset: Numbers | None = 0.0,
        coupling_scale: float | None = None,
    ) -> None:
        self.group_p, self.group_q = _group(group_p, "group_p"), _group(group_q, "group_q")
        columns, uses = np.unique(self._grouped, return_counts=True)
        if np.any(uses > 1):
            raise ValueError(
                f"Column {columns[uses > 1][0]} appears twice in group_p and group_q, but a neuron "
                "can belong to a group only once, and to one group only."
            )
        self.offset = None if offset is None else to_device(finite_array(offset, "offset"))
        default = float((len(self.group_p) * len(self.group_q)) ** -0.5)
        scale = default if coupling_scale is None else coupling_scale
        self.coupling_scale = float(finite_array(scale, "coupling_scale"))
        self._complete = False

    @property
    def convex(self) -> bool:
        # Summing over missing neurons subtracts a second convex normaliser.
        return self._complete

    def state_dim(self, channels: int) -> int:
        return channels + 2

    def num_channels(self, dim: int | None, steps: int) -> int:
        if dim is not None:
            return dim - 2
        return max(max(self._grouped) + 1, 0 if self.offset is None else self.offset.size)

    def for_data(self, y: Float[AnyArray, "T N"]) -> Self:
        if max(self._grouped) >= y.shape[1]:
            raise ValueError(
                f"The groups name column {max(self._grouped)}, but y has only {y.shape[1]} columns."
            )
        return replace(self, _complete=y.dtype.kind != "f" or self._all_or_none(y))

    def split(self, steps: int, channels: int, inputs: int) -> tuple[Self, dict[str, AnyArray]]:
        if inputs > 1:
            raise ValueError(f"inputs has {inputs} columns, but the stimulus is one number a step.")
        if self.offset is not None and self.offset.shape not in ((), (channels,)):
            raise ValueError(
                f"offset has shape {self.offset.shape}, but it must be a scalar or have one entry "
                f"for each of y's {channels} columns."
            )
        return self, {}

    check = Bernoulli.check

    def energy(self, x: Path, data: Data) -> Float[Array, "T 1"]:
        (eta_p, eta_q, coupling), eta_rest = self._fields(x, data)
        y_p, y_q, y_rest = self._by_group(data.y)
        count_p, count_q = jnp.nansum(y_p, 1), jnp.nansum(y_q, 1)
        score = coupling * count_p * count_q
        for eta, y in ((eta_p, y_p), (eta_q, y_q)):
            score += jnp.sum(jnp.where(y == 1, eta, 0), 1)
        if not self._complete:
            # The missing neurons form a model of the same kind, driven by the spikes seen.
            hidden_p = jnp.where(jnp.isnan(y_p), eta_p + (coupling * count_q)[:, None], SILENT)
            hidden_q = jnp.where(jnp.isnan(y_q), eta_q + (coupling * count_p)[:, None], SILENT)
            score += log_normaliser((hidden_p, hidden_q, coupling))
        seen = ~(jnp.isnan(y_p).all(1) & jnp.isnan(y_q).all(1))
        # Steps with nothing seen, padding among them, must not force the full sum on a chunk.
        fields = (
            where_rows(seen, eta_p, SILENT),
            where_rows(seen, eta_q),
            where_rows(seen, coupling),
        )
        alone = densities.bernoulli_logit(jnp.nan_to_num(y_rest), eta_rest)
        alone = jnp.sum(jnp.where(jnp.isnan(y_rest), 0, alone), 1)
        return (where_rows(seen, log_normaliser(fields) - score) - alone)[:, None]

    def curvature(self, x: Path, data: Data, dense: bool) -> Stack:
        if dense:
            return super().curvature(x, data, dense)

        def along(direction: Array) -> tuple[Path, Path]:
            tangent = jnp.broadcast_to(direction[None], x.shape)
            return jax.jvp(lambda x: self.gradient(x, data), (x,), (tangent,))

        shared = jnp.eye(2, x.shape[1], x.shape[1] - 2, x.dtype)
        gradient, columns = jax.vmap(along, out_axes=(None, 2))(shared)
        rate = jnp.clip(jnp.nan_to_num(gradient[:, :-2] + data.y), 0, 1)
        variances = jnp.abs(jnp.diagonal(columns[:, -2:], axis1=1, axis2=2))
        return jnp.concatenate([rate * (1 - rate), variances], 1)

    def stiffness(self, x: Path, data: Data) -> Path:
        # A covariance matrix of three blocks lies below three times its block diagonal. A global
        # bound would have to allow for every neuron firing at once, and would stall every step.
        return 3 * jnp.maximum(2 * self.curvature(x, data, dense=False), 0.25)

    def sample(self, key: PRNGKeyArray, x: Path, data: Data) -> Array:
        groups_key, rest_key = jax.random.split(key)
        fields, eta_rest = self._fields(x, data)
        rest = jax.random.bernoulli(rest_key, jax.nn.sigmoid(eta_rest), mode="high")
        spikes = jnp.concatenate([*sample_groups(groups_key, fields), rest], 1)
        return spikes[:, np.argsort(np.concatenate(self._columns(spikes.shape[1])))]

    @property
    def _grouped(self) -> list[int]:
        return [*self.group_p, *self.group_q]

    def _columns(self, channels: int) -> list[np.ndarray]:
        """The smaller group, whose counts are enumerated, then the larger, then the rest."""
        groups = sorted((self.group_p, self.group_q), key=len)
        return [*map(np.array, groups), np.setdiff1d(np.arange(channels), self._grouped)]

    def _by_group(self, values: AnyArray) -> list:
        # A slice, where the columns allow it, has a far cheaper derivative than a gather.
        return [values[:, _as_slice(columns)] for columns in self._columns(values.shape[1])]

    def _fields(self, x: Path, data: Data) -> tuple[Fields, Array]:
        eta = x[:, :-2] if data.inputs is None else x[:, :-2] + x[:, -1:] * data.inputs
        eta_p, eta_q, eta_rest = self._by_group(
            eta if self.offset is None else eta + self.offset.reshape(1, -1)
        )
        return (eta_p, eta_q, self.coupling_scale * x[:, -2]), eta_rest

    def _all_or_none(self, y: AnyArray) -> bool:
        if is_traced(y) or devices.spans_processes(y):
            return False
        y = np.asanyarray(y)
        blocks = (np.isnan(y[rows][:, self._grouped]) for rows in mapped.blocks(y))
        return all(np.array_equal(missing.any(1), missing.all(1)) for missing in blocks)


def _group(columns: Numbers, name: str) -> tuple[int, ...]:
    values = np.asarray(finite_array(columns, name))
    if values.ndim != 1 or len(values) == 0 or np.asarray(columns).dtype == bool:
        raise ValueError(f"{name} must be a flat list of at least one column number of y.")
    whole = (values >= 0) & (values < 2**31) & (values % 1 == 0)
    require(whole, values, name, "it must be a column number")
    return tuple(values.astype(int).tolist())


def _as_slice(columns: np.ndarray) -> slice | np.ndarray:
    in_a_row = len(columns) > 0 and np.all(np.diff(columns) == 1)
    return slice(columns[0], columns[-1] + 1) if in_a_row else columns
