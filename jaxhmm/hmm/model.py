"""The hidden Markov model."""

from collections.abc import Callable, Iterable
from typing import cast

import equinox as eqx
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxhmm.chain import MarkovChain, stationary_distribution
from jaxhmm.core import records
from jaxhmm.core.frames import ColumnNames
from jaxhmm.core.models import AbstractModel
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.sequences import PerStep
from jaxhmm.core.types import Numbers, Series
from jaxhmm.emissions import AbstractEmission
from jaxhmm.hmm.data import Given, infer
from jaxhmm.hmm.initial import AbstractInitial, Stationary, fixed
from jaxhmm.hmm.potentials import Potentials
from jaxhmm.hmm.prediction import Forecast, forecast, residuals
from jaxhmm.hmm.simulation import simulate
from jaxhmm.hmm.transitions import AbstractTransition
from jaxhmm.hmm.transitions.constant import Constant
from jaxhmm.hmm.transitions.stepwise import Stepwise
from jaxhmm.runtime.arrays import is_traced
from jaxhmm.runtime.settings import entry_point
from jaxhmm.trellis.banded import Banded
from jaxhmm.trellis.kernels.sparse import sparse_width, width_of
from jaxhmm.trellis.results import Decoded, Filtered, Smoothed
from jaxhmm.trellis.schedules import Schedule


