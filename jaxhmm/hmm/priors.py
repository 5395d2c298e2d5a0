"""Priors for HMMs, as imaginary data: EM adds its counts, and gradients add its log-likelihood."""

import math
import numbers
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.reader import Data
from jaxhmm.emissions.base import Block, Imaginary, Inputs
from jaxhmm.hmm.e_step import Counts
from jaxhmm.hmm.model import HMM
from jaxhmm.runtime.arrays import float_dtype, is_traced, namespace
from jaxhmm.runtime.devices import take_rows
from jaxhmm.trellis.kernels.potentials import Columns

_SAMPLE = 128


@dataclass(frozen=True)
class Prior:
    """Pseudo-counts that keep estimates off their boundaries. A number stands for all three.

    Args:
        initial: added to each state's count of starts (a Dirichlet prior).
        transition: added to the count of each transition that is not a structural zero.
        emission: the imaginary observations that each state sees. A categorical or Bernoulli
            family sees this many of every outcome; the others see this many in all, spread like
            the data, with something in each column of counts.

    Raises:
        ValueError: if a count is negative or not finite.

    >>> Prior(emission=0.5)
    Prior(initial=0.0, transition=0.0, emission=0.5)
    """

    initial: float = 0.0
    transition: float = 0.0
    emission: float = 0.0

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            if not (isinstance(count, numbers.Real) and 0 <= float(count) < math.inf):
                raise ValueError(f"The {name} of a Prior is {count!r}, but it must be 0 or more.")


class ImaginaryData(eqx.Module):
    """A `Prior`, made concrete for one data set. Calling it gives a model's log prior."""

    initial: Float[Array, ""]
    transition: Float[Array, ""]
    y: Block
    weights: Float[Array, " M"]
    emission_inputs: Inputs
    columns: Columns  # a sample of what the chain reads

    def __call__(self, hmm: HMM) -> Float[Array, ""]:
        weights, logs = map(jax.tree.leaves, self._terms(hmm))
        pairs = zip(weights, logs, strict=True)
        return jnp.sum(jnp.array([jnp.sum(w * jnp.where(w > 0, x, 0)) for w, x in pairs]))

    def counts(self, hmm: HMM) -> Counts:
        """What the imaginary data adds to an E-step's sums. It visits no state."""
        first, pairs, weights = self._terms(hmm)[0]
        emission = hmm.emission.statistics(self.y, weights, self.emission_inputs)
        transition = hmm._transition.statistics(
            pairs, hmm._potentials.transition_inputs(self.columns)
        )
        first = first.sum(1)
        return Counts(first, 0 * first, 0 * first, transition, emission)

    def _terms(self, hmm: HMM) -> tuple[PyTree, PyTree]:
        """The weights and the log-probabilities of the starts, transitions and observations."""
        seen = hmm.emission.log_density(self.y, self.emission_inputs)
        chain = hmm._potentials
        first, moves = chain.log_initial(self.columns), chain.log_transition(self.columns)
        transition = self.transition / (_SAMPLE if hmm._transition._varies else 1)
        # What the model forbids, the prior leaves forbidden.
        weights = (
            jnp.where(first > -jnp.inf, self.initial / first.shape[1], 0),
            moves.pseudo_counts(transition),
            jnp.where(seen > -jnp.inf, self.weights[None], 0),
        )
        return weights, (first, moves.floats(), seen)


def read_prior(prior: Prior | float | None, hmm: HMM, data: Data) -> ImaginaryData | None:
    """The user's `prior`, which is `None`, a number or a `Prior`."""
    if prior is None:
        return None
    if not isinstance(prior, Prior | numbers.Real):
        raise ValueError(f"prior is {prior!r}, but it must be a number or a jaxhmm.Prior.")
    prior = prior if isinstance(prior, Prior) else Prior(*[float(prior)] * 3)
    rows = np.random.default_rng(0).integers(len(data["y"].values), size=_SAMPLE)
    if is_traced(data):
        rows = rows % data["y"].lengths.sum().clip(1)
        sample: dict = {
            name: jnp.asarray(part.values, float)[rows].T for name, part in data.items()
        }
    else:
        sample = {name: take_rows(part.values, rows).T for name, part in data.items()}
    y, inputs = sample["y"], sample.get("inputs")
    seen = hmm.emission.imaginary(Imaginary(y, np.full(_SAMPLE, 1 / _SAMPLE), inputs))  # pyright: ignore
    seen = seen._replace(weights=prior.emission * seen.weights)
    parts = prior.initial, prior.transition, *seen, sample
    return ImaginaryData(*jax.tree.map(lambda x: namespace(x).asarray(x, float_dtype()), parts))
