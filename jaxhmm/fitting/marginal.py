"""A state-space model's data as a fit holds it, and Laplace's marginal likelihood."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.iterate import Limits
from jaxhmm.core.names import leaf_names
from jaxhmm.core.sequences import Sequences
from jaxhmm.runtime import devices
from jaxhmm.runtime.arrays import AnyArray, to_device
from jaxhmm.runtime.buckets import bucket
from jaxhmm.runtime.identity import program
from jaxhmm.runtime.programs import compiled
from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.energy.hessian import with_derivatives
from jaxhmm.statespace.energy.problem import Problem, Rows, Shared, stored_type
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.modes.laplace import approximate
from jaxhmm.statespace.observations import Normal
from jaxhmm.statespace.solvers import Newton

_MOST_NEWTON_STEPS, _NEWTON_PATIENCE = 100, 10


class Trials(NamedTuple):
    """Checked data, which can be joined with any model of the same structure."""

    y: Sequences
    inputs: Any
    mesh: Mesh | None

    @classmethod
    def of(cls, problem: Problem, mesh: Mesh | None) -> Self:
        y, inputs = (
            None if part is None else np.array(part, stored_type(part))
            for part in problem.rows.data[:2]
        )
        assert y is not None
        trials = Sequences.packed(y, np.array(problem.lengths), problem.max_length)
        return cls(trials, inputs, devices.flatten_mesh(mesh))

    @property
    def size(self) -> int:
        """The rows of a window, with its padding."""
        count = devices.count_devices(self.mesh)
        return -(-bucket(len(self.y.values)) // count) * count

    def rows(self, model: StateSpaceModel) -> tuple[Shared, Rows]:
        problem = model.problem(self.y, self.inputs)
        rows = problem.padded(self.size)
        if self.mesh is not None:
            rows = jax.tree.map(
                lambda x: devices.spread_rows(x, self.size, x.dtype, self.mesh), rows
            )
        return problem.shared, rows

    def window(self, model: StateSpaceModel) -> Window:
        return Window.whole(*self.rows(model))


def find_mode(window: Window, start: Path) -> Path:
    """The MAP path to near rounding, since the log-determinant moves with it at first order."""
    limits = Limits(float(jnp.finfo(start.dtype).eps) ** 0.7, _MOST_NEWTON_STEPS, _NEWTON_PATIENCE)
    window, start = jax.lax.stop_gradient((window, start))
    return Newton().minimise(window, start, limits).state[0]


def laplace_objective(model: StateSpaceModel, data: Trials, start: Path) -> tuple[Array, Path]:
    """Laplace's approximation to log p(y), and the mode, from which the next search starts."""
    shared, rows = data.rows(model)
    window = Window.whole(shared, rows)
    mode = find_mode(window, start)
    _, value = approximate(shared, rows, with_derivatives(window, mode), data.y.lengths, False)
    return value, mode


def laplace_score(
    data: Trials, mode: AnyArray, log_prior: Callable | None, model: StateSpaceModel
) -> PyTree:
    """The gradient of `laplace_objective` and the prior, in whichever precision is set."""
    return _score(model, data, to_device(mode), log_prior)


def model_program(model: StateSpaceModel, problem: Problem, log_prior: Callable | None) -> str:
    """What identifies the user's functions in the model and the prior."""

    def gradients(model: StateSpaceModel, shared: Shared, rows: Rows, x: Path) -> tuple:
        energy = jax.value_and_grad(lambda s, x: Window.whole(s, rows).terms(x).sum(), (0, 1))
        return energy(shared, x), log_prior and eqx.filter_value_and_grad(log_prior)(model)

    rows = problem.first_rows()
    return program(
        gradients, model, problem.shared, rows, np.zeros((len(rows.position), problem.dim))
    )


def units(data: Trials, model: StateSpaceModel) -> PyTree:
    """Like `model`, with the size of a natural step in each leaf, so that units do not matter."""
    prior = model.problem(data.y, data.inputs).shared.prior
    stationary, spread = np.asarray(prior.stationary_scale), np.asarray(prior.noise.spread)
    state = np.where(stationary > 0, stationary, spread)
    # The other families' predictors are logarithms or logits.
    predictor = np.ones(data.y.values.shape[1])
    if isinstance(model.observation, Normal):
        predictor = _spread(np.asarray(data.y.values, float))
    covariates = np.ones(1) if data.inputs is None else _spread(data.inputs)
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


@compiled
def _score(model: StateSpaceModel, data: Trials, mode: Path, log_prior: Callable | None) -> PyTree:
    def value(model: StateSpaceModel) -> Array:
        return laplace_objective(model, data, mode)[0] + (log_prior(model) if log_prior else 0)

    return eqx.filter_grad(value)(model)


def _spread(values: Float[np.ndarray, "T N"]) -> Float[np.ndarray, " N"]:
    """Each column's standard deviation, or 1 where it has none."""
    spread = np.ma.masked_invalid(values[:: len(values) // 10_000 + 1]).std(0).filled(0)
    return np.where(spread > 0, spread, 1)
