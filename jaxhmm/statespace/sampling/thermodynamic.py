"""The exact marginal likelihood, by thermodynamic integration from a normal law."""

from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.densities import HALF_LOG_2PI
from jaxhmm.statespace.algebra.matrices import Path, where_rows
from jaxhmm.statespace.algebra.tridiagonal import Curvature, factorise
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.sampling.hamiltonian import Adaptation, BlockHMC
from jaxhmm.statespace.sampling.noise import Noise

_NODES, _DRAWS, _DISCARDED = 10, 100, 10


class _Tempered(eqx.Module):
    """The window with the energy βU + (1 - β)V, for the quadratic V about `anchor`."""

    window: WindowEnergy
    reference: Curvature
    anchor: Path
    beta: Float[Array, ""]

    def __getattr__(self, name: str) -> object:
        return getattr(self.window, name)

    def remainder(self, x: Path) -> Float[Array, "T #d"]:
        """The terms of U - V."""
        terms, normal = self.window.terms(x), self.reference.terms(x - self.anchor) / 2
        return terms - (normal if self.window.separable else jnp.sum(normal, 1, keepdims=True))

    def terms(self, x: Path) -> Float[Array, "T #d"]:
        return self.window.terms(x) - (1 - self.beta) * self.remainder(x)

    def gradient(self, x: Path) -> Path:
        normal = where_rows(self.window.free, self.reference.times(x - self.anchor))
        return normal + self.beta * (self.window.gradient(x) - normal)


def log_marginal_likelihood(
    window: WindowEnergy, sampler: BlockHMC, x: Path, adaptation: Adaptation, noise: Noise
) -> Float[Array, ""]:
    """log p(y) = log ∫ exp(-V) - ∫₀¹ E_β[U - V] dβ, where V is the tuned normal approximation.

    It takes 1,100 steps of a chain that has reached the posterior, from `noise.iteration` on.
    """
    reference = window.curvature(x)._replace(**adaptation.curvature)
    # With β = u², the nodes crowd near the normal law, whose tails make the integrand steep.
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    roots = (1 - nodes) / 2
    counted = (np.arange(_DISCARDED + _DRAWS) >= _DISCARDED) / _DRAWS
    betas, shares = np.repeat(roots**2, len(counted)), np.outer(weights * roots, counted).ravel()

    def step(state: tuple[Path, Noise, Array], node: tuple[Array, Array]) -> tuple[tuple, None]:
        (x, noise, total), (beta, share) = state, node
        tempered = _Tempered(window, reference, adaptation.anchor, beta)
        x, _ = sampler.move(cast(WindowEnergy, tempered), x, adaptation, noise, adapting=False)
        return (x, noise.following(), total + share * tempered.remainder(x).sum(1)), None

    start = (x, noise, jnp.zeros(len(x), x.dtype))
    (_, _, total), _ = jax.lax.scan(
        step, start, (jnp.asarray(betas, x.dtype), jnp.asarray(shares, x.dtype))
    )
    volume = where_rows(window.free, HALF_LOG_2PI - jnp.log(factorise(reference).pivots) / 2)
    return jnp.sum(volume.sum(1) - total)
