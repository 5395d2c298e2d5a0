"""Known arrays and traced ones: the decision between a plain call and a transformed one."""

from types import ModuleType
from typing import TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

Tree = TypeVar("Tree")
# NumPy while the values are known, since that compiles nothing, and JAX under a transformation.
AnyArray = Array | np.ndarray
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


def float_dtype() -> np.dtype:
    """float32, or float64 under `jax_enable_x64`."""
    return _FLOATS[bool(jax.enable_x64.value)]


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf belongs to a transformation, so that Python cannot read its value."""
    kinds = set(map(type, jax.tree.leaves(trees)))
    return any(issubclass(kind, jax.core.Tracer) for kind in kinds)


def count_members(*trees: PyTree) -> int:
    """The members of the `vmap` that the leaves belong to. An inner `jit` hides them, giving 1."""
    mapped = (x for x in jax.tree.leaves(trees) if getattr(x, "batch_dim", None) is not None)
    return max((x.val.shape[x.batch_dim] for x in mapped), default=1)


def namespace(*trees: PyTree) -> ModuleType:
    """`jax.numpy` for traced values and `numpy` for known ones."""
    return jnp if is_traced(*trees) else np


def known(values: Tree) -> Tree:
    """Known values as NumPy's, whose arithmetic compiles nothing."""
    return values if is_traced(values) else jax.device_get(values)


def to_jax(values: AnyArray) -> Array:
    """A result as a JAX array, unless it is in float64 to keep digits that JAX would drop."""
    if isinstance(values, jax.Array) or values.dtype.itemsize > float_dtype().itemsize:
        return values  # pyright: ignore[reportReturnType]
    with jax.core.eval_context():
        return jax.device_put(values)


def to_device(values: AnyArray) -> Array:
    """`values` in the working float type, as a JAX array. Known values compile nothing."""
    if is_traced(values):
        return jnp.asarray(values, float_dtype())
    # Copied, because a JAX array on the CPU may share memory with its source.
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.array(values, float_dtype()))
