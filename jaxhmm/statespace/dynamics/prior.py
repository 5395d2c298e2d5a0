"""The law of the hidden path, in the form that the algorithms compute with."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxhmm.core.records import record
from jaxhmm.statespace.algebra import matrices
from jaxhmm.statespace.algebra.matrices import Matrix, Path, Stack, apply, full, product
from jaxhmm.statespace.dynamics.laws import AbstractPotential, Quadratic
from jaxhmm.statespace.parameters import Function


@record
class PathPrior:
    """x_0 ~ start and x_t = A(x_{t-1}) + noise, with every inverse and factor worked out once.

    Attributes:
        transition: A, as a matrix or as the user's function.
        stationary_scale: each coordinate's stationary standard deviation, or 0 if it has none.
        singular: whether some variance is zero, so that the path has no density.
        proper: for a flat start, any states that have a law all the same.
    """

    transition: Matrix | Function
    noise: AbstractPotential
    start: AbstractPotential
    stationary_scale: Float[Array, " d"]
    starts_stationary: bool = dataclasses.field(default=False, metadata={"static": True})
    starts_flat: bool = dataclasses.field(default=False, metadata={"static": True})
    singular: bool = dataclasses.field(default=False, metadata={"static": True})
    proper: tuple[bool, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def dim(self) -> int:
        return len(self.stationary_scale)

    @property
    def gaussian_parts(self) -> tuple[Matrix, Quadratic, Quadratic] | None:
        """The transition, the noise and the start, if the whole path is normal."""
        transition, noise, start = self.transition, self.noise, self.start
        if isinstance(noise, Quadratic) and isinstance(start, Quadratic):
            return None if isinstance(transition, Function) else (transition, noise, start)
        return None

    @property
    def gaussian(self) -> bool:
        return self.gaussian_parts is not None

    @property
    def separable(self) -> bool:
        """Whether the coordinates are independent normal chains."""
        parts = self.gaussian_parts
        return bool(parts and parts[0].ndim == parts[1].factor.ndim == parts[2].factor.ndim == 1)

    def posterior_spread(
        self, information: Float[Array, " #d"], separate: bool
    ) -> Float[Array, " d"]:
        """Roughly the posterior's standard deviation, if each step adds this `information`.

        For a steady AR(1) the variance is 1 / √(most · least), from the ends of the Hessian's
        spectrum. Where `least` is unknown, `most` stands in for it, which errs on the small side.
        """
        noise, scale = self.noise, self.stationary_scale
        normal = isinstance(noise, Quadratic)
        stiff = 4 * (matrices.diagonal(noise.precision) if normal else noise.spread**-2)
        variance = jnp.where(scale > 0, scale, 1) ** 2
        soft = jnp.where(scale > 0, 1 / variance / (variance * stiff), 0 if separate else stiff)
        most, least = stiff + information, jnp.maximum(soft + information, 1e-6 * stiff)
        return most**-0.25 * least**-0.25

    def predict(self, x: Path) -> Path:
        """A(x) for each row."""
        if isinstance(self.transition, Function):
            return jax.vmap(self.transition.value)(x).astype(x.dtype)
        return apply(self.transition, x)

    def pull_back(self, x: Path, cotangent: Path) -> Path:
        """A'(x)ᵀ cotangent for each row."""
        if isinstance(self.transition, Function):
            return jax.vjp(self.predict, x)[1](cotangent)[0]
        return apply(self.transition.T, cotangent)

    def jacobians(self, x: Path, dense: bool) -> Stack:
        """A'(x) for each row. Unless `dense`, a stable diagonal stand-in, exact if separable."""
        if isinstance(self.transition, Function):
            stack = matrices.row_jacobians(self.predict, x, dense)
        else:
            stack = matrices.restack(self.transition[None], dense)
        return stack if dense or self.separable or self.dim == 1 else jnp.clip(stack, -1, 1)

    def marginal(self, time: Int[Array, ""]) -> AbstractPotential:
        """The law of x_time. Where that has no closed form, the start stands in for it."""
        parts = self.gaussian_parts
        if not parts or parts[1].mean is not None or self.starts_flat or self.starts_stationary:
            return self.start
        transition, noise, start = parts
        if not self.separable:
            transition = full(transition)
        power, covariance = matrices.gram_sum(transition, noise.covariance, time)
        covariance += product(power, start.covariance, power.T)
        mean = None if start.mean is None else apply(power, start.mean[None])[0]
        law = Quadratic.from_covariance(covariance, mean)
        # An explosive chain overflows, and is then as good as flat.
        return jax.tree.map(lambda part: jnp.where(jnp.isfinite(part), part, 0), law)

    def sample(self, key: PRNGKeyArray, steps: int) -> Path:
        # Components have no other start to take, so their flat states begin at zero.
        if self.starts_flat and not self.proper:
            raise ValueError("A flat start cannot be simulated: give a finite initial_covariance.")
        start_key, noise_key = jax.random.split(key)

        def advance(x: Array, noise: Array) -> tuple[Array, Array]:
            return self.predict(x) + noise[None], x[0]

        first = self.start.sample(start_key, (1, self.dim))
        return jax.lax.scan(advance, first, self.noise.sample(noise_key, (steps, self.dim)))[1]
