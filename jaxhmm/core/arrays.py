"""Conventions for arrays: precision, tracing, and checks that name the offending entry."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

# NumPy while the values are known, since that compiles nothing, and JAX under a transformation.
AnyArray = Array | np.ndarray


def float_dtype() -> np.dtype:
    """float32, or float64 under `jax_enable_x64`."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf belongs to a transformation, so that Python cannot read its value."""
    kinds = set(map(type, jax.tree.leaves(trees)))
    return any(issubclass(kind, jax.core.Tracer) for kind in kinds)


def namespace(*trees: PyTree) -> Any:
    """`jax.numpy` for traced values and `numpy` for known ones."""
    return jnp if is_traced(*trees) else np


def einsum(subscripts: str, *operands: ArrayLike) -> Array:
    """`jnp.einsum` at full precision. By default, accelerators round its factors to 10 bits."""
    return jnp.einsum(subscripts, *operands, precision=jax.lax.Precision.HIGHEST)


def to_device(values: AnyArray) -> Array:
    """`values` in the working float type, as a JAX array. Known values compile nothing."""
    if is_traced(values):
        return jnp.asarray(values, float_dtype())
    # Copied, because a JAX array on the CPU may share memory with its source.
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.array(values, float_dtype()))


def require(valid: AnyArray, values: AnyArray, name: str, rule: str) -> None:
    """Raises `ValueError` for the first entry of `values` that is not `valid`, unless traced."""
    if is_traced(valid, values) or np.all(np.asarray(valid)):
        return
    index = np.unravel_index(np.argmin(np.asarray(valid)), np.shape(valid))
    place = f"{name}[{', '.join(map(str, index))}]" if index else name
    raise ValueError(f"{place} is {np.asarray(values)[index]:.10g}, but {rule}.")


def finite_array(values: Any, name: str) -> AnyArray:
    """A parameter as a float array: NumPy's float64 if its value is known, and then checked."""
    if is_traced(values):
        return jnp.asarray(values, float_dtype())
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    require(np.isfinite(array), array, name, "it must be finite")
    return array
