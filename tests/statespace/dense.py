"""An independent reference: the whole path as one vector, with its whole Hessian in float64."""

from dataclasses import dataclass, field

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
import scipy.special
import scipy.stats

import jaxhmm as jh
from jaxhmm import dynamics, observations

FAMILIES = ("Normal", "Poisson", "Bernoulli", "Binomial", "NegativeBinomial")
SCALE, TRIALS, SHAPE = 0.7, 5, 2.5
COUPLED = (np.array([[0.8, 0.3], [0, 0.5]]), np.array([[1, 0.2], [0.2, 0.5]]))


@dataclass
class Reference:
    family: str
    transition: np.ndarray
    covariance: np.ndarray
    start: np.ndarray | None = None
    offset: np.ndarray | float = 0.0
    loading: np.ndarray | None = None
    weights: np.ndarray | None = None
    scale: float = field(default=SCALE)

    def model(self):
        first = {"Normal": [self.scale], "Binomial": [TRIALS], "NegativeBinomial": [SHAPE]}
        arguments = (*first.get(self.family, []), self.offset, self.loading, self.weights)
        return jh.StateSpaceModel(
            dynamics.LinearGaussian(self.transition, self.covariance, self.start),
            getattr(observations, self.family)(*arguments),
        )

    def matrices(self, dim):
        def full(value):
            return value if np.ndim(value) == 2 else np.eye(dim) * value

        transition, covariance = full(self.transition), full(self.covariance)
        if self.start is None:
            return (
                transition,
                covariance,
                scipy.linalg.solve_discrete_lyapunov(transition, covariance),
            )
        return transition, covariance, full(self.start)

    def precision(self, steps, dim):
        return self._sparse_precision(steps, dim).toarray()

    def _sparse_precision(self, steps, dim):
        transition, covariance, start = self.matrices(dim)
        moves = scipy.sparse.kron(scipy.sparse.eye(steps, k=-1), transition) if steps > 1 else 0
        whiten = scipy.sparse.eye(steps * dim) - moves
        blocks = [np.linalg.inv(start)] + [np.linalg.inv(covariance)] * (steps - 1)
        return whiten.T @ _block_diagonal(np.array(blocks)) @ whiten

    def law(self, eta):
        """The law of y, and the two derivatives of minus its log-density as a function of y."""
        p, rate = scipy.special.expit(eta), np.exp(np.minimum(eta, 300))
        if self.family == "Normal":
            precision = self.scale**-2 + 0 * eta
            return scipy.stats.norm(eta, self.scale), lambda y: ((eta - y) * precision, precision)
        if self.family == "Poisson":
            return scipy.stats.poisson(rate), lambda y: (rate - y, rate)
        if self.family == "NegativeBinomial":
            q = rate / (rate + SHAPE)
            law = scipy.stats.nbinom(SHAPE, 1 - q)
            return law, lambda y: ((y + SHAPE) * q - y, (y + SHAPE) * q * (1 - q))
        trials = TRIALS if self.family == "Binomial" else 1
        return scipy.stats.binom(trials, p), lambda y: (trials * p - y, trials * p * (1 - p))

    def predictor(self, x, inputs):
        eta = (x if self.loading is None else x @ self.loading.T) + self.offset
        return eta if inputs is None else eta + inputs @ np.atleast_2d(self.weights).T

    def simulate(self, rng, steps, dim, inputs=None, missing=0.0):
        transition, covariance, _ = self.matrices(dim)
        x = rng.multivariate_normal(np.zeros(dim), covariance, steps)
        for t in range(1, steps):
            x[t] += transition @ x[t - 1]
        eta = self.predictor(x, inputs)
        y = self.law(np.minimum(eta, 4))[0].rvs(eta.shape, rng).astype(np.float32)
        return np.where(rng.random(y.shape) < missing, np.nan, y).astype(np.float64)

    def energy(self, x, y, inputs=None):
        precision, law = self.precision(*x.shape), self.law(self.predictor(x, inputs))[0]
        prior = x.ravel() @ precision @ x.ravel() - np.linalg.slogdet(precision / (2 * np.pi))[1]
        return prior / 2 - np.nansum((law.logpdf if self.family == "Normal" else law.logpmf)(y))

    def solve(self, y, inputs=None):
        """The MAP path, and the Hessian there."""
        x, hessian = self._newton(y, inputs)
        return x, hessian.toarray()

    def mode(self, y, inputs=None):
        """The MAP path, at any length."""
        return self._newton(y, inputs)[0]

    def _newton(self, y, inputs):
        loading = np.eye(y.shape[1]) if self.loading is None else self.loading
        x = np.zeros((len(y), loading.shape[1]))
        precision = self._sparse_precision(*x.shape)
        for _ in range(200):
            derivatives = self.law(self.predictor(x, inputs))[1](y)
            first, second = (np.where(np.isnan(y), 0, part) for part in derivatives)
            blocks = np.einsum("ti,ij,ik->tjk", second, loading, loading)
            hessian = precision + _block_diagonal(blocks)
            gradient = precision @ x.ravel() + (first @ loading).ravel()
            step = scipy.sparse.linalg.spsolve(hessian.tocsc(), gradient, "NATURAL")
            size = np.abs(step).max()
            x -= step.reshape(x.shape) / (1 if self.family == "Normal" else max(size, 1))
            if size <= 1e-9 * np.abs(x).max():
                return x, hessian
        raise AssertionError("The reference did not converge.")

    def laplace(self, y, inputs=None):
        x, hessian = self.solve(y, inputs)
        volume = np.linalg.slogdet(hessian / (2 * np.pi))[1] / 2
        std = np.sqrt(np.diag(np.linalg.inv(hessian))).reshape(x.shape)
        return x, std, -self.energy(x, y, inputs) - volume


def _block_diagonal(blocks):
    return scipy.sparse.bsr_matrix((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1)))


def rms(difference):
    return float(np.sqrt(np.mean(np.square(difference))))
