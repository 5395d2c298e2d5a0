"""When a plain call works in float64 although JAX is set to float32, and what it then returns.

A problem's condition number is the size of its numbers in units of its noise: a pressure of
101,325 Pa, measured to 1 Pa, has 1e5. Rounding then costs about that many times ε of the noise.

A parameter or a result that float32 would spoil is a NumPy float64 array. Any other is a JAX array.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, PyTree

from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, to_device
from jaxhmm.runtime.buckets import stays_on_device
from jaxhmm.runtime.constants import cache_by_precision
from jaxhmm.runtime.devices import sample_rows

# Up to this condition number, float32 rounds by less than 1e-4 of the noise.
WELL_CONDITIONED = 1e3
# That share, by which a result may be rounded too.
TOLERANCE = 1e-4
# Within this factor of 1, a sum of a scale's squares neither overflows nor underflows in float32.
_SAFE_SCALE = 1e14
# Under a transformation, data is refused if rounding would change it by this share of its noise.
_MOST_ROUNDING = 0.02

cache_by_precision()
Result = TypeVar("Result")


def in_float32() -> bool:
    """Whether JAX is set to float32, on hardware that has float64 too."""
    return float_dtype() == np.float32 and jax.default_backend() != "tpu"


def float64(wanted: bool = True) -> AbstractContextManager:
    """A context in which this thread works in float64, if that is `wanted` and possible."""
    return jax.enable_x64(True) if wanted and in_float32() else nullcontext()


def cast(tree: PyTree) -> PyTree:
    """`tree` with its float32 arrays widened, if the working precision is float64."""

    def widen(leaf: PyTree) -> PyTree:
        if getattr(leaf, "dtype", None) != np.float32:
            return leaf
        return (leaf if stays_on_device(leaf) else np.asarray(leaf)).astype(np.float64)

    return tree if float_dtype() == np.float32 else jax.tree.map(widen, tree)


def narrowed(tree: PyTree, tolerance: float | None = None) -> PyTree:
    """Results from `float64`, once it has ended, with their floats in the working precision.

    With a `tolerance`, an array that rounding would change by more stays in float64.
    """

    def narrow(leaf: PyTree) -> PyTree:
        if getattr(leaf, "dtype", None) != np.float64:
            return leaf
        if stays_on_device(leaf) and (tolerance is None or not leaf.is_fully_addressable):
            with jax.enable_x64(True):
                return leaf.astype(np.float32)
        exact = np.asarray(leaf)
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = exact.astype(np.float32)
            spoilt = tolerance is not None and np.any(abs(rounded - exact) > tolerance)
        return exact if spoilt else jax.device_put(rounded)

    return jax.tree.map(narrow, tree) if float_dtype() == np.float32 else tree


def in_float64(
    function: Callable[..., Result],
    *arguments: PyTree,
    tolerance: Callable[[Result], float] | None = None,
) -> Result:
    """`function(*arguments)`, in float64 unless they are traced. The result is `narrowed`."""
    if is_traced(arguments):
        return function(*arguments)
    with jax.core.eval_context():
        with float64():
            result = function(*cast(arguments))
        return narrowed(result, tolerance and tolerance(result))


def needs_float64(model: PyTree, condition: float) -> bool:
    """Whether a plain call would be spoilt by float32, given its `condition` number."""
    return condition > WELL_CONDITIONED or has_float64(model)


def on_host(tree: PyTree) -> PyTree:
    """Results from `float64` that are to stay so. JAX cannot use float64 arrays outside it."""

    def fetch(leaf: PyTree) -> PyTree:
        return (
            np.asarray(leaf) if isinstance(leaf, jax.Array) and leaf.is_fully_addressable else leaf
        )

    return jax.tree.map(fetch, tree)


def fitted(model: PyTree, condition: float, steps: int) -> PyTree:
    """A model from a fit in `float64`, once that has ended, as the user gets it."""
    # Rounding must stay far below the standard errors, which shrink as the data grows.
    if in_float32() and not condition <= min(WELL_CONDITIONED, 3e5 / steps**0.5):
        return on_host(model)
    return jax.tree.map(
        lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, narrowed(model)
    )


def stored(values: AnyArray, condition: float) -> Any:
    """A parameter as a model keeps it, given the `condition` number of its part."""
    if condition <= WELL_CONDITIONED or is_traced(values) or not in_float32():
        return to_device(values)
    with jax.ensure_compile_time_eval():
        return narrowed(np.array(values, np.float64), tolerance=0)


def has_float64(tree: PyTree) -> bool:
    """Whether `tree` holds parameters that the working precision would round."""
    wide = (type(leaf) is np.ndarray and leaf.dtype == np.float64 for leaf in jax.tree.leaves(tree))
    return any(wide) and float_dtype() == np.float32


def exact_namespace(part: PyTree) -> ModuleType:
    """`numpy` for a part with float64 parameters, so that they read back whole; or `jax.numpy`."""
    return np if has_float64(part) and not is_traced(part) else jnp


def condition_number(size: ArrayLike, noise: ArrayLike) -> float:
    """The largest `size` over its `noise`; infinite in extreme units, and 0 if it is not known."""
    if isinstance(size, jax.core.Tracer) or isinstance(noise, jax.core.Tracer):
        return 0.0
    size, noise = np.asarray(size), np.asarray(noise)
    if not 1 / _SAFE_SCALE < noise.min(initial=1) <= noise.max(initial=1) < _SAFE_SCALE:
        return math.inf
    return float((abs(size) / noise).max(initial=0))


def host_exp(raw: AnyArray) -> Any:
    """exp(raw) for `condition_number`. NumPy compiles nothing, and a traced value stays unknown."""
    if isinstance(raw, jax.core.Tracer):
        return raw
    with np.errstate(over="ignore"):
        return np.exp(np.asarray(raw, np.float64))


def magnitudes(values: Float[AnyArray, "N D"]) -> Float[np.ndarray, " D"]:
    """The largest size in each column, judged from a sample."""
    return np.fmax.reduce(abs(sample_rows(values, 256)), initial=0)


def data_condition(values: Float[AnyArray, "N D"]) -> float:
    """A condition number for when no model gives the noise, from the data's typical steps."""
    return condition_number(*_level_and_step(values))


