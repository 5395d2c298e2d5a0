"""A model as small independent linear systems in float64, on which the theory works."""

import bisect
import math
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxhmm.core.types import Numbers
from jaxhmm.statespace.energy.problem import build_prior, count_states
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.observations import AbstractLinked
from jaxhmm.statespace.parameters import square


class Edges(NamedTuple):
    """For the left and right edges: G, and the covariance of the error at the edge."""

    sides: list[tuple[np.ndarray, np.ndarray]]

    @property
    def rate(self) -> float:
        return _radius(self.sides[-1][0])

    def errors(self, depth: int, summed: bool = False) -> list[float]:
        errors = []
        for gain, error in self.sides:
            power = np.linalg.matrix_power(gain, depth)
            error = scipy.linalg.solve_discrete_lyapunov(gain, error) if summed else error
            errors.append(math.sqrt(max(np.trace(power @ error @ power.T), 0)))
        return errors

    def overlap(self, tol: float) -> int:
        def enough(depth: int) -> bool:
            return max(self.errors(depth, summed=True)) <= tol

        if self.rate >= 1:
            raise ValueError("This model never forgets without data: give a curvature.")
        most = next(2**k for k in range(64) if enough(2**k))
        return bisect.bisect_left(range(most), True, key=enough)


class LinearSystem(NamedTuple):
    """A, Σ and P₀⁻¹, with matrices below, typical of and above the observations' Hessian."""

    transition: np.ndarray
    covariance: np.ndarray
    initial: np.ndarray
    least: np.ndarray
    typical: np.ndarray
    most: np.ndarray

    def convexity(self, gamma: float, steps: int | None) -> float:
        c = (math.sqrt(gamma) + 1 / math.sqrt(gamma)) / 2
        from_data = float(np.linalg.eigvalsh(self.least)[0])
        if steps is not None:
            return from_data + self._exact_convexity(c, steps)
        bounds, stationary = self._closed_form(c), self.stationary()
        # The spectrum bounds every finite path only from a start no vaguer than the stationary.
        if (
            stationary is not None
            and np.linalg.eigvals(self.initial @ stationary).real.min() > 1 - 1e-5
        ):
            bounds += [least for least in [self._spectrum(c, 1)] if least >= 0]
        if not bounds:
            raise ValueError("No bound on the convexity is known for every length: give steps.")
        return from_data + max(bounds)

    def smoothness(self) -> float:
        if not np.all(np.isfinite(self.most)):
            return math.inf
        excess = np.linalg.eigvalsh(self.initial - np.linalg.inv(self.covariance))[-1]
        return float(np.linalg.eigvalsh(self.most)[-1] - self._spectrum(1, -1) + max(excess, 0))

    def coupling_norms(self) -> tuple[float, float]:
        """‖QA‖ and ‖AᵀQA‖."""
        _, coupling, ahead = self._blocks()
        return _norm(coupling), _norm(ahead)

    def stationary(self) -> np.ndarray | None:
        if _radius(self.transition) >= 1:
            return None
        return scipy.linalg.solve_discrete_lyapunov(self.transition, self.covariance)

    def edges(self) -> Edges:
        forward, stationary = (self.transition, self.covariance), self.stationary()
        if stationary is None:
            # There is no reversed model, so the right edge speaks for both.
            return Edges([self._edge(*forward, None)] * 2)
        back = stationary @ self.transition.T @ np.linalg.inv(stationary)
        noise = stationary - back @ stationary @ back.T
        sides = ((back, (noise + noise.T) / 2), forward)
        return Edges([self._edge(*side, stationary) for side in sides])

    def _edge(
        self, transition: np.ndarray, noise: np.ndarray, stationary: np.ndarray | None
    ) -> tuple:
        values, vectors = np.linalg.eigh(self.typical)
        if values[-1] <= 0:
            if stationary is None:
                return np.eye(len(noise)), np.full_like(noise, np.inf)
            return stationary @ transition.T @ np.linalg.inv(stationary), stationary
        root = vectors * np.sqrt(np.maximum(values, 0))
        predicted = scipy.linalg.solve_discrete_are(transition.T, root, noise, np.eye(len(noise)))
        filtered = np.linalg.inv(np.linalg.inv(predicted) + self.typical)
        gain = filtered @ transition.T @ np.linalg.inv(predicted)
        smoothed = scipy.linalg.solve_discrete_lyapunov(gain, filtered - gain @ predicted @ gain.T)
        return gain, filtered - smoothed

    def _blocks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Q, QA and AᵀQA."""
        precision = np.linalg.inv(self.covariance)
        coupling = precision @ self.transition
        return precision, coupling, self.transition.T @ coupling

    def _closed_form(self, c: float) -> list[float]:
        factor = np.linalg.cholesky(self.covariance)
        kappa = _norm(np.linalg.solve(factor, self.transition @ factor))
        initial = np.linalg.eigvalsh(factor.T @ self.initial @ factor)[0]
        gap = min(1 - c * kappa, initial) + kappa**2 - c * kappa
        variances = np.linalg.eigvalsh(self.covariance)
        return [float(gap / variances[-1 if gap >= 0 else 0])] if kappa <= c else []

    def _spectrum(self, c: float, sign: int) -> float:
        """The least eigenvalue of `sign` times the symbol of J_c, over all frequencies."""
        precision, coupling, ahead = self._blocks()

        def least(omega: float) -> float:
            turned = c * coupling * np.exp(-1j * omega)
            return np.linalg.eigvalsh(sign * (precision + ahead - turned - turned.conj().T))[0]

        if len(precision) == 1:
            return float(min(least(0), least(np.pi)))
        # The extremes are sharpest at the angles of A's eigenvalues, which a grid could miss.
        angles = np.abs(np.angle(np.linalg.eigvals(self.transition)))
        grid = np.union1d(np.linspace(0, np.pi, 65), angles)
        values = np.array([least(omega) for omega in grid])
        for index in np.argsort(values)[:4]:
            around = grid[max(index - 1, 0)], grid[min(index + 1, len(grid) - 1)]
            least_near: Any = scipy.optimize.minimize_scalar(least, bounds=around, method="bounded")
            values[index] = min(values[index], least_near.fun)
        return float(values.min())

    def _exact_convexity(self, c: float, steps: int) -> float:
        precision, coupling, ahead = self._blocks()
        dim = len(precision)
        panels = np.zeros((steps, 3 * dim, dim))
        panels[0, :dim], panels[1:, :dim] = self.initial, precision
        panels[:-1, : 2 * dim] += np.vstack([ahead, -c * coupling])
        depth, column = np.ogrid[: 2 * dim, :dim]
        bands = panels[:, column + depth, column].transpose(1, 0, 2).reshape(2 * dim, -1)
        # Bisection on whether J_c - s has a Cholesky factor, which is linear in the length.
        high = float(np.abs(bands).max()) * 4 * dim
        low = -high
        for _ in range(60):
            middle = (low + high) / 2
            try:
                scipy.linalg.cholesky_banded(bands - middle * (depth == 0), lower=True)
                low = middle
            except np.linalg.LinAlgError:
                high = middle
        return low


def systems_of(
    model: StateSpaceModel, curvature: Numbers | None = None, complete: np.ndarray | None = None
) -> list[LinearSystem]:
    """One system for each distinct coordinate if they separate, and otherwise one for all."""
    dynamics, observation = model.dynamics, model.observation
    channels = (
        observation.num_channels(dynamics.state_dim, 0) if complete is None else len(complete)
    )
    prior = build_prior(dynamics, count_states(dynamics, observation, channels))
    if prior.singular or getattr(getattr(observation, "loading", None), "ndim", 0) == 3:
        raise ValueError(
            "The theory needs one loading, and the density of a whole path. A model with "
            "components or a zero variance has none."
        )
    parts = prior.gaussian_parts
    if parts is None or not observation.convex:
        raise ValueError("The theory needs linear normal dynamics and log-concave observations.")
    least, most = np.zeros(1), np.full(1, np.inf)
    if isinstance(observation, AbstractLinked):
        least, most = (
            np.broadcast_to(np.asarray(end), channels)
            for end in observation.curvature_range(channels)
        )
        least = least if complete is None else least * complete
        if observation.loading is not None:
            loading = np.asarray(observation.loading, np.float64)
            least = loading.T * least @ loading
            most = loading.T * most @ loading if np.all(np.isfinite(most)) else np.inf
    typical = least if curvature is None else square(curvature, "curvature")
    given = (parts[0], parts[1].covariance, parts[2].precision, least, typical, most)
    arrays = [np.asarray(array, np.float64) for array in given]
    if any(array.ndim and len(array) not in (1, prior.dim) for array in arrays):
        raise ValueError(f"curvature must fit the model's {prior.dim} states.")
    arrays = [array if array.ndim == 2 else np.broadcast_to(array, prior.dim) for array in arrays]
    if any(array.ndim == 2 for array in arrays):
        return [LinearSystem(*(array if array.ndim == 2 else np.diag(array) for array in arrays))]
    return [LinearSystem(*row[:, None, None]) for row in np.unique(np.stack(arrays, 1), axis=0)]


def _norm(matrix: np.ndarray) -> float:
    return float(np.linalg.norm(matrix, 2))


def _radius(matrix: np.ndarray) -> float:
    return float(np.max(np.abs(np.linalg.eigvals(matrix))))
