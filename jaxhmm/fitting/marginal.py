"""A state-space model's data as a fit holds it, and Laplace's marginal likelihood."""

import dataclasses
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.names import leaf_names
from jaxhmm.core.records import record
from jaxhmm.runtime import devices
from jaxhmm.runtime.arrays import AnyArray, float_dtype
from jaxhmm.runtime.buckets import bucket
from jaxhmm.runtime.identity import program
from jaxhmm.runtime.programs import compiled, compiled_for
from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.energy.problem import Dataset, Problem, stored_type
from jaxhmm.statespace.energy.window import Rows, Shared, WindowEnergy
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.modes.approximation import marginal_likelihood
from jaxhmm.statespace.observations import Data, Normal

# About the passes over the data in all the gradients behind a few standard errors.
_SCORE_PASSES = 8


@record
class FitData:
    """A copy of checked data, which can be joined with any model of the same structure.

    Attributes:
        entries: the work of one pass, as `Problem` gives it.
    """

    dataset: Dataset
    mesh: Mesh | None = dataclasses.field(metadata={"static": True})
    entries: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, problem: Problem, inputs: AnyArray | None, mesh: Mesh | None) -> Self:
        """The data of `problem`, with these covariates."""
        rows = Rows(Data(problem.rows.data.y, inputs, {}), problem.rows.position)
        rows = jax.tree.map(lambda part: np.array(part, stored_type(part)), rows)
        dataset = Dataset(rows, np.array(problem.lengths), problem.max_length, problem.many)
        return cls(dataset, devices.flatten_mesh(mesh), problem.entries)

    @property
    def size(self) -> int:
        """The rows of a window, with its padding."""
        count = devices.count_devices(self.mesh)
        return -(-bucket(self.dataset.steps) // count) * count

    def problem(self, model: StateSpaceModel) -> Problem:
        return self.dataset.joined(model.dynamics, model.observation)

    def window(self, model: StateSpaceModel) -> WindowEnergy:
        problem = self.problem(model)
        rows = problem.padded(self.size)
        if self.mesh is not None:
            rows = jax.tree.map(
                lambda x: devices.spread_rows(x, self.size, x.dtype, self.mesh), rows
            )
        return WindowEnergy.whole(problem.shared, rows)


# A program of its own, so that an optimiser's step and its line search share one trace.
@compiled
def laplace_objective(model: StateSpaceModel, data: FitData, start: Path) -> tuple[Array, Path]:
    """Laplace's approximation to log p(y), and the mode, from which the next search starts."""
    return marginal_likelihood(data.window(model), start)


def laplace_score(
    data: FitData, mode: AnyArray, log_prior: Callable | None, form: Callable, params: PyTree
) -> PyTree:
    """The gradient of `laplace_objective` and the prior, in whichever precision is set."""
    return compiled_for(_score, data.entries, _SCORE_PASSES)(
        params, form, data, np.asarray(mode, float_dtype()), log_prior
    )


def model_program(model: StateSpaceModel, problem: Problem, log_prior: Callable | None) -> str:
    """What identifies the user's functions in the model and the prior."""

    def gradients(model: StateSpaceModel, shared: Shared, rows: Rows, x: Path) -> tuple:
        energy = jax.value_and_grad(lambda s, x: WindowEnergy.whole(s, rows).terms(x).sum(), (0, 1))
        return energy(shared, x), log_prior and eqx.filter_value_and_grad(log_prior)(model)

    rows = problem.first_rows()
    return program(
        gradients, model, problem.shared, rows, np.zeros((len(rows.position), problem.dim))
    )


def units(data: FitData, model: StateSpaceModel) -> PyTree:
    """Like `model`, with the size of a natural step in each leaf, so that units do not matter."""
    prior, (y, inputs, _) = data.problem(model).shared.prior, data.dataset.rows.data
    stationary, spread = np.asarray(prior.stationary_scale), np.asarray(prior.noise.spread)
    state = np.where(stationary > 0, stationary, spread)
    state = np.where(state > 0, state, state.max() or 1)
    # The other families' predictors are logarithms or logits.
    predictor = np.ones(y.shape[1])
    if isinstance(model.observation, Normal):
        predictor = _spread(np.asarray(y, float))
    elif getattr(model.observation, "loading", None) is not None:
        # A channel of few counts says less of its parameters than the busiest does.
        totals = np.nansum(np.asarray(y, float), 0) + 1
        predictor = np.sqrt(totals.max() / totals)
    covariates = np.ones(1) if inputs is None else _spread(np.asarray(inputs))
    sizes = {
        "dynamics.initial_mean": state,
        "dynamics.initial.mean": state,
        "observation.offset": predictor,
        "observation.loading": np.outer(predictor, 1 / state),
        "observation.weights": np.outer(predictor, 1 / covariates),
    }

    def size(name: str, leaf: np.ndarray) -> np.ndarray:
        own = np.asarray(sizes.get(name, 1.0))
        # A parameter that the columns share takes their mean.
        own = own.mean(0) if own.ndim > leaf.ndim else own
        own = own.mean() if own.ndim and own.shape[-1] != leaf.shape[-1] else own
        return np.full(leaf.shape, own, leaf.dtype)

    leaves, structure = jax.tree.flatten(model)
    return structure.unflatten(map(size, leaf_names(model), leaves))


def _score(
    params: PyTree, form: Callable, data: FitData, mode: Path, log_prior: Callable | None
) -> PyTree:
    def value(params: PyTree) -> Array:
        model = form(params)
        return laplace_objective(model, data, mode)[0] + (log_prior(model) if log_prior else 0)

    return eqx.filter_grad(value)(params)


def _spread(values: Float[np.ndarray, "T N"]) -> Float[np.ndarray, " N"]:
    """Each column's standard deviation, or 1 where it has none."""
    spread = np.ma.masked_invalid(values[:: len(values) // 10_000 + 1]).std(0).filled(0)
    return np.where(spread > 0, spread, 1)
