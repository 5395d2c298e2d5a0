"""The finite Markov chain, and the questions that it answers."""

import math
import numbers
from collections.abc import Callable, Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxhmm.chain import long_run, mixing, structure
from jaxhmm.chain.estimation import StandardErrors, estimate, standard_errors
from jaxhmm.chain.likelihood import log_likelihoods, read_states
from jaxhmm.chain.simulation import sample_states
from jaxhmm.core.checks import finite_array, require
from jaxhmm.core.models import AbstractModel
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.types import Numbers, Series
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace, to_device
from jaxhmm.runtime.settings import entry_point


class MarkovChain(AbstractModel):
    """A chain on the states 0..K-1, with P(x_0 = i) = initial[i] and P(i → j) = transition[i, j].

    Analysis costs O(K³). A plain call works in float64 whatever JAX's setting; under `jit`,
    `vmap` or `grad` it works in the precision of the rest of the program.

    Args:
        initial: shape (K,), summing to one.
        transition: shape (K, K), each row summing to one. Zeros stay zero under any optimiser.

    Raises:
        ValueError: if a law has a negative entry or does not sum to 1, or the shapes do not match.

    >>> chain = MarkovChain([1, 0], [[0.9, 0.1], [0.3, 0.7]])
    >>> chain.is_irreducible(), chain.period(), float(chain.mixing_time())
    (True, 1, 3.0)
    """

    _initial: Probabilities
    _transition: Probabilities
    # The structural zeros as packed bits, since they decide the shapes of traced results.
    _zeros: bytes = eqx.field(static=True)

    def __init__(self, initial: Numbers, transition: Numbers) -> None:
        self._initial = Probabilities(initial, "initial")
        self._transition = Probabilities(transition, "transition")
        if len(self._initial.shape) != 1 or self._transition.shape != 2 * self._initial.shape:
            raise ValueError(
                f"initial has shape {self._initial.shape} and transition {self._transition.shape}"
                ", but for K states they must have shapes (K,) and (K, K)."
            )
        support = self._transition.support
        self._zeros = b"" if is_traced(support) else np.packbits(~support).tobytes().rstrip(b"\0")

    @property
    def initial(self) -> Float[Array, " K"]:
        return self._initial.value

    @property
    def transition(self) -> Float[Array, "K K"]:
        return self._transition.value

    @property
    def num_states(self) -> int:
        return self._initial.shape[-1]

    @entry_point
    def log_likelihood(self, states: Series) -> Float[Array, "*B"]:
        """log P(x) = log initial[x_0] + Σ log transition[x_(t-1), x_t], in O(T).

        Args:
            states: one sequence of codes from 0, or many. Missing steps are summed over, in O(TK²).

        Returns:
            A scalar, or shape (B,) for B sequences. It is -inf for an impossible sequence.

        Raises:
            ValueError: if an entry is neither a state nor missing, or a step holds several.

        >>> chain = MarkovChain([1, 0], [[0.9, 0.1], [0.3, 0.7]])
        >>> print(np.asarray(chain.log_likelihood([0, 0, 1])).round(4))
        -2.4079
        """
        data, many = read_states(states, self.num_states, "states")
        values = log_likelihoods(_logs(self._initial), _logs(self._transition), data)
        return _result(values if many and not data.is_member else values.reshape(()))

    @entry_point
    def standard_errors(self, states: Series) -> StandardErrors:
        """The standard errors of a chain that was fitted to `states`.

        Without gaps they are √(p(1 - p)/n), where n counts the transitions out of the row's state.
        With gaps they come from the observed information.

        Args:
            states: the data of the fit.

        Returns:
            `.initial`, of shape (K,), and `.transition`, of shape (K, K). An estimate of 0 or 1
            lies on the boundary, where the formula fails, and gets NaN.

        Raises:
            ValueError: if an entry is neither a state nor missing, or there are gaps and more than
                2,500 estimates.

        >>> states = [0, 0, 1, 0, 0, 1]
        >>> print(fit_chain(states).standard_errors(states).transition)
        [[0.25 0.25]
         [ nan  nan]]
        """
        data, _ = read_states(states, self.num_states, "states")
        return standard_errors(np.vstack([self._transition.exact, self._initial.exact]), data)

    @entry_point
    def sample(self, key: PRNGKeyArray, num_steps: int) -> Int[Array, " T"]:
        """Draws a path, at O(log K) a step.

        Args:
            key: a JAX random key.
            num_steps: T.

        Returns:
            The states, of shape (T,).

        Raises:
            ValueError: if `num_steps` is not 0, 1, 2, ...

        >>> import jax
        >>> MarkovChain([1, 0], [[0, 1], [1, 0]]).sample(jax.random.key(0), 5).tolist()
        [0, 1, 0, 1, 0]
        """
        return sample_states(key, self.initial, self.transition, num_steps)

    @entry_point
    def distribution(self, n: int) -> Float[Array, " K"]:
        """The law of the state after n transitions, initial · Pⁿ, in O(K³ log n).

        Args:
            n: the number of transitions. It may be traced.

        Returns:
            Shape (K,).

        Raises:
            ValueError: if `n` is not 0, 1, 2, ...

        >>> chain = MarkovChain([1, 0], [[0.9, 0.1], [0.3, 0.7]])
        >>> print(np.asarray(chain.distribution(2)).round(4))
        [0.84 0.16]
        """
        transition, initial = _laws(self._transition), _laws(self._initial)[None]
        xp = namespace(transition, initial, n)
        return _result(mixing.advance(xp, transition, initial, _count(n))[0])

    @entry_point
    def n_step_transition(self, n: int) -> Float[Array, "K K"]:
        """The matrix Pⁿ, in O(K³ log n).

        Args:
            n: the number of transitions. It may be traced.

        Returns:
            Shape (K, K).

        Raises:
            ValueError: if `n` is not 0, 1, 2, ...

        >>> chain = MarkovChain([1, 0], [[0.9, 0.1], [0.3, 0.7]])
        >>> print(np.asarray(chain.n_step_transition(2)).round(4))
        [[0.84 0.16]
         [0.48 0.52]]
        """
        transition = _laws(self._transition)
        return _result(mixing.advance(namespace(transition, n), transition, None, _count(n)))

    def communicating_classes(self) -> list[list[int]]:
        """The largest sets of states that all reach one another.

        Returns:
            The states of each class, in the order of their lowest states.

        Raises:
            ValueError: if the transition matrix is traced.

        >>> ruin = MarkovChain([0, 1, 0], [[1, 0, 0], [0.3, 0.5, 0.2], [0, 0, 1]])
        >>> ruin.communicating_classes()
        [[0], [1], [2]]
        """
        return _listed(structure.communicating_classes(_edges(self._transition)))

    def recurrent_classes(self) -> list[list[int]]:
        """The communicating classes that are never left. All other states are transient.

        Returns:
            The states of each class, in the order of their lowest states.

        Raises:
            ValueError: if the transition matrix is traced.

        >>> ruin = MarkovChain([0, 1, 0], [[1, 0, 0], [0.3, 0.5, 0.2], [0, 0, 1]])
        >>> ruin.recurrent_classes()
        [[0], [2]]
        """
        return _listed(structure.recurrent_classes(_edges(self._transition)))

    def is_irreducible(self) -> bool:
        """Whether every state reaches every other, in some number of steps.

        Returns:
            `True` if there is one communicating class.

        Raises:
            ValueError: if the transition matrix is traced.

        >>> MarkovChain([1, 0], [[0, 1], [1, 0]]).is_irreducible()
        True
        """
        return len(self.communicating_classes()) == 1

    def period(self) -> int:
        """The least d for which P^(dn) converges as n grows.

        Returns:
            The least common multiple of the recurrent classes' periods.

        Raises:
            ValueError: if the transition matrix is traced.

        >>> MarkovChain([1, 0], [[0, 1], [1, 0]]).period()
        2
        """
        edges = _edges(self._transition)
        classes = structure.recurrent_classes(edges)
        return math.lcm(*(structure.period(edges, members) for members in classes))

    @entry_point
    def stationary_distribution(self) -> Float[Array, " K"]:
        """The law π with πP = π.

        Returns:
            Shape (K,). For a traced chain that has several such laws, it is NaN.

        Raises:
            ValueError: if a known chain has several recurrent classes, and so several such laws.

        >>> chain = MarkovChain([1, 0], [[0.9, 0.1], [0.3, 0.7]])
        >>> print(np.asarray(chain.stationary_distribution()).round(4))
        [0.75 0.25]
        """
        law = long_run.stationary_distribution(_laws(self._transition))
        if not is_traced(law) and np.isnan(law[0]):
            raise ValueError(
                f"The chain has {len(self.recurrent_classes())} recurrent classes, and so as many "
                "stationary laws. Call stationary_distributions() for one in each."
            )
        return _result(law)

    @entry_point
    def stationary_distributions(self) -> Float[Array, "C K"]:
        """A stationary law for each of `recurrent_classes()`. Every other is a mixture of these.

        Returns:
            Shape (C, K), for C classes.

        >>> ruin = MarkovChain([0, 1, 0], [[1, 0, 0], [0.3, 0.5, 0.2], [0, 0, 1]])
        >>> ruin.stationary_distributions().tolist()
        [[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]
        """
        return _by_class(self, long_run.class_laws)

    @entry_point
    def second_eigenvalue_modulus(self) -> Float[Array, ""]:
        """|λ₂|, the rate at which Pⁿ forgets the start.

        Returns:
            A scalar from 0 to 1. It is 1 if the chain never forgets.

        >>> chain = MarkovChain([1, 0], [[0.9, 0.1], [0.3, 0.7]])
        >>> print(np.asarray(chain.second_eigenvalue_modulus()).round(4))
        0.6
        """
        transition = _laws(self._transition)
        return _result(mixing.second_eigenvalue_modulus(namespace(transition), transition))

    @entry_point
    def mixing_time(self, distance: float = 0.25) -> Float[Array, ""]:
        """The least n with max_i ½ Σ_j |Pⁿ[i, j] - π[j]| ≤ `distance`, in O(K³ log n).

        Args:
            distance: the distance in total variation.

        Returns:
            A float scalar, exact to seven digits. It is infinite for a periodic chain, or for one
            with several recurrent classes.

        Raises:
            ValueError: if `distance` is not in [1e-5, 0.5).

        >>> print(MarkovChain([1, 0], [[0.9, 0.1], [0.3, 0.7]]).mixing_time(0.01))
        9.0
        """
        bound = finite_array(distance, "distance")
        require((bound >= 1e-5) & (bound < 0.5), bound, "distance", "it must be in [1e-5, 0.5)")
        transition = _laws(self._transition)
        law = long_run.stationary_distribution(transition)
        if not is_traced(law) and (np.isnan(law[0]) or self.period() > 1):
            return to_device(np.array(np.inf))
        return _result(mixing.mixing_time(namespace(transition, bound), transition, law, bound))

    @entry_point
    def hitting_times(self, target: Numbers) -> Float[Array, " K"]:
        """The expected number of steps from each state to `target`.

        Args:
            target: a state, or a list of states.

        Returns:
            Shape (K,). It is 0 within the target, and infinite if that may never be reached.

        Raises:
            ValueError: if `target` holds anything but states.

        >>> chain = MarkovChain([1, 0], [[0.9, 0.1], [0.3, 0.7]])
        >>> print(np.asarray(chain.hitting_times(1)).round(4))
        [10.  0.]
        """
        members = _members(target, self.num_states, "target")
        return _result(long_run.hitting_times(_laws(self._transition), members))

    @entry_point
    def absorption_probabilities(
        self, targets: "Sequence[Numbers] | None" = None
    ) -> Float[Array, "K C"]:
        """The chance, from each state, of entering each of `targets` before the others.

        Args:
            targets: a list of states, or of lists of states; by default `recurrent_classes()`.

        Returns:
            Shape (K, C), for C targets.

        Raises:
            ValueError: if there is no target, one holds anything but states, or two overlap.

        >>> ruin = MarkovChain([0, 1, 0], [[1, 0, 0], [0.3, 0.5, 0.2], [0, 0, 1]])
        >>> print(np.asarray(ruin.absorption_probabilities())[1].round(4))
        [0.6 0.4]
        """
        if targets is None:
            return _by_class(self, long_run.absorption)
        if isinstance(targets, numbers.Number) or len(targets) == 0:
            raise ValueError(f"targets is {targets}, but it must list at least one target.")
        sets = [
            _members(each, self.num_states, f"targets[{index}]")
            for index, each in enumerate(targets)
        ]
        members = namespace(sets).stack(sets)
        uses = members.sum(0)
        require(uses <= 1, uses, "The number of targets that hold state", "they must not overlap")
        return _result(long_run.absorption(_laws(self._transition), members))


