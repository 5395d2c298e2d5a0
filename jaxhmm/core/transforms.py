"""Small additions to JAX's transformations."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

P = ParamSpec("P")
R = TypeVar("R")

_ARRAYS = (np.ndarray, np.generic, jax.Array)
# XLA on the CPU shares out operations so small that waking a thread takes longer than the work.
_ONE_CORE = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


@dataclass_transform(frozen_default=True)
def record(cls: type[R]) -> type[R]:
    """Makes a frozen dataclass that is a pytree.

    It serves for what is built on every call, where an equinox module is ten times slower.
    """
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def compiled(function: Callable[P, R], one_core: bool = False) -> Callable[P, R]:
    """`jax.jit` with every leaf static that is not an array.

    `equinox.filter_jit` does the same, but its dispatch takes longer than decoding 1,000 steps.
    A function for `one_core` of the CPU cannot be called inside a transformation.
    """

    def run(arrays: list[Any], structure: Any, others: tuple[Any, ...]) -> Any:
        leaves = [other if a is None else a for a, other in zip(arrays, others, strict=True)]
        args, kwargs = jax.tree.unflatten(structure, leaves)
        return function(*args, **kwargs)  # pyright: ignore[reportCallIssue]

    run.__name__ = function.__name__
    jitted = jax.jit(run, static_argnums=(1, 2), compiler_options=_ONE_CORE if one_core else None)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = [leaf if isinstance(leaf, _ARRAYS) else None for leaf in leaves]
        others = [leaf if a is None else None for leaf, a in zip(leaves, arrays, strict=True)]
        return jitted(arrays, structure, tuple(others))

    return call


@jax.custom_batching.custom_vmap
def anywhere(flags: Bool[Array, "..."]) -> Bool[Array, ""]:
    """Whether any flag is set, in any member of an enclosing `vmap` too.

    Given a mapped predicate, `cond` runs both branches and `while_loop` copies its whole carry at
    each turn. Use this where a needless turn is harmless.
    """
    return jnp.any(flags)


@anywhere.def_vmap
def _anywhere_mapped(size: int, mapped: Any, flags: Array) -> tuple[Array, bool]:
    return anywhere(flags), False
