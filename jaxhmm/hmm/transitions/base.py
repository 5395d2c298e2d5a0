"""What a transition provides, with working defaults for all but its matrices."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxhmm.chain import sample_states, stationary_distribution
from jaxhmm.core.checks import finite_array
from jaxhmm.core.logspace import safe_log
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.parts import AbstractPart
from jaxhmm.core.reader import Data
from jaxhmm.core.sequences import Sequences
from jaxhmm.core.summary import describe
from jaxhmm.core.types import Numbers
from jaxhmm.emissions import numerical
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray
from jaxhmm.runtime.programs import compiled
from jaxhmm.runtime.settings import entry_point
from jaxhmm.trellis.kernels.potentials import Columns
from jaxhmm.trellis.kernels.structures import AbstractStructure, Varying
from jaxhmm.trellis.model import StayLengths, Zeros

if TYPE_CHECKING:
    from jaxhmm.hmm.transitions.continuous import ContinuousTime

Inputs = Float[Array, "F T"] | None
Rows = Float[AnyArray, "N F"]


class AbstractTransition(AbstractPart):
    """The law of each step's state given the one before. The inputs of step t drive it.

    A transition needs `num_states` and `log_matrices`. With those alone it can be decoded,
    simulated, and fitted by gradients or by EM with a numerical M-step.

    >>> class Switch(AbstractTransition):
    ...     slope: jax.Array
    ...     num_states = 2
    ...     def log_matrices(self, inputs):
    ...         logits = self.slope * (1 - jnp.eye(2))[:, :, None] * inputs[None]
    ...         return jax.nn.log_softmax(logits, 1)
    >>> Switch(np.array(1.0)).matrices([0.0])[0].tolist()
    [[0.5, 0.5], [0.5, 0.5]]
    """

    @property
    @abc.abstractmethod
    def num_states(self) -> int:
        """K."""

    @abc.abstractmethod
    def log_matrices(self, inputs: Float[Array, "F T"]) -> Float[Array, "K K T"]:
        """log P(x_t = j | x_{t-1} = i, inputs_t).

        Args:
            inputs: shape (F, T). Time comes last.

        Returns:
            Shape (K, K, T), indexed [i, j, t].
        """

    @entry_point
    def matrices(self, inputs: Numbers) -> Float[Array, "T K K"]:
        """The transition matrix at each row of `inputs`.

        Args:
            inputs: shape (T, F) or (T,).

        Returns:
            Shape (T, K, K).

        Raises:
            ValueError: if an input is not finite.
        """
        rows = finite_array(inputs, "inputs")
        return precision.in_float64(AbstractTransition._matrices, self, rows.reshape(len(rows), -1))

    @entry_point
    def stationary_distributions(self, inputs: Numbers) -> Float[Array, "T K"]:
        """The stationary law of the matrix at each row of `inputs`.

        Args:
            inputs: shape (T, F) or (T,).

        Returns:
            Shape (T, K). A row is NaN if its matrix has several stationary laws.

        Raises:
            ValueError: if an input is not finite.
        """
        rows = finite_array(inputs, "inputs")
        return precision.in_float64(_stationary, self, rows.reshape(len(rows), -1))

    def statistics(self, counts: AbstractStructure, inputs: Inputs) -> PyTree:
        """What `m_step` needs of a block. The statistics of several blocks add.

        Args:
            counts: the expected transitions. `counts.dense(0)` has shape (K, K, T).
            inputs: shape (F, T).

        Returns:
            Any pytree of float arrays.
        """
        assert inputs is not None
        return numerical.derivatives(self, lambda own: own.log_matrices(inputs), counts.dense(0))

    def m_step(self, statistics: PyTree, frozen: frozenset[str] = frozenset()) -> Self:
        """Parameters that raise Σ counts · log_matrices: by default, by one Newton step.

        Args:
            statistics: their sum over the data.
            frozen: the names of the parameters that stay. The caller puts them back.

        Returns:
            The new transition.
        """
        return numerical.newton_step(self, statistics, frozen)

    def condition(self, inputs: Rows) -> float:
        """The size of the terms in the logits. Above 1,000, a plain call works in float64.

        Args:
            inputs: all the covariates, of shape (N, F).

        Returns:
            By default, the inputs' size in units of their typical step.
        """
        return precision.data_condition(inputs)

    def __repr__(self) -> str:
        return describe(self)

    # The rest is for the transitions that are built in, which have a form or a start of their own.

    @property
    def _varies(self) -> bool:
        return True

    @property
    def _is_matrix(self) -> bool:
        """Whether it is one matrix, and so the transition of a `MarkovChain`."""
        return False

    @property
    def _input_name(self) -> str | None:
        """The rows of the data that it reads, if any. A fit may give it "drivers" of its own."""
        return "inputs"

    @property
    def _argument(self) -> "AbstractTransition | Array":
        """What `HMM` was given."""
        return self

    @property
    def _timed(self) -> "ContinuousTime | None":
        """Itself, if it reads the times of the steps."""
        return None

    def _zeros(self) -> Zeros:
        return Zeros()

    def _stay_lengths(self) -> StayLengths | None:
        return None

    def _read(self, columns: Columns, inputs: Inputs) -> Inputs:
        """What its methods take as inputs, given a block and the covariates that drive it."""
        return inputs

    def _structure(self, inputs: Inputs, stationary: bool = False) -> AbstractStructure:
        """The logarithms that the kernels multiply by. The start may be `stationary`."""
        assert inputs is not None
        return Varying(self.log_matrices(inputs))

    def _log_stationary(self, inputs: Inputs) -> Float[Array, "K #T"]:
        matrices = jnp.exp(self._structure(inputs).dense())
        return safe_log(jax.vmap(stationary_distribution, -1, -1)(matrices))

    def _sample(
        self, key: PRNGKeyArray, first: AnyArray, steps: int, inputs: Rows | None, stationary: bool
    ) -> Int[Array, " T"]:
        """A path of states, from the law of the `first`. `inputs` are as `_read` gives them."""
        return sample_states(key, first, self._matrices_for(steps, inputs), steps)

    def _step_data(self, y: Sequences) -> Data:
        """Rows that it adds to the data."""
        return {}

    def _without_step_data(self) -> Self:
        """All of it that the kernels need, once they have its `_step_data`."""
        return self

    @compiled
    def _matrices(self, inputs: Rows) -> Float[Array, "T K K"]:
        return jnp.moveaxis(jnp.exp(self.log_matrices(jnp.asarray(inputs, float).T)), -1, 0)

    def _matrices_for(self, num_steps: int, inputs: Rows | None) -> Float[AnyArray, "*T K K"]:
        """The matrix of each step of a simulation, or the one of them all."""
        assert inputs is not None
        return self.matrices(inputs)

    def _mixing_rate(self) -> float:
        """A lower bound on the share of its past that a known chain forgets at each step."""
        return 0.0

    def _too_sticky(self, steps: int) -> bool:
        """Whether float32 would round away its rare transitions over so many steps."""
        return False

    def _laws(self) -> Probabilities | None:
        """The K×K laws that a starting value sets."""
        return None

    def _free_rows(self) -> Bool[np.ndarray, " K"]:
        """The states whose ways out have anything to estimate."""
        laws = self._laws()
        return np.full(self.num_states, True if laws is None else laws.support.sum(1) > 1)

    @property
    def _can_start(self) -> bool:
        """Whether starting values can be made from the data. Otherwise only the user's serves."""
        return self._laws() is not None

    def _started(self, stay: float, data: dict[str, np.ndarray]) -> Self:
        """A starting value that stays for a step by the chance `stay`, in all but its `_laws`."""
        return self

    def _reordered(self, order: Int[np.ndarray, " K"]) -> Self:
        """With the old state `order[k]` as state k, in all but its `_laws`."""
        return self

    def _standardised(
        self, inputs: Rows, frozen: frozenset[str], diagonal: bool
    ) -> tuple[Self, Rows, Callable[[Self], Callable]] | None:
        """The same law of better covariates, those covariates, and given its fit the way back."""
        return None

    @property
    def _fits_start(self) -> bool:
        """Whether its M-step allows for a `Stationary` start. Otherwise EM takes a Newton step."""
        return False

    def _with_start(self, statistics: PyTree, first: Float[Array, "K T"], inputs: Inputs) -> PyTree:
        """If so, a block's `statistics` with those of its `first` states."""
        return statistics

    def _tied_to_start(self, statistics: PyTree, first: Float[Array, " K"]) -> PyTree:
        """`statistics` for when the `first` states are drawn from the stationary law."""
        raise NotImplementedError


@compiled
def _stationary(transition: AbstractTransition, inputs: Rows) -> Float[Array, "T K"]:
    return jax.vmap(stationary_distribution)(transition._matrices(inputs))