@entry_point
def fit_chain(
    sequences: Series, num_states: int | None = None, *, pseudo_counts: Numbers = 0.0
) -> MarkovChain:
    """The chain of greatest likelihood: P[i, j] ∝ the count of i → j, pooled over the sequences.

    It costs O(T + K²). Missing steps are summed over by EM. A state that is never left gets a
    row that stays put, with a warning.

    Args:
        sequences: one sequence of codes from 0, or many. `Labels` makes codes.
        num_states: by default, the largest code plus one.
        pseudo_counts: a number to add to the count of every transition and first state, or a
            (K, K) array to add to the counts of transitions.

    Returns:
        The fitted `MarkovChain`.

    Raises:
        ValueError: if an entry is neither a state nor missing, no state is observed, `num_states`
            is not from 1 to 16,384, or `pseudo_counts` is negative or has another shape. Under a
            transformation, also unless `num_states` is given and the codes are integers.

    >>> print(fit_chain([[0, 0, 1, 0], [1, 1, 0]]))
    MarkovChain
      initial: 0.5  0.5
      transition: 0.5     0.5
                  0.6667  0.3333
    """
    laws = estimate(sequences, num_states, pseudo_counts)
    return MarkovChain(laws[-1], laws[:-1])


def _laws(laws: Probabilities) -> Float[AnyArray, "*rows K"]:
    """Their value, in NumPy's float64 if it is known. That compiles nothing."""
    return laws.value if is_traced(laws.raw) else laws.exact


