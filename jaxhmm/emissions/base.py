"""What an emission family provides, with working defaults for all but its density."""

import abc
from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxhmm.core.basis import Basis
from jaxhmm.core.sequences import Sequences, require_entries
from jaxhmm.core.summary import describe
from jaxhmm.emissions import numerical
from jaxhmm.runtime.arrays import AnyArray
from jaxhmm.runtime.buckets import bucket, repeat_rows
from jaxhmm.runtime.precision import data_condition
from jaxhmm.runtime.programs import compiled

# Time comes last in a block of data, so that XLA vectorises over it.
Block = Float[Array, "D T"]
Inputs = Float[Array, "F T"] | None
Weights = Float[Array, "K T"]
PerColumn = Float[Array, "K D T"]
Frozen = frozenset[str]
States = Int[Array, " T"]
Sums = tuple[Array, ...]
# Data as the user gives it, with time first.
Rows = Float[AnyArray, "N _"]
InputRows = Float[Array, "T F"] | None
HostRows = Float[np.ndarray, "N *columns"]
# Each demand on the data: the entries that meet it, and the demand in words.
Rules = list[tuple[Bool[np.ndarray, "N D"], str]]
# The natural size of a step in each parameter that is not a logarithm or a logit.
Units = dict[str, AnyArray]
Family: TypeAlias = "AbstractEmission | type[AbstractEmission] | Callable[..., AbstractEmission]"
# The steps that `why_impossible` scores at once.
_SEARCHED = 4096


class Imaginary(NamedTuple):
    """The weighted pseudo-observations that a prior adds to every state."""

    y: Float[np.ndarray, "D M"]
    weights: Float[np.ndarray, " M"]
    inputs: Float[np.ndarray, "F M"] | None

    def showing(self, y: Float[np.ndarray, "D M"], weights: Float[np.ndarray, " M"]) -> Self:
        """Other observations, for a family that ignores the inputs."""
        inputs = None if self.inputs is None else self.inputs[:, np.zeros(len(weights), int)]
        return self._replace(y=y, weights=weights, inputs=inputs)


class Floored(NamedTuple):
    """The statistics of a family whose spread can collapse, with the least spread to allow."""

    sums: Sums
    floor: Float[AnyArray, " D"]

    @classmethod
    def of(cls, y: Block, *sums: Array) -> Self:
        """A block's statistics. Their floor is 0 until `with_floor` sets it, so that they add."""
        return cls(sums, np.zeros(len(y), y.dtype))


