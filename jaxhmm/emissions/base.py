"""What an emission family provides, with working defaults for all but its density."""

import abc
from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxhmm.core.basis import Basis
from jaxhmm.core.parts import AbstractPart
from jaxhmm.core.sequences import Sequences, require_entries
from jaxhmm.core.summary import describe
from jaxhmm.emissions import numerical
from jaxhmm.runtime.arrays import AnyArray, namespace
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

    def including(self, value: float, like: Bool[AnyArray, "D M"]) -> Self:
        """With `value` as the first entry of each column that shows none `like` it."""
        chosen = ~like.any(1, keepdims=True) & (np.arange(len(self.weights)) == 0)[None]
        return self._replace(y=namespace(self.y).where(chosen, value, self.y))


class Floored(NamedTuple):
    """The statistics of a family whose spread can collapse, with the least spread to allow."""

    sums: Sums
    floor: Float[AnyArray, " D"]

    @classmethod
    def of(cls, y: Block, *sums: Array) -> Self:
        """A block's statistics. Their floor is 0 until `with_floor` sets it, so that they add."""
        return cls(sums, np.zeros(len(y), y.dtype))


class AbstractEmission(AbstractPart):
    """The law of one step's observation in each of K states.

    A family needs `num_states`, `event_shape` and `log_density`. With those alone it can be
    decoded, and fitted by gradients or by EM with a numerical M-step. The other methods are
    optional. Those that take a block of data, with time last, run under `jit`.

    >>> class Laplace(AbstractEmission):
    ...     location: jax.Array
    ...     num_states, event_shape = 2, ()
    ...
    ...     def log_density(self, y, inputs=None):
    ...         terms = -abs(y - self.location[:, None]) - np.log(2)
    ...         return jnp.where(jnp.isnan(y), 0, terms)
    >>> print(Laplace(np.array([0.0, 4.0])).log_density(np.array([[1.0, np.nan]])))
    [[-1.6931472  0.       ]
     [-3.6931472  0.       ]]
    """

    @property
    @abc.abstractmethod
    def num_states(self) -> int:
        """The number of states, K."""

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
        """log p(y_t | state k), with NaN entries marginalised.

        Every column is a step of the data, so y holds NaN only if the data does.

        Args:
            y: a block of data, of shape (D, T).
            inputs: its covariates, of shape (F, T), or `None`.

        Returns:
            Shape (K, T). It is NaN at a step that has an invalid entry.

        >>> from jaxhmm.emissions import Normal
        >>> print(Normal([0.0, 4.0], 1.0).log_density(np.array([[0.0, np.nan]])))
        [[-0.9189385  0.       ]
         [-8.918939   0.       ]]
        """

    def check(self, data: Sequences, name: str) -> None:
        """Checks known data against `rules`.

        Args:
            data: sequences whose `values` have shape (N, D).
            name: what the message calls them.

        Raises:
            ValueError: for the first entry that breaks a rule and is not NaN.
        """
        y = np.asarray(data.values)
        for valid, rule in self.rules(y):
            require_entries(valid | np.isnan(y), data, name, rule)

    def rules(self, y: Float[np.ndarray, "N D"]) -> Rules:
        """The demands that the family makes of its data.

        Args:
            y: known data, of shape (N, D).

        Returns:
            For each demand, which entries meet it, of shape (N, D), and the demand in words.

        >>> from jaxhmm.emissions import Poisson
        >>> [(valid, rule)] = Poisson([2.0, 10.0]).rules(np.array([[3.0], [0.5]]))
        >>> valid.tolist()
        [[True], [False]]
        >>> rule
        'it must be a whole number of at least 0; mark a missing entry with NaN'
        """
        return [(np.isfinite(y), "it must be finite; mark a missing entry with NaN")]

    def why_impossible(self, data: Sequences, inputs: Sequences | None = None) -> str:
        """Explains a log-likelihood of -inf, if one observation is the cause.

        Args:
            data: known observations.
            inputs: their covariates, if the family reads any.

        Returns:
            A sentence that names the first step that no state can emit, or "" if there is none.
        """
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
        """Draws one observation in each of `states`.

        Args:
            key: a JAX random key.
            states: shape (T,).
            inputs: covariates of shape (T, F), with time first, or `None`.

        Returns:
            Shape (T, *event_shape).

        Raises:
            NotImplementedError: unless the family defines it.
        """
        raise self._lacks("sample", "simulation")

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        """The distribution function of each column in each state, for pseudo-residuals.

        Args:
            y: a block of data, of shape (D, T).
            inputs: its covariates, of shape (F, T), or `None`.

        Returns:
            P(Y < y) and P(Y ≤ y), each of shape (K, D, T).

        Raises:
            NotImplementedError: unless the family defines it.
        """
        raise self._lacks("cdf", "pseudo-residuals")

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        """The moments of each column in each state, for forecasts.

        Args:
            inputs: covariates of shape (F, T), or `None`.

        Returns:
            The means and the variances, each of shape (K, D, T). T is 1 where they are constant.

        Raises:
            NotImplementedError: unless the family defines it.

        >>> from jaxhmm.emissions import Normal
        >>> mean, variance = Normal([0.0, 4.0], [1.0, 2.0]).moments()
        >>> mean.tolist(), variance.tolist()
        ([[[0.0]], [[4.0]]], [[[1.0]], [[4.0]]])
        """
        raise self._lacks("moments", "forecasts of observations")

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> PyTree:
        """The sufficient statistics of a block, for `m_step`.

        Args:
            y: a block of data, of shape (D, T).
            weights: each state's weight at each step, of shape (K, T).
            inputs: its covariates, of shape (F, T), or `None`.

        Returns:
            A pytree of arrays that adds over blocks. By default it holds the first two
            derivatives of Σ weights · log_density.

        Raises:
            ValueError: by default, if the family has more than 500 parameters.
        """
        return numerical.derivatives(self, lambda e: e.log_density(y, inputs), weights)

    def m_step(self, statistics: PyTree, frozen: Frozen = frozenset()) -> Self:
        """Raises Σ weights · log_density: by default, with one Newton step.

        Args:
            statistics: the sum of `statistics` over the blocks.
            frozen: the names of parameters that stay. The caller puts their values back.

        Returns:
            The family with new parameters. A state of no weight keeps its own.

        >>> from jaxhmm.emissions import Bernoulli
        >>> coin, tosses = Bernoulli([0.5, 0.5]), np.array([[0.0, 1.0]])
        >>> statistics = coin.statistics(tosses, weights=np.array([[1.0, 1.0], [0.0, 1.0]]))
        >>> coin.m_step(statistics).probs.tolist()
        [0.5, 1.0]
        """
        return numerical.newton_step(self, statistics, frozen)

    def collapsed(self, statistics: PyTree) -> Bool[Array, " K"]:
        """Finds the states whose spread `m_step` would hold at a floor.

        Args:
            statistics: as for `m_step`.

        Returns:
            Booleans of shape (K,).
        """
        return jnp.zeros(self.num_states, bool)

    def with_floor(self, statistics: PyTree, floor: Float[Array, " D"]) -> PyTree:
        """Tells `m_step` the least spread to allow.

        Args:
            statistics: the sum of `statistics` over the blocks.
            floor: the least standard deviation of each column, of shape (D,).

        Returns:
            `statistics`, with the floor set in each part that is a `Floored`.
        """

        def is_floored(part: PyTree) -> bool:
            return isinstance(part, Floored)

        return jax.tree.map(
            lambda part: part._replace(floor=floor) if is_floored(part) else part,
            statistics,
            is_leaf=is_floored,
        )

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        """The condition number of `log_density`. Above 1,000, a plain call works in float64.

        Args:
            y: known data, of shape (N, D).
            inputs: its covariates, of shape (N, F), or `None`.

        Returns:
            The size of the numbers that are subtracted, in units of the noise. By default it is
            judged from the data.

        >>> from jaxhmm.emissions import Normal
        >>> Normal([0.0, 101325.0], 1.0).condition(np.zeros((0, 1)), None)
        101325.0
        """
        read = [y, inputs] if self.reads_inputs and inputs is not None else [y]
        return max(map(data_condition, read))

    def rebased(self, basis: Basis) -> Self | None:
        """Changes the basis of the covariates, so that a fit is well conditioned.

        Args:
            basis: the new covariates in terms of the old.

        Returns:
            The same law as a function of the new ones, or `None` if the family cannot tell.
        """
        return None if self.reads_inputs else self

    def whitened(self, basis: Basis) -> Self | None:
        """Changes the basis of the observations, so that a fit is well conditioned.

        Args:
            basis: the new columns in terms of the old.

        Returns:
            The law of the new columns, or `None` if that is not in the family.
        """
        return None

    def pinned(self, frozen: Frozen) -> Self:
        """Prepares the family for a fit that holds some parameters.

        Args:
            frozen: their names.

        Returns:
            The same law, stored so that holding those leaves holds those parameters.
        """
        return self

    def seeded(self, key: PRNGKeyArray, y: Block, weights: Weights, inputs: Inputs) -> PyTree:
        """The statistics for a starting value, with any symmetry inside a state broken.

        Args:
            key: a JAX random key.
            y: a block of data, of shape (D, T).
            weights: each state's weight at each step, of shape (K, T).
            inputs: its covariates, of shape (F, T), or `None`.

        Returns:
            What `m_step` takes: by default, `statistics`.
        """
        return self.statistics(y, weights, inputs)

    def imaginary(self, sample: Imaginary) -> Imaginary:
        """The pseudo-observations of a prior of strength 1.

        Args:
            sample: steps of the real data, whose weights sum to 1.

        Returns:
            The observations and their weights: by default, `sample`.
        """
        return sample

    def embed(self, y: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N E"]:
        """The coordinates in which to cluster the data for starting values.

        Args:
            y: known data, of shape (N, D).

        Returns:
            Shape (N, E): by default, `y`.

        >>> from jaxhmm.emissions import Poisson
        >>> Poisson([2.0, 10.0]).embed(np.array([[4.0], [9.0]])).tolist()
        [[2.0], [3.0]]
        """
        return y

    def sort_keys(self) -> Float[np.ndarray, "K N"]:
        """The numbers by which a fit puts its states in order.

        Returns:
            Shape (K, N): by default, the first parameter.

        >>> from jaxhmm.emissions import Normal
        >>> Normal([4.0, 0.0], 1.0).sort_keys().tolist()
        [[4.0], [0.0]]
        """
        by_state = (x for x in jax.tree.leaves(self) if np.shape(x)[:1] == (self.num_states,))
        return np.reshape(next(by_state, np.arange(self.num_states)), (self.num_states, -1))

    def reorder(self, order: Int[np.ndarray, " K"]) -> Self:
        """Renumbers the states.

        Args:
            order: a permutation, of shape (K,).

        Returns:
            The same family, with the old state `order[k]` as state k.

        >>> from jaxhmm.emissions import Normal
        >>> Normal([4.0, 0.0], 1.0).reorder(np.array([1, 0])).mean.tolist()
        [0.0, 4.0]
        """

        def permute(leaf: AnyArray) -> AnyArray:
            by_state = np.shape(leaf)[:1] == (self.num_states,)
            return jax.device_put(np.asarray(leaf)[order]) if by_state else leaf

        return jax.tree.map(permute, self)

    @classmethod
    def template(cls, y: HostRows, num_states: int, inputs: HostRows | None) -> Self:
        """Sizes the family from data, so that `jaxhmm.fit` can take the class.

        Args:
            y: known data, of shape (N,) or (N, D).
            num_states: K.
            inputs: its covariates, of shape (N, F), or `None`.

        Returns:
            A member of the family with the shape and the scale of `y`.

        Raises:
            ValueError: unless the family defines it.

        >>> from jaxhmm.emissions import Normal
        >>> Normal.template(np.array([1.0, 5.0]), 2, None).mean.tolist()
        [3.0, 3.0]
        """
        raise ValueError(
            f"{cls.__name__} has no `template` method to size it from the data. "
            f"Pass an instance, {cls.__name__}(...), in place of the class."
        )

    @classmethod
    def family(cls, *arguments: object, **options: object) -> Callable[..., Self]:
        """The family with options, for `jaxhmm.fit`.

        Args:
            *arguments: further arguments of `template`.
            **options: its keyword arguments, such as `trials` or `tied`.

        Returns:
            A function of `y`, `num_states` and `inputs` that calls `template`.

        >>> from jaxhmm.emissions import Binomial
        >>> Binomial.family(trials=10)(np.array([3, 7]), 2, None).trials
        10
        """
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

    def block(rows: HostRows) -> Block:
        return cast(Block, repeat_rows(rows.reshape(len(rows), -1), bucket(len(rows))).T)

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
    return cast(AbstractEmission, build(y, num_states, inputs))
