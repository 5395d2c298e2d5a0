"""What a state-space model makes of its data as that arrives: filters, forecasts and residuals."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxhmm.core.checks import check_whole, finite_array
from jaxhmm.core.frames import ColumnNames, Table, labelled, to_frame
from jaxhmm.core.linalg import einsum
from jaxhmm.core.records import record
from jaxhmm.core.sequences import PerStep, row_labels
from jaxhmm.core.types import Numbers, Series
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, known, namespace
from jaxhmm.runtime.buckets import trim_rows
from jaxhmm.runtime.programs import compiled_for
from jaxhmm.statespace.algebra.roots import safe_sqrt
from jaxhmm.statespace.energy.problem import Dataset, Problem, as_columns
from jaxhmm.statespace.energy.window import Rows, Shared, WindowEnergy, sum_by_sequence
from jaxhmm.statespace.kalman import filter as kalman
from jaxhmm.statespace.kalman.filter import Belief
from jaxhmm.statespace.kalman.posterior import (
    TOTAL_ROUNDING,
    posterior,
    require_room,
    rounded_beside,
)
from jaxhmm.statespace.kalman.system import System, require_linear

if TYPE_CHECKING:
    from jaxhmm.statespace.model import StateSpaceModel


@record
class FilteredPath:
    """The result of a state-space model's `filter`. For many trials, fields are `Sequences`.

    Attributes:
        mean, std: of x_t given y_0, ..., y_t, each of shape (n, d). After a flat start, `std` is
            infinite until the data has fixed that state.
        covariance: shape (n, d, d).
        log_likelihood: log p(y), one number for each trial.
        last: where `previous=` resumes.

    >>> import jaxhmm as jh
    >>> model = jh.StateSpaceModel(jh.dynamics.RandomWalk(1.0), jh.observations.Normal(1.0))
    >>> print(model.filter([3.0, 6.0]).mean.T)
    [[3. 5.]]
    """

    mean: PerStep
    std: PerStep
    covariance: PerStep
    log_likelihood: Float[AnyArray, "*B"]
    last: tuple[Belief, Bool[AnyArray, " B"]]

    def to_frame(self) -> Table:
        """The "mean" and the "std", in a column for each state.

        Returns:
            A pandas table. For pandas data it has that data's rows, in their order.
        """
        return to_frame(self, {"mean": self.mean, "std": self.std})


@record
class PathForecast:
    """The next H steps of a state-space model.

    Attributes:
        mean, std: of the observations, each of shape (H, N).
        state_mean, state_std: of the states, each of shape (H, d).

    >>> import jaxhmm as jh
    >>> model = jh.StateSpaceModel(jh.dynamics.RandomWalk(2.0), jh.observations.Normal(1.0))
    >>> print(model.forecast([3.0], 1).std)
    [[2.]]
    """

    mean: Float[AnyArray, "H N"]
    std: Float[AnyArray, "H N"]
    state_mean: Float[AnyArray, "H d"]
    state_std: Float[AnyArray, "H d"]


def filter_path(
    model: StateSpaceModel, y: Series, inputs: Series | None, previous: FilteredPath | None
) -> FilteredPath:
    widened = precision.in_float32() and not is_traced(model, y, inputs, previous)
    with precision.float64(widened):
        problem = _read(model, y, inputs, "filter")
        last = _unstarted(problem)
        if previous is not None:
            if jax.tree.map(np.shape, previous.last) != jax.tree.map(np.shape, last):
                raise ValueError(
                    "previous must be the result for as many trials, and for a model with as many "
                    "states and the same kind of start."
                )
            last = precision.cast(previous.last)
        program = compiled_for(_filter, problem.entries)
        *rows, total, last = program(problem.shared, problem.padded(), problem.lengths, last)
        mean, std, covariance = (trim_rows(x, problem.steps) for x in rows)
        total = known(total) if problem.many else known(total)[0]
        total = total if previous is None else total + known(previous.log_likelihood)
    if widened:
        mean, std = rounded_beside(mean, std)
        # Variances in extreme units would leave float32's range.
        extreme = (
            precision.condition_number(
                0, (spread := np.asarray(std))[np.isfinite(spread) & (spread > 0)]
            )
            > 0
        )
        covariance = np.asarray(covariance) if extreme else precision.narrowed(covariance)
        total = precision.narrowed(np.asarray(total), TOTAL_ROUNDING)
        last = precision.on_host(last)
    mean, std, covariance = map(problem.as_given, (mean, std, covariance))
    return FilteredPath(mean, std, covariance, total, last)


def forecast(
    model: StateSpaceModel,
    y: Series,
    num_steps: int,
    inputs: Series | None,
    future_inputs: Numbers | None,
) -> PathForecast:
    """A forecast is the posterior of steps that are missing."""
    check_whole(num_steps, "num_steps", 1)
    if (inputs is None) != (future_inputs is None):
        raise ValueError(
            "Give both inputs, for y, and future_inputs, for the forecast; or neither."
        )
    if model.names is not None:
        model.names.check(ColumnNames.of(y, inputs))
    past = Dataset.read(y, inputs)
    if past.many:
        raise ValueError("forecast takes one sequence; call it for each of many.")
    values, covariates, _ = past.rows.data
    values = namespace(values).concatenate([values, np.full((num_steps, past.channels), np.nan)])
    if covariates is not None and future_inputs is not None:
        future = as_columns(finite_array(future_inputs, "future_inputs"), "future_inputs")
        if future.shape != (shape := (num_steps, covariates.shape[1])):
            raise ValueError(f"future_inputs has shape {future.shape}, but it must be {shape}.")
        covariates = namespace(covariates, future).concatenate([covariates, future])
    widened = precision.in_float32() and not is_traced(model, values, covariates)
    with precision.float64(widened):
        problem = model.problem(values, covariates)
        require_linear(problem.shared, "forecast")
        found = posterior(problem, precision.TOLERANCE)
        terms = problem.shared, problem.padded(), found.mode, found.covariances
        moments = compiled_for(_moments, problem.entries)(*terms)
        mean, std, *states = (trim_rows(x, problem.steps, past.steps) for x in moments)
    if widened:
        return PathForecast(*rounded_beside(mean, std), *rounded_beside(*states))
    return PathForecast(mean, std, *states)


def residuals(
    model: StateSpaceModel, y: Series, inputs: Series | None, key: PRNGKeyArray | None
) -> PerStep:
    widened = precision.in_float32() and not is_traced(model, y, inputs, key)
    with precision.float64(widened):
        problem = _read(model, y, inputs, "residuals")
        terms = problem.shared, problem.padded(), problem.lengths, _unstarted(problem), key
        scores = trim_rows(compiled_for(_residuals, problem.entries, 8)(*terms), problem.steps)
    scores = problem.as_given(precision.narrowed(scores))
    return labelled(scores, row_labels(y)) if problem.many else scores


def _read(model: StateSpaceModel, y: Series, inputs: Series | None, what: str) -> Problem:
    problem = model.problem(y, inputs)
    require_linear(problem.shared, what)
    require_room(problem)
    return problem


def _unstarted(problem: Problem) -> tuple[Belief, Bool[np.ndarray, " B"]]:
    count, flat = len(problem.lengths), kalman.keeps_flat(problem.shared)
    zeros = cast(Array, np.zeros((count, problem.dim, problem.dim), float_dtype()))
    return Belief(zeros[:, 0], zeros, zeros if flat else None), np.zeros(count, bool)


def _run(
    shared: Shared, rows: Rows, lengths: Int[Array, " B"], last: tuple[Belief, Array]
) -> tuple[WindowEnergy, kalman.Steps]:
    window = WindowEnergy.whole(shared, rows)
    trial = jnp.searchsorted(jnp.cumsum(lengths), window.times, side="right")
    return window, kalman.run(window, trial.clip(max=len(lengths) - 1), *last)


def _filter(shared: Shared, rows: Rows, lengths: Array, last: tuple[Belief, Array]) -> tuple:
    steps = _run(shared, rows, lengths, last)[1]
    covariances, ends, some = (
        kalman.covariances(steps.filtered),
        jnp.cumsum(lengths) - 1,
        lengths > 0,
    )

    def final(each: Array, before: Array) -> Array:
        return jax.vmap(jnp.where)(some, each[ends], before)

    std = safe_sqrt(jnp.diagonal(covariances, axis1=1, axis2=2))
    last = jax.tree.map(final, steps.filtered, last[0]), last[1] | some
    return (
        steps.filtered.mean,
        std,
        covariances,
        sum_by_sequence(steps.terms[:, None], lengths),
        last,
    )


def _moments(shared: Shared, rows: Rows, x: Array, covariances: Array) -> tuple[Array, ...]:
    data, system = WindowEnergy.whole(shared, rows).data, System.of(shared)
    loadings = system.family.loadings(data, x.shape[1])
    loadings = jnp.broadcast_to(loadings, (len(x), *loadings.shape[1:]))
    spreads = einsum("tni,tij,tnj->tn", loadings, covariances, loadings)
    mean, variance = system.family.predictive_moments(x, spreads, data)
    return mean, safe_sqrt(variance), x, safe_sqrt(jnp.diagonal(covariances, axis1=1, axis2=2))


def _residuals(
    shared: Shared, rows: Rows, lengths: Array, last: tuple[Belief, Array], key: PRNGKeyArray | None
) -> Float[Array, "T N"]:
    window, steps = _run(shared, rows, lengths, last)
    y, unknown = window.data.y, steps.variances == jnp.inf
    place = 0.5 if key is None else jax.random.uniform(key, y.shape, y.dtype)
    terms = steps.predictors, jnp.where(unknown, 1, steps.variances), window.data, place
    return jnp.where(
        unknown | jnp.isnan(y), jnp.nan, System.of(shared).family.normal_scores(*terms)
    )
