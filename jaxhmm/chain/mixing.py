"""Powers of a transition matrix, and how fast they forget the start."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.chain.elimination import stationary_distribution
from jaxhmm.core.arrays import einsum

# The leading binary digits of a mixing time that are found: all that float32 can hold.
_DIGITS = 24


@jax.jit
def advance(
    transition: Float[Array, "K K"], laws: Float[Array, "L K"], digits: Bool[Array, " bits"]
) -> Float[Array, "L K"]:
    """`laws` after n steps, given the binary digits of n with the lowest first."""

    def use_digit(carry: tuple, digit: Array) -> tuple:
        laws, power = carry
        return (jnp.where(digit, _compose(laws, power), laws), _compose(power, power)), None

    return jax.lax.scan(use_digit, (laws, transition), digits)[0][0]


@jax.jit
def second_eigenvalue_modulus(transition: Float[Array, "K K"]) -> Float[Array, ""]:
    moduli = jnp.append(abs(jnp.linalg.eigvals(transition)), 0)
    return jnp.minimum(jnp.sort(moduli)[-2], 1)


@jax.jit
def mixing_time(transition: Float[Array, "K K"], distance: Float[Array, ""]) -> Float[Array, ""]:
    """Doubles n until the chain is within `distance`, and then settles n digit by digit."""
    transition = jax.lax.stop_gradient(transition)
    law = stationary_distribution(transition)
    identity = jnp.eye(len(transition), dtype=transition.dtype)

    def far(power: Array) -> Array:
        return ~(abs(power - law[None]).sum(1).max() / 2 <= distance)

    def double(carry: tuple) -> tuple:
        exponent, power, recent = carry
        return exponent + 1, _compose(power, power), recent.at[exponent % _DIGITS].set(power)

    top, power, recent = jax.lax.while_loop(
        lambda carry: far(carry[1]) & (carry[0] < jnp.finfo(transition.dtype).maxexp - 1),
        double,
        (0, transition, jnp.zeros((_DIGITS, *identity.shape), identity.dtype)),
    )

    def try_digit(place: Array, carry: tuple) -> tuple:
        exponent = top - 1 - place
        longer = carry[0] + jnp.ldexp(identity[0, 0], exponent)
        power = _compose(carry[1], recent[exponent % _DIGITS])
        return jnp.where(far(power), longer, carry[0]), jnp.where(far(power), power, carry[1])

    start = jnp.zeros_like(identity[0, 0]), identity
    last_far, _ = jax.lax.fori_loop(0, jnp.minimum(top, _DIGITS), try_digit, start)
    return jnp.where(far(power), jnp.inf, last_far + far(identity))


def _compose(laws: Float[Array, "L K"], transition: Float[Array, "K K"]) -> Float[Array, "L K"]:
    product = einsum("li,ij->lj", laws, transition)
    # Squaring would double the rounding error of the sums each time.
    return product / product.sum(1, keepdims=True)
