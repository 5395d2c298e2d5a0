"""Priors for HMMs, as imaginary data: EM adds its counts, and gradients add its log-likelihood."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.sequences import Sequences
from jaxhmm.emissions.base import Imaginary
from jaxhmm.hmm.covariates import move_statistics
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.scores import drivers
from jaxhmm.runtime.arrays import float_dtype
from jaxhmm.runtime.devices import take_rows
from jaxhmm.trellis.expectations import Counts

_SAMPLE = 128


@dataclass(frozen=True)
class Prior:
    """Pseudo-counts that keep estimates off their boundaries. A number stands for all three.

    Args:
        initial: added to each state's count of starts (a Dirichlet prior).
        transition: added to the count of each move that is not a structural zero.
        emission: the imaginary observations that each state sees. A categorical or Bernoulli
            family sees this many of every outcome; the others see this many in all, spread like
            the data, with something in each column of counts.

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
    emission: Any  # an `Imaginary`
    inputs: Any  # the transition's, of shape (F, M), if the data has them

    def __call__(self, hmm: HMM) -> Float[Array, ""]:
        return sum(jnp.sum(w * jnp.where(w > 0, x, 0)) for w, x in self._terms(hmm))  # pyright: ignore

    def counts(self, hmm: HMM) -> Counts:
        """What the imaginary data adds to an E-step's sums."""
        first, pairs, weights = (weights for weights, _ in self._terms(hmm))
        emission = hmm.emission.statistics(self.emission.y, weights, self.emission.inputs)
        if not hmm.scores.varies:
            return Counts(first, pairs, (emission, None))
        return Counts(first, None, (emission, move_statistics(hmm.scores, self.inputs, pairs)))

    def _terms(self, hmm: HMM) -> list[tuple[Array, Array]]:
        """The weights and log-probabilities of the starts, the moves and the observations."""
        if isinstance(hmm._transition, Probabilities):
            moves = self.transition, hmm._transition.log_value
        else:
            moves = self.transition / _SAMPLE, hmm._transition.log_matrices(self.inputs)
        seen = hmm.emission.log_density(self.emission.y, self.emission.inputs)
        terms = (self.initial, hmm._initial.log_value), moves, (self.emission.weights[None], seen)
        # What the model forbids, the prior leaves forbidden.
        return [(jnp.where(logs > -jnp.inf, weight, 0), logs) for weight, logs in terms]


def read_prior(prior: Any, hmm: HMM, data: dict[str, Sequences]) -> ImaginaryData | None:
    """The user's `prior`, which is `None`, a number or a `Prior`."""
    if prior is None:
        return None
    if not isinstance(prior, Prior | numbers.Real):
        raise ValueError(f"prior is {prior!r}, but it must be a number or a jaxhmm.Prior.")
    prior = prior if isinstance(prior, Prior) else Prior(*[float(prior)] * 3)
    rows = np.random.default_rng(0).integers(len(data["y"].values), size=_SAMPLE)
    sample = {name: take_rows(part.values, rows).T for name, part in data.items()}
    y, inputs = sample["y"], sample.get("inputs")
    seen = hmm.emission.imaginary(Imaginary(y, np.full(_SAMPLE, 1 / _SAMPLE), inputs))  # pyright: ignore
    seen = seen._replace(weights=prior.emission * seen.weights)
    concrete = ImaginaryData(prior.initial, prior.transition, seen, drivers(sample))  # pyright: ignore
    return jax.tree.map(lambda x: np.asarray(x, float_dtype()), concrete)