class AbstractEmission(eqx.Module):
    """The law of one step's observation in each of K states.

    A family needs `num_states`, `event_shape` and `log_density`. With those alone it can be
    decoded, and fitted by gradients or by EM with a numerical M-step.
    """

    # Equinox would make a pytree of each bound method, which takes longer than a short call's work.
    __getattribute__ = object.__getattribute__

    @property
    @abc.abstractmethod
    def num_states(self) -> int:
        """K."""

    @property
    @abc.abstractmethod
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one step of data: () or (D,)."""

    @property
    def reads_inputs(self) -> bool:
        """Whether covariates play a part."""
        return True

    @abc.abstractmethod
    def log_density(self, y: Block, inputs: Inputs = None) -> Float[Array, "K T"]:
        """log p(y_t | state). NaN entries are marginalised; an invalid entry gives NaN.

        Every column is a step of the data, so y holds NaN only if the data does.
        """

    def check(self, data: Sequences, name: str) -> None:
        """Raises `ValueError` for the first invalid entry of `data.values`, of shape (N, D)."""
        y = np.asarray(data.values)
        for valid, rule in self.rules(y):
            require_entries(valid | np.isnan(y), data, name, rule)

    def rules(self, y: Float[np.ndarray, "N D"]) -> Rules:
        """For each demand on the data, the entries that meet it and the demand in words."""
        return [(np.isfinite(y), "it must be finite; mark a missing entry with NaN")]

    def why_impossible(self, data: Sequences, inputs: Sequences | None = None) -> str:
        """Names the first step of `data` that no state can emit, or is empty if there is none."""
        for start in range(0, len(data.values), _SEARCHED):
            rows = slice(start, start + _SEARCHED)
            y = np.asarray(data.values[rows])
            x = None if inputs is None else np.asarray(inputs.values[rows])
            impossible = np.flatnonzero(self._impossible(y, x))
            if len(impossible):
                # Scoring each column alone shows which one is the cause.
                row = impossible[0]
                step = np.ravel(y[row])
                alone = np.where(np.eye(len(step), dtype=bool), step, np.nan)
                culprits = self._impossible(alone, None if x is None else x[[row] * len(step)])
                column = np.argmax(culprits)
                value = f"{step[column]:.10g}" if culprits.any() else str(step.tolist())
                where = f" in column {column}" if culprits.any() and len(step) > 1 else ""
                return (
                    f"{data.place(start + int(row), 'y')}{where} is {value}, which no state can "
                    "emit. If training never showed it, fit with prior= to keep the score finite."
                )
        return ""

    def sample(
        self, key: PRNGKeyArray, states: States, inputs: InputRows = None
    ) -> Float[Array, "T *event"]:
        """One observation for each of `states`."""
        raise self._lacks("sample", "simulation")

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        """P(Y < y) and P(Y ≤ y), for each state and column."""
        raise self._lacks("cdf", "pseudo-residuals")

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        """Each column's mean and variance in each state. T is 1 if `inputs` play no part."""
        raise self._lacks("moments", "forecasts of observations")

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> PyTree:
        """What `m_step` needs of a block. The statistics of several blocks add."""
        return numerical.derivatives(self, lambda e: e.log_density(y, inputs), weights)

    def m_step(self, statistics: PyTree, frozen: Frozen = frozenset()) -> Self:
        """Parameters that raise Σ weights · log_density, given that those in `frozen` stay.

        The caller puts the frozen parameters back. A state of no weight keeps its parameters.
        """
        return numerical.newton_step(self, statistics, frozen)

    def collapsed(self, statistics: PyTree) -> Bool[Array, " K"]:
        """The states whose spread `m_step` would hold at a floor."""
        return jnp.zeros(self.num_states, bool)

    def with_floor(self, statistics: PyTree, floor: Float[Array, " D"]) -> PyTree:
        """`statistics` that also tell `m_step` the least spread to allow in each column."""

        def is_floored(part: PyTree) -> bool:
            return isinstance(part, Floored)

        return jax.tree.map(
            lambda part: part._replace(floor=floor) if is_floored(part) else part,
            statistics,
            is_leaf=is_floored,
        )

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        """The size of the numbers that `log_density` subtracts, in units of the noise.

        Above 1,000, a plain call works in float64. By default it is judged from the data.
        """
        read = [y, inputs] if self.reads_inputs and inputs is not None else [y]
        return max(map(data_condition, read))

    def rebased(self, basis: Basis) -> Self | None:
        """The same law as a function of other covariates, or `None` if the family cannot tell."""
        return None if self.reads_inputs else self

    def whitened(self, basis: Basis) -> Self | None:
        """The law of the data in another basis, or `None` if that is not in the family."""
        return None

    def pinned(self, frozen: Frozen) -> Self:
        """The same law, stored so that holding the `frozen` leaves holds those parameters."""
        return self

    def seeded(self, key: PRNGKeyArray, y: Block, weights: Weights, inputs: Inputs) -> PyTree:
        """`statistics` for a starting value, with any symmetry inside a state broken."""
        return self.statistics(y, weights, inputs)

    def imaginary(self, sample: Imaginary) -> Imaginary:
        """The data of a prior of strength 1, given a `sample` of the real data of weight 1."""
        return sample

    def embed(self, y: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N E"]:
        """Coordinates in which to cluster the data for starting values."""
        return y

    def sort_keys(self) -> Float[np.ndarray, "K N"]:
        """Numbers by which to put the states in order: by default, the first parameter."""
        by_state = (x for x in jax.tree.leaves(self) if np.shape(x)[:1] == (self.num_states,))
        return np.reshape(next(by_state, np.arange(self.num_states)), (self.num_states, -1))

    def reorder(self, order: Int[np.ndarray, " K"]) -> Self:
        """The same family, with the old state `order[k]` as state k."""

        def permute(leaf: AnyArray) -> AnyArray:
            by_state = np.shape(leaf)[:1] == (self.num_states,)
            return jax.device_put(np.asarray(leaf)[order]) if by_state else leaf

        return jax.tree.map(permute, self)

    @classmethod
    def template(cls, y: HostRows, num_states: int, inputs: HostRows | None) -> Self:
        """A member of the family that fits the shape and scale of `y`, which has time first."""
        raise ValueError(
            f"{cls.__name__} has no `template` method to size it from the data. "
            f"Pass an instance, {cls.__name__}(...), in place of the class."
        )

    @classmethod
    def family(cls, *arguments: object, **options: object) -> Callable[..., Self]:
        """The family with options, for `jaxhmm.fit`: `Binomial.family(trials=10)`, for one."""
        return lambda *data: cls.template(*data, *arguments, **options)

    def __repr__(self) -> str:
        return describe(self)

    def _impossible(self, y: np.ndarray, inputs: np.ndarray | None) -> Bool[np.ndarray, " N"]:
        return np.all(scores_on_host(self, y, inputs) == -np.inf, 0)

    def _lacks(self, method: str, purpose: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} needs a `{method}` for {purpose}.")


def scores_on_host(
    emission: AbstractEmission, y: np.ndarray, inputs: np.ndarray | None
) -> Float[np.ndarray, "K N"]:
    """`log_density` for known data with time first."""

    def block(rows: HostRows) -> AnyArray:
        return repeat_rows(rows.reshape(len(rows), -1), bucket(len(rows))).T

    scores = _log_density(emission, block(y), None if inputs is None else block(inputs))
    return np.asarray(scores)[:, : len(y)]


@compiled
def _log_density(emission: AbstractEmission, y: Block, inputs: Inputs) -> Float[Array, "K T"]:
    return emission.log_density(y, inputs)


def make_template(
    family: Family, y: HostRows, num_states: int, inputs: HostRows | None
) -> AbstractEmission:
    """An emission from a class, from a class's `family(...)`, or from an emission."""
    if isinstance(family, AbstractEmission):
        if family.num_states != num_states:
            raise ValueError(
                f"The emission has {family.num_states} states, but {num_states} are needed."
            )
        return family
    build = getattr(family, "template", None) if isinstance(family, type) else family
    if build is None or not callable(build):
        raise ValueError(
            f"family is {family!r}, but it must be one like emissions.Normal, or a list with one "
            "for each column."
        )
    return build(y, num_states, inputs)
