"""Meshes and memory: the one file that knows where arrays live.

Work is split along one axis, `AXIS`, which runs over every device of the user's mesh.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, PyTree

from jaxhmm.runtime.arrays import AnyArray, is_traced
from jaxhmm.runtime.buckets import pad_rows, stays_on_device, trim_rows
from jaxhmm.runtime.programs import compiled
from jaxhmm.runtime.tuning import tuning

AXIS = "shards"


def flatten_mesh(mesh: Mesh | None) -> Mesh | None:
    """The devices of the user's `mesh` in a line along `AXIS`."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise ValueError(
            f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}: "
            "try jax.make_mesh((jax.device_count(),), ('time',))."
        )
    return Mesh(mesh.devices.reshape(-1), (AXIS,))


def count_devices(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.size


def shard(function: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], mesh: Mesh) -> Callable:
    """Runs `function(shared, rows) -> (shared, rows)` on each device of a flattened mesh.

    Both are pytrees. Every device has all of `shared`, and its own part of the first axis of
    `rows`. The `shared` result must be the same on every device: see `total` and `largest`.
    """
    specs = (PartitionSpec(), PartitionSpec(AXIS))
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)


def device_index() -> Array:
    """Inside `shard`: this device's place in the line."""
    return jax.lax.axis_index(AXIS)


def shift(values: PyTree, places: int) -> PyTree:
    """Inside `shard`: the `values` of the device `places` earlier in the line, or else zeros."""
    count = jax.lax.axis_size(AXIS)
    pairs = [(source, source + places) for source in range(count) if 0 <= source + places < count]
    return jax.lax.ppermute(values, AXIS, pairs)


def total(values: PyTree) -> PyTree:
    """Inside `shard`: the sum over devices."""
    return jax.lax.psum(values, AXIS)


def largest(values: PyTree) -> PyTree:
    """Inside `shard`: the maximum over devices."""
    return jax.tree.map(lambda leaf: jnp.max(jax.lax.all_gather(leaf, AXIS), 0), values)


def spread_rows(
    values: AnyArray, rows: int, dtype: np.dtype, mesh: Mesh | None, filler: ArrayLike = 0
) -> Array:
    """`values` as `dtype`, followed by `filler` up to `rows` rows, split evenly over the mesh.

    A process reads only its own devices' rows of a NumPy array or memory map.
    """
    if mesh is None:
        return jax.device_put(pad_rows(values, rows, dtype, filler))
    sharding = NamedSharding(mesh, PartitionSpec(AXIS))
    if is_traced(values) or spans_processes(values):
        return _resize(values, rows, dtype, sharding, filler)
    host = np.asarray(values)

    def part(index: tuple[slice, ...] | None) -> AnyArray:
        assert index is not None
        return pad_rows(host[index[0]], rows // mesh.size, dtype, filler)

    return jax.make_array_from_callback((rows, *host.shape[1:]), sharding, part)


def first_rows(values: AnyArray, rows: int, mesh: Mesh | None) -> Array:
    """Undoes the padding of `spread_rows`. Across processes, the rows stay spread if they can."""
    if mesh is None or not mesh.is_multi_process or rows % mesh.size:
        return trim_rows(values, rows)
    return _resize(values, rows, values.dtype, NamedSharding(mesh, PartitionSpec(AXIS)))


def zero_rows(shape: tuple[int, ...], dtype: np.dtype, mesh: Mesh | None) -> Array:
    """Zeros, with the first axis split evenly over the mesh."""
    return jnp.zeros(shape, dtype, device=mesh and NamedSharding(mesh, PartitionSpec(AXIS)))


def without_explicit_axes(values: AnyArray) -> AnyArray:
    """The same array in the same places, with any further sharding left to the compiler.

    `jax.make_mesh` gives explicit axes, under which every gather and pad would need a sharding.
    """
    if not isinstance(values, jax.Array) or not jax.typeof(values).sharding.mesh.explicit_axes:
        return values
    sharding: Any = jax.typeof(values).sharding if is_traced(values) else values.sharding
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    return jax.device_put(values, NamedSharding(mesh, sharding.spec))


def spans_processes(values: object) -> bool:
    """Whether part of `values` belongs to another process."""
    return isinstance(values, jax.Array) and not (is_traced(values) or values.is_fully_addressable)


def local_parts(values: AnyArray) -> list[tuple[int, np.ndarray]]:
    """The blocks of rows that this process holds, each with the index of its first row."""
    if isinstance(values, jax.Array) and spans_processes(values):
        shards = values.addressable_shards
        return [(part.index[0].start or 0, np.asarray(part.data)) for part in shards]
    return [(0, np.asanyarray(values))]


def take_rows(values: AnyArray, rows: np.ndarray) -> np.ndarray:
    """Some rows on the host, in float64, wherever the array lives."""
    if spans_processes(values):
        from jax.experimental.multihost_utils import process_allgather

        return np.asarray(process_allgather(values[rows], tiled=True), np.float64)
    return np.asarray((values if stays_on_device(values) else np.asarray(values))[rows], np.float64)


def sample_rows(values: AnyArray, most: int, lag: int = 0) -> np.ndarray:
    """At most so many evenly spaced rows, or the rows `lag` after those, as for `take_rows`."""
    rows = np.arange(0, len(values), len(values) // most + 1)
    return take_rows(values, np.minimum(rows + lag, len(values) - 1))


def require_memory(size: float, what: str, remedy: str, limit: int | None = None) -> None:
    """Refuses `size` bytes if they exceed `limit`, which is by default one device's memory."""
    limit = tuning().memory if limit is None else limit
    if size > limit:
        raise ValueError(
            f"{what} would take {size / 1e9:,.3g} GB of memory, but there is "
            f"{limit / 1e9:,.3g} GB. {remedy}"
        )


@compiled
def _resize(
    values: Array, rows: int, dtype: np.dtype, sharding: NamedSharding, filler: ArrayLike = 0
) -> Array:
    return jax.lax.with_sharding_constraint(pad_rows(values[:rows], rows, dtype, filler), sharding)
