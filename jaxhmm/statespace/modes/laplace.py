"""Laplace's approximation: the normal law that matches the posterior at its mode."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.core.frames import Table, to_frame
from jaxhmm.core.reader import keeps_labels
from jaxhmm.core.sequences import PerStep
from jaxhmm.core.types import Series
from jaxhmm.runtime import devices, precision
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, known, namespace
from jaxhmm.runtime.buckets import bucket, pad_rows, trim_rows
from jaxhmm.runtime.programs import compiled_for
from jaxhmm.runtime.settings import entry_point
from jaxhmm.statespace.algebra.roots import safe_sqrt
from jaxhmm.statespace.algebra.sizes import DENSE_LIMIT
from jaxhmm.statespace.energy.problem import Dataset, Problem, check_entries, values_of
from jaxhmm.statespace.energy.window import sum_by_sequence
from jaxhmm.statespace.kalman.posterior import TOTAL_ROUNDING, is_stiff, posterior, rounded_beside
from jaxhmm.statespace.kalman.smoother import Smoothed
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.modes.approximation import Approximation, approximate
from jaxhmm.statespace.modes.path import Request, find_path, first_sweep, read_request
from jaxhmm.statespace.modes.result import reported

# The share of a variance that rounding may lose.
_MOST_LOSS = 1e-3


class Laplace(eqx.Module):
    """The result of `laplace`.

    Attributes:
        mean, std: the MAP path and the marginal standard deviations: each of shape (n, d), or
            `Sequences` for many trials.
        log_likelihood: the approximation to log p(y): a scalar, or shape (B,) for many trials.
        converged: whether the MAP path met the tolerance, and the precision sufficed for `std`.

    >>> import jaxhmm as jh
    >>> white = jh.dynamics.LinearGaussian(0.0, 1.0)
    >>> model = jh.StateSpaceModel(white, jh.observations.Normal(1.0))
    >>> round(jh.laplace(model, [2.0]).std.item(), 3)
    0.707
    """

    mean: PerStep
    std: PerStep
    log_likelihood: Float[AnyArray, "*B"]
    converged: Bool[AnyArray | np.bool_, ""]

    def to_frame(self) -> Table:
        """The "mean" and the "std", in a column for each state.

        Returns:
            A pandas table. For pandas data it has that data's rows, in their order.
        """
        return to_frame(self, {"mean": self.mean, "std": self.std})


@entry_point
@keeps_labels
def laplace(
    model: StateSpaceModel,
    y: Series,
    tol: float = 1e-4,
    *,
    inputs: Series | None = None,
    init: Series | None = None,
) -> Laplace:
    """N(ξ, H⁻¹) for the Hessian H at the MAP path ξ, and log p(y) ≈ -U(ξ) - ½ log det(H / 2π).

    With normal dynamics and observations it is exact: it is the Kalman smoother. A flat start
    counts as a density of one. It costs O(n d) for separate coordinates and otherwise O(n d³), for
    up to 32 states, and all its results are differentiable.

    Args:
        model, y, tol, inputs, init: as for `map_path`.

    Returns:
        A `Laplace`, with `mean` and `std` of shape (n, d), and the `log_likelihood`.

    Raises:
        ValueError: as `map_path` does; for more than 32 states that interact; or if the energy
            does not curve upwards at the path that was found.

    >>> from jaxhmm import dynamics, observations
    >>> model = StateSpaceModel(dynamics.LinearGaussian(0.0, 1.0), observations.Normal(1.0))
    >>> fit = laplace(model, [2.0])
    >>> print(f"{fit.mean.item():.3f} {fit.std.item():.3f} {fit.log_likelihood:.3f}")
    1.000 0.707 -2.266
    """
    data = Dataset.read(y, inputs)
    # Covariances lose digits with the square of the condition number, and the total adds them up.
    widened = precision.in_float32() and not is_traced(model, data, tol, init)
    with precision.float64(widened):
        problem = check_entries(data.joined(model.dynamics, model.observation))
        result = _laplace(model, problem, read_request(problem, tol, init))
    if not widened:
        return result
    mean, std = rounded_beside(result.mean, result.std)
    total = precision.narrowed(result.log_likelihood, TOTAL_ROUNDING)
    return Laplace(mean, std, total, result.converged)


def _laplace(model: StateSpaceModel, problem: Problem, request: Request) -> Laplace:
    shared, size, tol = problem.shared, bucket(problem.steps), request.rule.tol
    if not (shared.separable or shared.dense):
        raise ValueError(
            f"laplace takes at most {DENSE_LIMIT} states that interact, but model has "
            f"{problem.dim}. Use sample_paths for the posterior's spread."
        )
    entries = size * problem.dim ** (1 if shared.separable else 2)
    remedy = "Split the data into shorter sequences, or use sample_paths."
    devices.require_memory(8 * entries * float_dtype().itemsize, "Laplace's method", remedy)
    if shared.needs_kalman or is_stiff(problem):
        return _by_kalman(problem, request)
    plain, rows = not is_traced(problem, request), problem.padded()

    def approximate_at(x: AnyArray) -> Approximation:
        x, lengths = pad_rows(x, size, float_dtype()), problem.lengths if problem.many else None
        return compiled_for(approximate, problem.entries, 2)(shared, rows, x, lengths, plain)

    # The approximation's own elimination checks a guess, and so spares most calls the search.
    guess = None
    if plain and shared.quadratic:
        guess = np.zeros((1, problem.dim))
    elif plain:
        guess = first_sweep(problem, request, whole=not shared.convex)
    fit = None if guess is None else approximate_at(guess)
    if fit and float(fit.error_squares) < tol**2 * problem.steps:
        mean, converged = problem.as_given(trim_rows(fit.mode, problem.steps)), np.True_
    else:
        if fit and np.isfinite(fit.error_squares):
            request = request._replace(init=trim_rows(fit.mode, problem.steps))
        result = reported(find_path(model, problem, request), tol)
        mean, converged = result.path, result.converged
        fit = approximate_at(values_of(mean))
    std, log_likelihood = trim_rows(fit.std, problem.steps), fit.log_likelihood
    if not is_traced(log_likelihood) and not np.all(np.isfinite(log_likelihood)):
        raise ValueError(
            "The energy is not curved upwards at the path found, so there is no normal "
            "approximation. A flat start needs data for every state; or try another init."
        )
    if not shared.separable:
        # Block elimination subtracts, and loses as many digits as the moves are stiff.
        xp = namespace(std)
        stiffness = xp.max((xp.asarray(std) / xp.asarray(shared.prior.noise.spread)[None]) ** 2)
        converged = converged & (stiffness * np.finfo(float_dtype()).eps < _MOST_LOSS)
    return Laplace(mean, problem.as_given(std), log_likelihood, converged)


def _by_kalman(problem: Problem, request: Request) -> Laplace:
    found = posterior(problem, request.rule.tol)
    lengths = problem.lengths if problem.many else None
    std, total = compiled_for(_summaries, problem.entries)(found, lengths)
    mean, std = (problem.as_given(trim_rows(x, problem.steps)) for x in (found.mode, std))
    return Laplace(mean, std, total, known(found.error) <= request.rule.tol)


def _summaries(found: Smoothed, lengths: Int[Array, " B"] | None) -> tuple[Array, Array]:
    variances = jnp.diagonal(found.covariances, axis1=1, axis2=2)
    return safe_sqrt(variances.clip(0)), sum_by_sequence(found.terms[:, None], lengths)