def check_resolution(values: Float[AnyArray, "N D"] | None, name: str) -> None:
    """Refuses known data that a transformation in float32 would round beyond recognition.

    The observations, y, are judged against their noise, and covariates against their spread.
    """
    if not isinstance(values, np.ndarray) or float_dtype() in (values.dtype, np.float64):
        return
    if name == "gaps":  # They are differences already, and may well all be equal.
        return
    values = values.reshape(len(values), math.prod(values.shape[1:]))
    sample = sample_rows(values, 256)
    with np.errstate(over="ignore", invalid="ignore"):
        rounding = column_medians(abs(sample.astype(float_dtype()) - sample), 0)
        deviations = abs(sample - column_medians(sample, 0)[None])
    spread = column_medians(np.where(deviations > 0, deviations, np.nan), np.inf)
    if np.any(rounding > _MOST_ROUNDING * (_level_and_step(values)[1] if name == "y" else spread)):
        raise ValueError(
            f"{name} varies too little about its offset for float32, which jit, vmap and grad "
            "work in. Centre it, make a plain call, or set jax_enable_x64."
        )


def _level_and_step(values: Float[AnyArray, "N D"]) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median size, and its median change between rows where there is one."""
    now, later = (sample_rows(values, 256, lag) for lag in (0, 1))
    with np.errstate(invalid="ignore"):
        level, change = column_medians(abs(now), 0), abs(later - now)
    return level, column_medians(
        np.where(change > 0, change, np.nan), np.where(level > 0, level, 1)
    )


def column_medians(
    sample: Float[np.ndarray, "N D"], otherwise: ArrayLike
) -> Float[np.ndarray, " D"]:
    """Of each column's finite entries. NumPy's `nanmedian` is slow, and warns if there are none."""
    count = np.isfinite(sample).sum(0)
    if not count.any():
        return np.broadcast_to(otherwise, count.shape)
    return np.where(count > 0, np.sort(sample, 0)[count // 2, np.arange(len(count))], otherwise)
