"""Rounding of lengths, so that many lengths share one compiled program."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, namespace, to_jax

# XLA on the CPU reads a host buffer in place only if it starts at a multiple of this.
_ALIGNMENT = 64


def bucket(size: int, smallest: int = 128, cheap: int = 4096) -> int:
    """`size` rounded up: to a power of two as far as `cheap`, and then more finely."""
    power = 1 << (max(int(size), smallest) - 1).bit_length()
    grain = power if power <= cheap else power // (8 if power <= 16 * cheap else 16)
    return -(-max(size, 1) // grain) * grain


def pad_rows(
    values: AnyArray, rows: int, dtype: np.dtype, filler: ArrayLike = 0, stop: int | None = None
) -> AnyArray:
    """`values` as `dtype`, followed by `filler` up to `rows` rows. Any from `stop` on are unset."""
    if len(values) == rows and isinstance(values, jax.Array):
        return values.astype(dtype)
    if stays_on_device(values):
        tail = jnp.broadcast_to(jnp.asarray(filler, dtype), (rows - len(values), *values.shape[1:]))
        return jnp.concatenate([values.astype(dtype), tail])
    padded = aligned_empty((rows, *values.shape[1:]), dtype)
    padded[: len(values)] = values
    tail = padded[len(values) : stop]
    tail[:1] = filler
    if tail.size:
        # NumPy is slow along the long axis of a narrow array, unless a row is one item.
        items = tail.reshape(len(tail), -1).view(f"V{tail[:1].nbytes}")
        items[1:] = items[0, 0]
    return padded


def repeat_rows(values: AnyArray, rows: int) -> AnyArray:
    """`values` as floats, repeated up to `rows` rows, for code that must see only real data."""
    xp = namespace(values)
    return xp.asarray(values, float_dtype())[np.arange(rows) % len(values)]


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that JAX on the CPU can use without a copy."""
    size = math.prod(shape) * dtype.itemsize
    # Finding an address takes longer than copying a few pages.
    if size <= 2**14:
        return np.empty(shape, dtype)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def trim_rows(values: AnyArray, rows: int, start: int = 0) -> Array:
    """`values[start:rows]`. On the CPU this compiles nothing, and from row 0 it copies nothing."""
    if isinstance(values, jax.Array) and len(values) == rows and start == 0:
        return values
    if stays_on_device(values):
        return to_jax(values[start:rows])
    return to_jax(np.asarray(values)[start:rows])


def stays_on_device(values: AnyArray) -> bool:
    """Whether JAX, and not NumPy, should reshape or convert `values`."""
    if not isinstance(values, jax.Array):
        return False
    if is_traced(values) or not values.is_fully_addressable:
        return True
    # A round trip through the host beats compiling for each length only while the array is small.
    return values.nbytes > 2**18 and next(iter(values.devices())).platform != "cpu"
