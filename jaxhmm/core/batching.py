"""Control flow that stays cheap under `vmap`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree


@jax.custom_batching.custom_vmap
def anywhere(flags: Bool[Array, "..."]) -> Bool[Array, ""]:
    """Whether any flag is set, in any member of an enclosing `vmap` too.

    Given a mapped predicate, `cond` runs both branches and `while_loop` copies its whole carry at
    each turn. Use this where a needless turn is harmless.
    """
    return jnp.any(flags)


@anywhere.def_vmap
def _anywhere_mapped(size: int, mapped: PyTree, flags: Array) -> tuple[Array, bool]:
    return anywhere(flags), False