class HMM(AbstractModel):
    """A Markov chain on K states, seen only through an emission at each step.

    p(x, y) = initial[x_0] · Π_{t≥1} transition[x_{t-1}, x_t] · Π_t emission(y_t | x_t)

    Args:
        initial: shape (K,); or a `transitions.LogisticInitial` of covariates; or "stationary", for
            the stationary law of the transition, at the first step if that varies.
        transition: shape (K, K), with rows that sum to one. Its zeros stay zero in any fit. It may
            be given as a `trellis.Banded`. It may instead have shape (T, K, K), or be a
            `transitions.Logistic` of covariates; then entry t leads into step t. For stays of any
            length it is a `transitions.SemiMarkov`, and for irregular times a `ContinuousTime`.
        emission: one of `jaxhmm.emissions`, or a family of your own.
        names: those of the columns of y and of inputs, as a fit to pandas data records them. A
            frame whose columns come in another order is then refused.

    Raises:
        ValueError: if the shapes disagree, or a law is negative or does not sum to one.

    The inference methods cost O(TK²), and share these arguments:
        y: one sequence with time first, or a list of sequences, or `Sequences`. NaN is missing.
        inputs: covariates for the transition or the emission, shaped like y but for the columns.
        times: in continuous time, each step's time, as a number or a date. They must not fall.
        labels: the known state at each step, with -1 or NaN where it is unknown.
        schedule: `Sequential()`, `Associative()` or `Windows()`; by default, the fastest.
        mesh: devices over which to spread the steps.

    >>> from jaxhmm import emissions
    >>> hmm = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emissions.Normal([0.0, 4.0], 1.0))
    >>> hmm.viterbi([0.1, -0.4, 4.2, 3.9]).states.tolist()
    [0, 0, 1, 1]
    """

    _initial: AbstractInitial
    _transition: AbstractTransition
    emission: AbstractEmission
    names: ColumnNames | None = eqx.field(static=True)

    def __init__(
        self,
        initial: Numbers | AbstractInitial | str,
        transition: Numbers | Banded | AbstractTransition,
        emission: AbstractEmission,
        names: Iterable[Iterable[str]] | None = None,
    ) -> None:
        if not isinstance(emission, AbstractEmission):
            raise ValueError(
                f"emission is {emission!r}, but it must be an instance of a family, such as "
                "emissions.Normal(mean, scale)."
            )
        self.emission, self.names, size = emission, ColumnNames.read(names), emission.num_states
        self._transition, shape = _read_transition(transition)
        square = len(shape) <= 3 and shape[-2:] == (size, size)
        self._initial = (
            _read_initial(initial, self._transition) if square else _read_initial(initial)
        )
        laws = self._initial._laws()
        if not square or (laws is not None and laws.shape != (size,)):
            raise ValueError(
                f"initial has shape {laws and laws.shape} and transition {shape}, but the emission "
                f"has {size} states, so they must be ({size},) and ({size}, {size})."
            )

    @property
    def initial(self) -> Float[Array, " K"] | AbstractInitial | str:
        return self._initial._argument

    @property
    def transition(self) -> Float[Array, "*T K K"] | AbstractTransition:
        return self._transition._argument

    @property
    def num_states(self) -> int:
        return self._transition.num_states

    @property
    def chain(self) -> MarkovChain:
        """The hidden chain alone, for its stationary law, dwell times and the like."""
        if not self._transition._is_matrix:
            raise ValueError(
                "The transition is not one matrix, so there is no one chain. Use the methods of "
                "model.transition, or build a MarkovChain from a matrix that they give."
            )
        laws = self._initial._laws()
        assert laws is not None
        return MarkovChain(laws.value, cast(Array, self.transition))

    @entry_point
    def log_likelihood(
        self,
        y: Series,
        *,
        inputs: Series | None = None,
        times: Series | None = None,
        labels: Series | None = None,
        schedule: Schedule = None,
        mesh: Mesh | None = None,
    ) -> Float[Array, "*B"]:
        """log p(y) = log Σ_x p(x, y), by the forward algorithm.

        Args:
            y, inputs, times, labels, schedule, mesh: as the class describes them.

        Returns:
            One number for each sequence, and -inf for one that is impossible.

        Raises:
            ValueError: if the data has the wrong shape, or an entry that the emission cannot hold.

        >>> from jaxhmm import emissions
        >>> hmm = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emissions.Normal([0.0, 4.0], 1.0))
        >>> round(float(hmm.log_likelihood([0.0])), 3)
        -1.612
        """
        return infer(self, y, Given(inputs, labels, times), schedule, mesh).log_likelihood()

    @entry_point
    def filter(
        self,
        y: Series,
        *,
        previous: Filtered | None = None,
        inputs: Series | None = None,
        times: Series | None = None,
        labels: Series | None = None,
        schedule: Schedule = None,
        mesh: Mesh | None = None,
    ) -> Filtered:
        """P(x_t | y_0, ..., y_t), by the forward algorithm.

        Args:
            y, inputs, times, labels, schedule, mesh: as the class describes them.
            previous: the result for the steps before these. The log-likelihood then covers both.

        Returns:
            A `Filtered`, whose `probs` have shape (T, K).

        Raises:
            ValueError: if the data has the wrong shape, or an entry that the emission cannot hold.

        >>> from jaxhmm import emissions
        >>> hmm = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emissions.Normal([0.0, 4.0], 1.0))
        >>> [round(p, 2) for p in hmm.filter([2.0, 2.0]).probs[:, 0].tolist()]
        [0.5, 0.55]
        """
        before = previous is not None, previous and previous.clock
        return infer(self, y, Given(inputs, labels, times), schedule, mesh, *before).filter(
            previous
        )

    @entry_point
    def smooth(
        self,
        y: Series,
        *,
        backward: bool = False,
        pairs: bool = False,
        inputs: Series | None = None,
        times: Series | None = None,
        labels: Series | None = None,
        schedule: Schedule = None,
        mesh: Mesh | None = None,
    ) -> Smoothed:
        """P(x_t | y), by the forward-backward algorithm.

        Args:
            y, inputs, times, labels, schedule, mesh: as the class describes them.
            backward: whether to give the backward messages too, at the cost of a second pass.
            pairs: whether to give the laws of consecutive states too.

        Returns:
            A `Smoothed`, whose `probs` have shape (T, K).

        Raises:
            ValueError: if the data has the wrong shape, or an entry that the emission cannot hold.

        >>> from jaxhmm import emissions
        >>> hmm = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emissions.Normal([0.0, 4.0], 1.0))
        >>> [round(p, 2) for p in hmm.smooth([2.0, 4.0]).probs[:, 1].tolist()]
        [0.89, 1.0]
        """
        return infer(self, y, Given(inputs, labels, times), schedule, mesh).smooth(backward, pairs)

    @entry_point
    def viterbi(
        self,
        y: Series,
        *,
        inputs: Series | None = None,
        times: Series | None = None,
        labels: Series | None = None,
        schedule: Schedule = None,
        mesh: Mesh | None = None,
    ) -> Decoded:
        """The likeliest path of states, argmax_x p(x, y).

        Args:
            y, inputs, times, labels, schedule, mesh: as the class describes them.

        Returns:
            A `Decoded`, whose `states` have shape (T,).

        Raises:
            ValueError: if the data has the wrong shape, or an entry that the emission cannot hold.

        >>> from jaxhmm import emissions
        >>> hmm = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emissions.Normal([0.0, 4.0], 1.0))
        >>> hmm.viterbi([0.0, 2.1, 0.0, 4.0]).states.tolist()
        [0, 0, 0, 1]
        """
        return infer(self, y, Given(inputs, labels, times), schedule, mesh).path()

    @entry_point
    def sample(
        self,
        key: PRNGKeyArray,
        num_steps: int | None = None,
        *,
        inputs: Numbers | None = None,
        times: Numbers | None = None,
    ) -> tuple[Int[Array, " T"], Float[Array, "T *event"]]:
        """A path of states and its observations, drawn from the model.

        Args:
            key: the source of randomness.
            num_steps: T, unless `times` gives it.
            inputs: covariates of shape (T, F), if the model reads any.
            times: in continuous time, those at which to look, of shape (T,). They add no step for
                the entry to an exact state; `ContinuousTime.sample_jumps` gives such instants.

        Returns:
            The states, of shape (T,), and the observations, of shape (T,) or (T, D).

        Raises:
            ValueError: if `inputs` or `times` are needed, and are missing or not finite.

        >>> from jaxhmm import emissions
        >>> hmm = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emissions.Normal([0.0, 4.0], 1.0))
        >>> import jax
        >>> states, y = hmm.sample(jax.random.key(0), 100)
        >>> bool((abs(y - 4 * states) < 5).all())
        True
        """
        return simulate(self, key, num_steps, inputs, times)

    @entry_point
    def sample_posterior(
        self,
        key: PRNGKeyArray,
        y: Series,
        *,
        inputs: Series | None = None,
        times: Series | None = None,
        labels: Series | None = None,
        schedule: Schedule = None,
        mesh: Mesh | None = None,
    ) -> PerStep:
        """A path drawn exactly from p(x | y). For many, `vmap` it over keys.

        Args:
            key: the source of randomness.
            y, inputs, times, labels, schedule, mesh: as the class describes them.

        Returns:
            The states, of shape (T,).

        Raises:
            ValueError: if the data has the wrong shape, or an entry that the emission cannot hold.

        >>> from jaxhmm import emissions
        >>> hmm = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emissions.Normal([0.0, 4.0], 1.0))
        >>> import jax
        >>> hmm.sample_posterior(jax.random.key(0), [-3.0, 7.0]).tolist()
        [0, 1]
        """
        return infer(self, y, Given(inputs, labels, times), schedule, mesh).path(key).states

    @entry_point
    def forecast(
        self,
        y: Series,
        num_steps: int | None = None,
        *,
        inputs: Series | None = None,
        times: Series | None = None,
        future_inputs: Numbers | None = None,
        future_times: Numbers | None = None,
    ) -> Forecast:
        """The laws of the states and observations of the steps after one sequence.

        Args:
            y, inputs, times: as the class describes them.
            num_steps: H, the steps ahead, unless `future_times` gives it.
            future_inputs: the covariates of those steps, of shape (H, F). If the inputs are y's own
                past, from `emissions.lagged`, leave it out, and the forecast feeds on itself.
            future_times: in continuous time, the times of those steps, of shape (H,).

        Returns:
            A `Forecast`.

        Raises:
            ValueError: for many sequences, or if `future_inputs` or `future_times` is missing.

        >>> from jaxhmm import emissions
        >>> hmm = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emissions.Normal([0.0, 4.0], 1.0))
        >>> [round(mean, 2) for mean in hmm.forecast([-3.0], 2).mean.tolist()]
        [0.4, 0.68]
        """
        return forecast(self, y, num_steps, Given(inputs, None, times), future_inputs, future_times)

    @entry_point
    def residuals(
        self,
        y: Series,
        *,
        inputs: Series | None = None,
        times: Series | None = None,
        key: PRNGKeyArray | None = None,
    ) -> PerStep:
        """Forecast pseudo-residuals, Φ⁻¹(P(Y_t ≤ y_t | y_0, ..., y_{t-1})).

        Under the model, each column's are independent and standard normal.

        Args:
            y, inputs, times: as the class describes them.
            key: a discrete value spans an interval of probability. With a key the residual is a
                uniform draw from it, and otherwise its middle.

        Returns:
            An array shaped like y, with NaN where y is missing.

        Raises:
            NotImplementedError: if the emission has no `cdf`.
            ValueError: if the transition has exact states.

        >>> from jaxhmm import emissions
        >>> hmm = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emissions.Normal([0.0, 4.0], 1.0))
        >>> abs(round(float(hmm.residuals([2.0])[0]), 3))
        0.0
        """
        return residuals(self, y, Given(inputs, None, times), key)

    def replace(self, **changes: object) -> "HMM":
        return super().replace(
            **{"initial": self._initial, "transition": self._transition} | changes
        )

    @property
    def _potentials(self) -> Potentials:
        return Potentials(self._initial, self._transition._without_step_data(), self.emission)

    def _map_logits(self, initial: Callable, transition: Callable) -> "HMM":
        """With these functions applied to the logits of the laws that a starting value sets."""

        def mapped(part: PyTree, function: Callable) -> PyTree:
            if part._laws() is None:
                return part
            return eqx.tree_at(lambda part: part._laws().raw, part, replace_fn=function)

        parts = mapped(self._initial, initial), mapped(self._transition, transition)
        return records.replace(self, _initial=parts[0], _transition=parts[1])


