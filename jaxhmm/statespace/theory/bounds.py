"""The formulas of the theory, each the worst case over a model's linear systems."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.core.checks import require
from jaxhmm.core.types import Numbers
from jaxhmm.runtime.programs import compiled_for
from jaxhmm.statespace.energy.window import Rows, Shared, WindowEnergy
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.theory.systems import systems_of


def convexity(model: StateSpaceModel, gamma: float = 1.0, steps: int | None = None) -> float:
    """λ(γ), with ⟨∇U(x) - ∇U(x'), x - x'⟩_γ ≥ λ(γ) |x - x'|²_γ for weights γ^t.

    For an AR(1) it is λ_y + (1 - |a| √γ)(1 - |a| / √γ) / σ².

    Args:
        model: one with linear normal dynamics and log-concave observations.
        gamma: γ, in (0, 1].
        steps: the length of the path. By default the constant holds for every length.

    Returns:
        λ(γ). Given `steps`, it is the best constant for that length.

    Raises:
        ValueError: if the model is of another kind, or no bound is known for every length.

    >>> from jaxhmm import dynamics, observations
    >>> model = StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Normal(1.0))
    >>> print(f"{convexity(model):.4f}")
    1.0526
    """
    _require(0 < gamma <= 1, gamma, "gamma", "it must lie in (0, 1]")
    _require(steps is None or steps >= 1, steps, "steps", "it must be at least 1")
    return min(system.convexity(gamma, steps) for system in systems_of(model))


def smoothness(model: StateSpaceModel) -> float:
    """μ = μ_y + ‖J‖, above every eigenvalue of the Hessian.

    Args:
        model: one with linear normal dynamics and log-concave observations.

    Returns:
        μ, which is infinite for unbounded counts.

    Raises:
        ValueError: if the model is of another kind.

    >>> from jaxhmm import dynamics, observations
    >>> model = StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Normal(1.0))
    >>> print(f"{smoothness(model):.1f}")
    20.0
    """
    return max(system.smoothness() for system in systems_of(model))


def decay_rate(model: StateSpaceModel, curvature: Numbers | None = None) -> float:
    """r: an error at a window's edge has shrunk by r^j at j steps inside.

    Args:
        model: one with linear normal dynamics and log-concave observations.
        curvature: a typical Hessian of -log p(y_t | x_t): a scalar, (d,) or (d, d).

    Returns:
        r. It is exact for normal observations. For others, without a `curvature`, it is the
        rate without data, which is safe.

    Raises:
        ValueError: if the model is of another kind, or `curvature` does not fit it.

    >>> from jaxhmm import dynamics, observations
    >>> model = StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Normal(1.0))
    >>> print(f"{decay_rate(model):.4f}")
    0.6268
    """
    return max(system.edges().rate for system in systems_of(model, curvature))


def edge_error(
    model: StateSpaceModel, depth: int, curvature: Numbers | None = None
) -> tuple[float, float]:
    """The root-mean-square error of a state at `depth` steps inside a left and a right edge.

    It is the Euclidean error, for data from the model, or the worst coordinate's if they separate.
    Without normal observations or a `curvature`, it is the size of the state times r^depth.

    Args:
        model, curvature: as for `decay_rate`.
        depth: the steps from the edge.

    Returns:
        The errors inside the left edge and inside the right.

    Raises:
        ValueError: as `decay_rate` does, or if `depth` is negative.

    >>> from jaxhmm import dynamics, observations
    >>> model = StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Normal(1.0))
    >>> np.round(edge_error(model, depth=5), 4)
    array([0.0283, 0.0283])
    """
    _require(depth >= 0, depth, "depth", "it cannot be negative")
    errors = [system.edges().errors(depth) for system in systems_of(model, curvature)]
    left, right = np.max(errors, 0)
    return float(left), float(right)


def overlap(model: StateSpaceModel, tol: float, curvature: Numbers | None = None) -> int:
    """The least δ for which `edge_error`, summed in squares over a whole core, is within `tol`.

    Args:
        model, curvature: as for `decay_rate`.
        tol: the Euclidean error allowed, in the state's units.

    Returns:
        δ, in steps.

    Raises:
        ValueError: as `decay_rate` does, or if the model never forgets.

    >>> from jaxhmm import dynamics, observations
    >>> overlap(StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Normal(1.0)), 1e-3)
    13
    """
    _require(tol > 0, tol, "tol", "it must be positive")
    return max(system.edges().overlap(tol) for system in systems_of(model, curvature))


def contraction(convexity: float, smoothness: float, step_size: float | None = None) -> float:
    """max(|1 - hλ|, |1 - hμ|), by which a gradient step shrinks the distance to the MAP path.

    Args:
        convexity, smoothness: λ and μ.
        step_size: h. The default is the best, 2 / (λ + μ).

    Returns:
        The factor, which is below 1 for a stable step.

    Raises:
        ValueError: unless 0 < λ ≤ μ < ∞.

    >>> print(f"{contraction(1.0, 10.0, step_size=0.1) ** 10:.6f}")
    0.348678
    """
    _require_constants(convexity, smoothness)
    step_size = 2 / (convexity + smoothness) if step_size is None else step_size
    return max(abs(1 - step_size * convexity), abs(1 - step_size * smoothness))


def wasserstein_bound(
    convexity: float,
    smoothness: float,
    step_size: float,
    num_steps: int,
    size: int,
    initial_distance: float,
) -> float:
    """(1 - λh)^k W₀ + 1.65 (μ / λ) √(h D), above ULA's 2-Wasserstein distance from the posterior.

    Args:
        convexity, smoothness: λ and μ.
        step_size, num_steps: h and k.
        size: D = n d, the dimension of the whole path.
        initial_distance: W₀, the distance at the start.

    Returns:
        The bound, in the state's units.

    Raises:
        ValueError: unless 0 < λ ≤ μ < ∞ and 0 < h ≤ 2 / (λ + μ).

    >>> print(f"{wasserstein_bound(1.0, 3.0, 0.01, 1000, size=4, initial_distance=1.0):.2f}")
    0.99
    """
    _require_constants(convexity, smoothness)
    most = 2 / (convexity + smoothness)
    _require(0 < step_size <= most, step_size, "step_size", f"it must lie in (0, {most:.6g}]")
    bias = 1.65 * smoothness / convexity * math.sqrt(step_size * size)
    return (1 - convexity * step_size) ** num_steps * initial_distance + bias


def window_bound(
    model: StateSpaceModel,
    y: Numbers,
    length: int,
    overlap: int,
    gamma: float | None = None,
    inputs: Numbers | None = None,
) -> float:
    """A bound, known before solving, on the Euclidean error of the first window's core.

    With m = length - 1, β_t = |∇_t U(0)|² and α_t = Σ_{j ≤ t} γ^(t - j) β_j, its square is

        γ^δ λ(γ)⁻² [(‖AᵀQA‖² + 2γ ‖QA‖²) α_{m+δ} / λ(γ)² + 2 Σ_{j ≥ 1} γ^j β_{m+δ+j}].

    Args:
        model: one with linear normal dynamics and log-concave observations.
        y, inputs: one sequence, as for `map_path`.
        length, overlap: the steps in the window's core, and δ.
        gamma: γ, by default the best of a grid.

    Returns:
        The bound, which is infinite if λ(γ) is not positive.

    Raises:
        ValueError: if the model is of another kind, or the data does not fit it.

    >>> from jaxhmm import dynamics, observations
    >>> model = StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Normal(1.0))
    >>> print(f"{window_bound(model, np.ones(100), length=10, overlap=30):.2g}")
    0.0015
    """
    problem = model.problem(y, inputs)
    problem.shared.require_density("The theory")
    _require(length >= 1, length, "length", "it must be at least 1")
    _require(overlap >= 0, overlap, "overlap", "it cannot be negative")
    if problem.many:
        raise ValueError("y must be one sequence.")
    gradient = compiled_for(_gradient_at_zero, problem.entries)(problem.shared, problem.padded())
    beta = np.sum(np.asarray(gradient, np.float64)[: problem.steps] ** 2, 1)
    systems = systems_of(model, complete=np.asarray(~np.isnan(problem.rows.data.y).any(0)))
    coupling, ahead = np.max([system.coupling_norms() for system in systems], 0)
    distance = np.arange(problem.steps) - (length - 1 + overlap)

    def bound(gamma: float) -> float:
        least = min(system.convexity(gamma, None) for system in systems)
        if least <= 0:
            return math.inf
        weighted = gamma ** np.abs(distance) * beta
        inside = (ahead**2 + 2 * gamma * coupling**2) * weighted[distance <= 0].sum() / least**2
        return math.sqrt(gamma**overlap * (inside + 2 * weighted[distance > 0].sum())) / least

    if gamma is not None:
        _require(0 < gamma <= 1, gamma, "gamma", "it must lie in (0, 1]")
        return bound(gamma)
    return min(bound(1 - float(gap)) for gap in np.geomspace(1e-4, 0.99, 40))


def _gradient_at_zero(shared: Shared, rows: Rows) -> Array:
    zero = jnp.zeros((len(rows.position), shared.prior.dim))
    return WindowEnergy.whole(shared, rows).gradient(zero)


def _require(valid: bool, value: float | None, name: str, rule: str) -> None:
    require(np.asarray(valid), np.asarray(value), name, rule)


def _require_constants(convexity: float, smoothness: float) -> None:
    _require(convexity > 0, convexity, "convexity", "it must be positive")
    rule = "it must be finite and at least the convexity"
    _require(convexity <= smoothness < math.inf, smoothness, "smoothness", rule)