def _logs(laws: Probabilities) -> Float[AnyArray, "*rows K"]:
    with np.errstate(divide="ignore"):
        return laws.log_value if is_traced(laws.raw) else np.log(_laws(laws))


def _result(values: AnyArray) -> Array:
    with np.errstate(over="ignore"):  # A time beyond float32's range is infinite.
        return to_device(values)


def _by_class(chain: MarkovChain, analysis: Callable[..., AnyArray]) -> Array:
    transition, size = _laws(chain._transition), chain.num_states
    if not is_traced(transition):
        return _result(
            analysis(transition, structure.recurrent_classes(np.asarray(transition) > 0))
        )
    # Shapes cannot depend on traced values, so the classes follow the structural zeros.
    bits = np.frombuffer(chain._zeros.ljust(size**2, b"\0"), np.uint8)
    support = np.unpackbits(bits, count=size**2).reshape(size, size) == 0
    result = analysis(transition, structure.recurrent_classes(support))
    return jnp.where(jnp.all((transition > 0) == support), result, jnp.nan)


def _edges(laws: Probabilities) -> Bool[np.ndarray, "K K"]:
    if is_traced(laws.raw):
        raise ValueError("Classes and periods are not arrays; find them outside jit and grad.")
    return np.asarray(_laws(laws)) > 0


def _members(states: Numbers, size: int, name: str) -> Bool[AnyArray, " K"]:
    codes = namespace(states).asarray(states).ravel()
    if codes.dtype.kind not in "iu":
        raise ValueError(f"{name} must be a state's number or a list of them, not {codes}.")
    require((codes >= 0) & (codes < size), codes, name, f"the states are 0 to {size - 1}")
    return (codes[:, None] == np.arange(size)[None]).any(0)


def _listed(members: Bool[np.ndarray, "C K"]) -> list[list[int]]:
    return [np.flatnonzero(row).tolist() for row in members]


def _count(n: int | Array) -> int | Array:
    if is_traced(n):
        return n
    whole = isinstance(n, int) or (np.ndim(n) == 0 and np.asarray(n).dtype.kind in "iu")
    if not whole or n < 0:
        raise ValueError(f"n is {n!r}, but it must be a whole number, at least 0.")
    return int(n)
