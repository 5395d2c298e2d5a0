"""A repair to JAX, so that one NumPy array can serve in both precisions.

JAX caches each NumPy array's conversion without regard to `jax.enable_x64`. Once a float32 trace
has closed over an array, a float64 one gets the rounded copy, and then fails or is silently wrong.
Users' functions close over arrays that the library cannot see, so only the cache can be mended.
"""

import weakref

import jax
import numpy as np
from jax.interpreters.xla import canonicalize_dtype_handlers as handlers


def cache_by_precision() -> None:
    """Replaces the cache with one that tells the precisions apart, if this JAX has the fault."""
    probe, found = np.zeros(1), []
    for wide in (False, True):
        with jax.enable_x64(wide):
            found.append(handlers[np.ndarray](probe))
    if found[0] is not found[1]:
        return
    typed, cache = type(found[0]), {}

    def convert(array: np.ndarray) -> np.ndarray:
        key = id(array), jax.enable_x64.value
        source, result = (ref() for ref in entry) if (entry := cache.get(key)) else (None, None)
        if source is not array or result is None:
            result = typed(np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype)))
            cache[key] = weakref.ref(array), weakref.ref(result, lambda _: cache.pop(key, None))
        return result

    handlers[np.ndarray] = convert
