"""Generalised EM: a Newton step for the parameters that have no M-step of their own.

They are those that are tied or partly held, and those that a varying initial law depends on. Their
step and the others' are found from the same E-step, so the fixed points are the maxima.
"""

from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxhmm.chain import stationary_distribution
from jaxhmm.core.flat import ravel
from jaxhmm.core.logspace import safe_log
from jaxhmm.core.names import covers, unconstrained, with_unconstrained, within
from jaxhmm.core.restrictions import Restriction
from jaxhmm.emissions import numerical
from jaxhmm.emissions.numerical import Derivatives
from jaxhmm.hmm.potentials import Potentials
from jaxhmm.trellis.kernels.potentials import Columns
from jaxhmm.trellis.kernels.structures import AbstractStructure

Model = TypeVar("Model")


class NewtonStep(eqx.Module):
    """For the parameters of these `names`. If `stationary`, the start follows one matrix."""

    restriction: Restriction
    names: frozenset[str] = eqx.field(static=True)
    stationary: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls, model: Potentials, restriction: Restriction, frozen: frozenset[str], stationary: bool
    ) -> "NewtonStep | None":
        part = "initial" if model.initial._reads_inputs else "transition"
        varying = {name for name in unconstrained(model) if covers([part], name)}
        own_step = model.initial._stationary and model.transition._fits_start
        needed = varying if model.initial_varies and not own_step else set()
        names = frozenset(restriction.rules) | needed
        return cls(restriction, names - frozen, stationary) if names - frozen else None

    def statistics(
        self,
        model: Potentials,
        columns: Columns,
        first: Float[Array, "K #T"] | None,
        counts: AbstractStructure | None,
        probs: Float[Array, "K T"] | None,
    ) -> Derivatives | None:
        """The derivatives of the expected log-probability, in the parts whose weights are given."""
        if not any(covers(["initial", "transition"], name) for name in self.names):
            first = counts = None
        weights = (
            first,
            counts and counts.floats(),
            probs if within(self.names, "emission") else None,
        )
        if not (leaves := jax.tree.leaves(weights)):
            return None

        def initial(model: Potentials) -> Array:
            if not self.stationary:
                return model.log_initial(columns)
            matrix = jnp.exp(model.log_transition(columns).dense()[..., 0])
            return safe_log(stationary_distribution(matrix))

        def terms(model: Potentials) -> Array:
            parts = (
                lambda: initial(model),
                lambda: model.log_transition(columns).floats(),
                lambda: model.log_likelihoods(columns),
            )
            pairs = zip(parts, weights, strict=True)
            return ravel([part() for part, weight in pairs if weight is not None], leaves[0].dtype)

        return self.derivatives(model, terms, ravel(weights, leaves[0].dtype))

    def derivatives(
        self, model: Model, terms: Callable[[Model], Array], weights: Array
    ) -> Derivatives:
        """Those of Σ weights · terms, among the models that obey the restriction."""

        def restricted(arrays: dict[str, Array]) -> Array:
            return terms(self.restriction(with_unconstrained(model, arrays)))

        arrays = self._arrays(model)
        if (size := sum(map(np.size, arrays.values()))) > numerical.MOST_PARAMETERS:
            raise ValueError(
                f"{', '.join(arrays)} have {size} entries, but EM's Newton step takes at most "
                f"{numerical.MOST_PARAMETERS}. Use jaxhmm.fit_gradient."
            )
        return numerical.derivatives(arrays, restricted, weights)

    def __call__(self, model: Model, statistics: Derivatives) -> Model:
        logs = numerical.logarithmic(model)
        arrays = numerical.newton_step(self._arrays(model), statistics, frozenset(), logs)
        return self.restriction(with_unconstrained(model, arrays))

    def _arrays(self, model: PyTree) -> dict[str, Array]:
        return {name: x for name, x in unconstrained(model).items() if name in self.names}