def _read_initial(
    initial: Numbers | AbstractInitial | str, transition: AbstractTransition | None = None
) -> AbstractInitial:
    if not isinstance(initial, str | Stationary):
        return initial if isinstance(initial, AbstractInitial) else fixed(initial)
    if isinstance(initial, str) and initial != "stationary":
        raise ValueError(
            f'initial is {initial!r}, but the only word that it takes is "stationary".'
        )
    if transition is not None and transition._input_name == "matrices":
        raise ValueError("A stationary start needs one matrix, or a function of inputs.")
    if transition is None or not transition._is_matrix:
        return Stationary()
    matrix = cast(Array, transition._argument)
    if is_traced(matrix):
        return fixed(stationary_distribution(matrix))
    return fixed(MarkovChain(np.eye(len(matrix))[0], matrix).stationary_distribution())


def _read_transition(
    transition: Numbers | Banded | AbstractTransition,
) -> tuple[AbstractTransition, tuple[int, ...]]:
    """The transition as a part of a model, and the shape that it was given in."""
    if isinstance(transition, AbstractTransition):
        return transition, (transition.num_states,) * 2
    if isinstance(transition, Banded):
        laws = Probabilities(transition.matrix(), "transition")
        return Constant(laws, sparse_width(laws.shape[-1], len(transition.offsets))), laws.shape
    laws = Probabilities(transition, "transition")
    if len(laws.shape) == 3:
        return Stepwise(laws, laws.shape[-1]), laws.shape
    known = len(laws.shape) == 2 and not is_traced(laws)
    return Constant(laws, width_of(np.asarray(laws.support)) if known else None), laws.shape
