"""Checks of users' arguments, with errors that name the offending entry."""

import numbers

import jax.numpy as jnp
import numpy as np

from jaxhmm.core.types import Numbers
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced


def require(valid: AnyArray, values: AnyArray, name: str, rule: str) -> None:
    """Raises `ValueError` for the first entry of `values` that is not `valid`, unless traced."""
    if is_traced(valid, values) or np.all(np.asarray(valid)):
        return
    index = np.unravel_index(np.argmin(np.asarray(valid)), np.shape(valid))
    place = f"{name}[{', '.join(map(str, index))}]" if index else name
    raise ValueError(f"{place} is {np.asarray(values)[index]:.10g}, but {rule}.")


def check_whole(value: object, name: str, least: int) -> None:
    if not (isinstance(value, numbers.Integral) and int(value) >= least):
        raise ValueError(f"{name} is {value!r}, but it must be a whole number of at least {least}.")


def finite_array(values: Numbers, name: str) -> AnyArray:
    """`float_array`, checked if its value is known."""
    array = float_array(values, name)
    if isinstance(array, np.ndarray):
        require(np.isfinite(array), array, name, "it must be finite")
    return array


def float_array(values: Numbers, name: str) -> AnyArray:
    """A parameter as a float array: NumPy's float64 if its value is known."""
    if is_traced(values):
        return jnp.asarray(values, float_dtype())
    try:
        return np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
