"""Powers of a transition matrix, and how fast they forget the start.

Each function works in the namespace `xp`: NumPy for known values, and `jax.numpy` for traced ones.
"""

from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.linalg import einsum

AnyArray = Array | np.ndarray
# The leading binary digits of a mixing time that are found: all that float32 can hold.
_DIGITS = 24


def advance(
    xp: ModuleType,
    transition: Float[AnyArray, "K K"],
    laws: Float[AnyArray, "L K"] | None,
    n: int | Array,
) -> Float[AnyArray, "L K"]:
    """`laws` after n steps, by repeated squaring. `None` stands for the identity."""
    identity = np.eye(len(transition), dtype=transition.dtype)
    if not isinstance(n, int):

        def use_digit(place: Array, carry: tuple) -> tuple:
            laws, power = carry
            return jnp.where(n >> place & 1, _compose(xp, laws, power), laws), _compose(
                xp, power, power
            )

        start = jnp.asarray(identity if laws is None else laws), jnp.asarray(transition)
        return jax.lax.fori_loop(0, 31, use_digit, start)[0]
    while n:
        if n % 2:
            laws = transition if laws is None else _compose(xp, laws, transition)
        if n := n // 2:
            transition = _compose(xp, transition, transition)
    return identity if laws is None else laws


def second_eigenvalue_modulus(
    xp: ModuleType, transition: Float[AnyArray, "K K"]
) -> Float[AnyArray, ""]:
    moduli = xp.append(abs(xp.linalg.eigvals(transition)), 0)
    return xp.minimum(xp.sort(moduli)[-2], 1)


def mixing_time(
    xp: ModuleType,
    transition: Float[AnyArray, "K K"],
    law: Float[AnyArray, " K"],
    distance: Float[AnyArray, ""],
) -> Float[AnyArray, ""]:
    """Doubles n until the chain is within `distance` of `law`, then settles n digit by digit."""
    if xp is jnp:
        transition, law = jax.lax.stop_gradient((jnp.asarray(transition), jnp.asarray(law)))
    identity = xp.eye(len(transition), dtype=transition.dtype)

    def far(power: AnyArray) -> AnyArray:
        return ~(abs(power - law[None]).sum(1).max() / 2 <= distance)

    def double(carry: tuple) -> tuple:
        exponent, power, recent = carry
        return exponent + 1, _compose(xp, power, power), _put(recent, exponent % _DIGITS, power)

    top, power, recent = _while(
        xp,
        lambda carry: far(carry[1]) & (carry[0] < xp.finfo(identity.dtype).maxexp - 1),
        double,
        (0, transition, xp.empty((_DIGITS, *identity.shape), identity.dtype)),
    )

    def try_digit(carry: tuple) -> tuple:
        exponent, steps, power = carry
        longer = _compose(xp, power, recent[exponent % _DIGITS])
        taken = far(longer)
        steps += taken * xp.ldexp(identity[0, 0], exponent)
        return exponent - 1, steps, xp.where(taken, longer, power)

    lowest, start = xp.maximum(top - _DIGITS, 0), (top - 1, 0 * identity[0, 0], identity)
    _, last_far, _ = _while(xp, lambda carry: carry[0] >= lowest, try_digit, start)
    return xp.where(far(power), xp.inf, last_far + far(identity))


def _while(xp: ModuleType, going: Callable, step: Callable, carry: tuple) -> tuple:
    if xp is jnp:
        return jax.lax.while_loop(going, step, carry)
    while going(carry):
        carry = step(carry)
    return carry


def _put(stack: AnyArray, index: int | Array, value: AnyArray) -> AnyArray:
    if isinstance(stack, jax.Array):
        return stack.at[index].set(value)
    stack[index] = value
    return stack


def _compose(
    xp: ModuleType, laws: Float[AnyArray, "L K"], transition: Float[AnyArray, "K K"]
) -> AnyArray:
    product = einsum("li,ij->lj", laws, transition) if xp is jnp else laws @ transition
    # Squaring would double the rounding error of the sums each time.
    product /= product.sum(1, keepdims=True)
    return product
