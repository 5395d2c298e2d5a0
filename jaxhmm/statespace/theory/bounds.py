"""The formulas of the theory, each the worst case over a model's linear systems."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxhmm.core.checks import require
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.theory.systems import systems_of


def convexity(model: StateSpaceModel, gamma: float = 1.0, steps: int | None = None) -> float:
    """λ(γ), with ⟨∇U(x) - ∇U(x'), x - x'⟩_γ ≥ λ(γ) |x - x'|²_γ for weights γ^t.

    It holds for every length, or is the best constant for a given number of `steps`. For an AR(1)
    it is λ_y + (1 - |a| √γ)(1 - |a| / √γ) / σ².

    >>> from jaxhmm import dynamics, observations
    >>> model = StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Normal(1.0))
    >>> print(f"{convexity(model):.4f} {smoothness(model):.1f} {decay_rate(model):.4f}")
    1.0526 20.0 0.6268
    """
    _require(0 < gamma <= 1, gamma, "gamma", "it must lie in (0, 1]")
    _require(steps is None or steps >= 1, steps, "steps", "it must be at least 1")
    return min(system.convexity(gamma, steps) for system in systems_of(model))


def smoothness(model: StateSpaceModel) -> float:
    """μ = μ_y + ‖J‖, above every eigenvalue of the Hessian. It is infinite for unbounded counts."""
    return max(system.smoothness() for system in systems_of(model))


def decay_rate(model: StateSpaceModel, curvature: Any = None) -> float:
    """r: an error at a window's edge has shrunk by r^j at j steps inside.

    It is exact for normal observations. For others it is the rate without data, which is safe,
    unless `curvature` gives a typical Hessian of -log p(y_t | x_t): a scalar, (d,) or (d, d).
    """
    return max(system.edges().rate for system in systems_of(model, curvature))


def edge_error(model: StateSpaceModel, depth: int, curvature: Any = None) -> tuple[float, float]:
    """The root-mean-square error of a state at `depth` steps inside a left and a right edge.

    It is the Euclidean error, for data from the model, or the worst coordinate's if they separate.
    Without normal observations or a `curvature`, it is the size of the state times r^depth.
    """
    _require(depth >= 0, depth, "depth", "it cannot be negative")
    errors = [system.edges().errors(depth) for system in systems_of(model, curvature)]
    left, right = np.max(errors, 0)
    return float(left), float(right)


def overlap(model: StateSpaceModel, tol: float, curvature: Any = None) -> int:
    """The least δ for which `edge_error`, summed in squares over a whole core, is within `tol`.

    >>> from jaxhmm import dynamics, observations
    >>> overlap(StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Normal(1.0)), 1e-3)
    13
    """
    _require(tol > 0, tol, "tol", "it must be positive")
    return max(system.edges().overlap(tol) for system in systems_of(model, curvature))


def contraction(convexity: float, smoothness: float, step_size: float | None = None) -> float:
    """max(|1 - hλ|, |1 - hμ|), by which a gradient step shrinks the distance to the MAP path.

    The default step is the best, h = 2 / (λ + μ).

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

    `size` is D = n d, the dimension of the whole path.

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
    y: Any,
    length: int,
    overlap: int,
    gamma: float | None = None,
    inputs: Any = None,
) -> float:
    """A bound, known before solving, on the Euclidean error of the first window's core.

    With m = length - 1, β_t = |∇_t U(0)|² and α_t = Σ_{j ≤ t} γ^(t - j) β_j, its square is

        γ^δ λ(γ)⁻² [(‖AᵀQA‖² + 2γ ‖QA‖²) α_{m+δ} / λ(γ)² + 2 Σ_{j ≥ 1} γ^j β_{m+δ+j}].

    By default γ is the best of a grid. It is infinite if λ(γ) is not positive.
    """
    problem = model.problem(y, inputs)
    _require(length >= 1, length, "length", "it must be at least 1")
    _require(overlap >= 0, overlap, "overlap", "it cannot be negative")
    if problem.many:
        raise ValueError("y must be one sequence.")
    window = WindowEnergy.whole(problem.shared, problem.rows)
    zero = jnp.zeros((problem.steps, problem.dim))
    beta = np.sum(np.asarray(window.gradient(zero), np.float64) ** 2, 1)
    systems = systems_of(model, complete=~np.isnan(window.data.y).any(0))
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


def _require(valid: Any, value: Any, name: str, rule: str) -> None:
    require(np.asarray(valid), np.asarray(value), name, rule)


def _require_constants(convexity: float, smoothness: float) -> None:
    _require(convexity > 0, convexity, "convexity", "it must be positive")
    rule = "it must be finite and at least the convexity"
    _require(convexity <= smoothness < math.inf, smoothness, "smoothness", rule)
