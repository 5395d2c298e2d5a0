"""Many sequences of any lengths, and the reading of users' data into them."""

import operator
from collections.abc import Iterator
from typing import Any, Literal, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from jaxhmm.core.checks import require
from jaxhmm.core.containers import (
    as_array,
    is_plain,
    require_same_columns,
    split_sequences,
)
from jaxhmm.core.frames import RowLabels, Table, joined_groups, labelled, to_frame
from jaxhmm.core.types import Numbers, Series
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace

# A result with time first: an array for one sequence, and `Sequences` for many.
PerStep = Any
# How the steps are stored: end to end, or in a rectangle that they may fill.
Storage = Literal["packed", "padded", "whole"]


@jax.tree_util.register_pytree_with_keys_class
class Sequences:
    """Sequences of any lengths. The library reads them end to end, and skips the padding.

    As a pytree it holds the padded array and the lengths. So other lengths compile nothing new
    under `jit`, and `vmap` takes one sequence at a time.

    Args:
        padded: shape (B, T, ...). Whatever lies beyond a sequence's length is ignored. A list of
            sequences of different lengths is padded to the longest.
        lengths: shape (B,); by default every sequence is whole.

    Raises:
        ValueError: if `padded` is not an array of numbers, or a length does not fit it.

    >>> batch = Sequences([[1, 2, 3], [4, 0, 0]], lengths=[3, 1])
    >>> len(batch), batch[1].tolist()
    (2, [4])
    """

    max_length: int

    def __init__(self, padded: Series, lengths: Numbers | None = None) -> None:
        parts = split_sequences(padded) if lengths is None else None
        if parts and (len(set(map(len, parts))) > 1 or not isinstance(padded, list | tuple)):
            ragged = read_sequences(padded, "padded")[0]
            padded, lengths = ragged.padded, ragged.lengths
            labelled(self, ragged.rows)
        # A memory map is read where it lies. Any other array may be overwritten by its owner.
        elif type(padded) is np.ndarray and padded.flags.writeable:
            padded = np.array(padded)
        self._stored = array = as_array(padded, "padded")
        if array.ndim < 2:
            raise ValueError(f"padded must have shape (sequences, steps, ...), not {array.shape}.")
        count, self.max_length = array.shape[:2]
        self._storage: Storage = "whole" if lengths is None else "padded"
        lengths = np.full(count, self.max_length) if lengths is None else lengths
        self._lengths = _check_lengths(lengths, count, self.max_length)

    @classmethod
    def packed(cls, values: AnyArray, lengths: AnyArray, max_length: int | None = None) -> Self:
        """Sequences that already lie end to end, so that memory follows the total of steps.

        Args:
            values: shape (N, ...), for N steps in all.
            lengths: shape (B,).
            max_length: the longest, which must be given if `lengths` is traced.

        Returns:
            Sequences that share the memory of `values`.
        """
        longest = int(np.max(lengths, initial=0)) if max_length is None else max_length
        self = cls.tree_unflatten((longest, "packed"), (values, lengths))
        self._values = values
        return self

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, AnyArray]], tuple[int, Storage]]:
        key = jax.tree_util.GetAttrKey
        children = [(key("values"), self._stored), (key("lengths"), self._lengths)]
        return children, (self.max_length, self._storage)

    @classmethod
    def tree_unflatten(cls, static: tuple[int, Storage], children: tuple[AnyArray, ...]) -> Self:
        self = object.__new__(cls)
        (self.max_length, self._storage), (self._stored, self._lengths) = static, children
        return self

    def __repr__(self) -> str:
        return f"Sequences({len(self)} of up to {self.max_length} steps, {np.shape(self._stored)})"

    @property
    def lengths(self) -> Int[AnyArray, " B"]:
        """The steps of each sequence."""
        if self._storage == "whole":
            return np.full(self._lengths.shape or 1, self.max_length, np.int32)
        return self._lengths[None] if self.is_member else self._lengths

    @property
    def values(self) -> Shaped[AnyArray, "N ..."]:
        """All the steps, end to end. If the lengths are traced, spare rows follow them."""
        if (values := getattr(self, "_values", None)) is None:
            values = self._end_to_end()
            # A traced array must not outlive its transformation.
            self._values = None if is_traced(values) else values
        return values

    def with_values(self, values: AnyArray) -> Self:
        """Other values for the same steps.

        Args:
            values: shape (N, ...).

        Returns:
            Sequences of the same lengths.
        """
        if self.is_member:
            return self.tree_unflatten((len(values), "padded"), (values, self._lengths))
        return labelled(self.packed(values, self.lengths, self.max_length), self.rows)

    @property
    def rows(self) -> RowLabels | None:
        """Where the steps lie in the pandas data that they were read from, if any."""
        return getattr(self, "_rows", None)

    def to_frame(self, name: str = "value") -> Table:
        """The steps as a pandas table.

        Args:
            name: that of the column. Several are numbered.

        Returns:
            For pandas data, its rows in its order. Otherwise the index is (sequence, step).
        """
        return to_frame(self, {name: self})

    @property
    def padded(self) -> Shaped[AnyArray, "B T ..."]:
        """One rectangular array, with zeros beyond each sequence's end."""
        if self._storage == "packed" and self._lengths.ndim > 1:
            return jax.vmap(lambda one: one.padded)(self)
        xp = namespace(self)
        rows, lengths = xp.asarray(self._stored), xp.asarray(self._lengths)[..., None]
        steps = np.arange(self.max_length).reshape((1,) * (lengths.ndim - 1) + (-1,))
        real = steps < lengths
        if self._storage == "packed":
            rows = rows[xp.where(real, xp.cumsum(lengths, 0) - lengths + steps, 0)]
        real = real.reshape(real.shape + (1,) * (rows.ndim - real.ndim))
        return xp.where(real, rows, rows.dtype.type(0))

    @property
    def is_member(self) -> bool:
        """Whether this is the one sequence that `vmap` has taken from many."""
        return np.ndim(self._lengths) == 0

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Shaped[AnyArray, "T ..."]:
        index = range(len(self))[operator.index(index)]
        values, lengths = self._sliceable()
        start = int(lengths[:index].sum())
        return values[start : start + int(lengths[index])]

    def __iter__(self) -> Iterator[Shaped[AnyArray, "T ..."]]:
        values, lengths = self._sliceable()
        ends = np.cumsum(lengths)
        return (values[start:end] for start, end in zip(ends - lengths, ends, strict=True))

    def _end_to_end(self) -> Shaped[AnyArray, "N ..."]:
        rows, lengths, longest = self._stored, self.lengths, self.max_length
        if lengths.ndim > 1:
            return rows
        if not (self._storage == "packed" or self.is_member):
            rows = rows.reshape(len(lengths) * longest, *rows.shape[2:])
        if is_traced(lengths):
            packed = self._storage == "packed" or len(rows) == 0
            return rows if packed else jnp.asarray(rows)[_real_rows(cast(Array, lengths), longest)]
        total = int(np.asarray(lengths).sum())
        if total == len(rows):
            return rows
        rows = namespace(rows).asarray(rows)
        if self._storage == "packed":
            return rows[:total]
        return rows[(np.arange(longest)[None] < np.asarray(lengths)[:, None]).ravel()]

    def _sliceable(self) -> tuple[AnyArray, np.ndarray]:
        if is_traced(self.lengths):
            raise ValueError("The lengths are traced, so one sequence has no shape; use .padded.")
        # JAX would compile a slice for each length.
        return namespace(self.values).asarray(self.values), np.asarray(self.lengths)

    def place(self, row: int, name: str) -> str:
        # Where `values[row]` lies, in the words of an error message.
        ends = np.cumsum(np.asarray(self.lengths))
        index = int(np.searchsorted(ends, row, side="right"))
        step = row - int(ends[index] - self.lengths[index])
        return f"{name}[{step}]" if len(self) == 1 else f"{name}[{index}][{step}]"


def read_sequences(data: Series, name: str = "y") -> tuple[Sequences, bool]:
    """Users' data as `Sequences`, and whether it was given as many sequences.

    Missing entries become NaN. Plain arrays keep their type, so a memory map is not read.
    """
    if isinstance(data, Sequences):
        if data.lengths.ndim > 1:
            raise ValueError(f"{name} is a stack of Sequences: map over it with jax.vmap.")
        return data.with_values(data.values), True
    if hasattr(data, "ngroups"):  # pandas' groupby
        table, rows = joined_groups(data)
        return labelled(Sequences.packed(as_array(table, name), rows.lengths), rows), True
    if not (parts := split_sequences(data)):
        values = as_array(data, name)
        if values.ndim == 0:
            raise ValueError(f"{name} must be a sequence with time first, but it is one number.")
        one = Sequences.packed(values, np.array([len(values)]), len(values))
        return labelled(one, RowLabels.of([data])), False
    rows = RowLabels.of(parts)
    require_same_columns(parts, name)
    parts = [x if is_plain(x) else as_array(x, f"{name}[{i}]") for i, x in enumerate(parts)]
    return labelled(concatenate(parts, name), rows), True


def require_entries(valid: np.ndarray, data: Sequences, name: str, rule: str) -> None:
    """Raises `ValueError` for the first entry of `data.values` that is not `valid`."""
    if np.all(valid):
        return
    row, *column = np.unravel_index(np.argmin(valid), valid.shape)
    value = np.asarray(data.values[row]).reshape(valid.shape[1:])[tuple(column)]
    within = f" in column {column[0]}" if column and valid.shape[1] > 1 else ""
    raise ValueError(f"{data.place(int(row), name)}{within} is {value:.10g}, but {rule}.")


def row_labels(data: Series) -> RowLabels | None:
    """The labels of the rows, for a caller that has not kept its `Sequences`."""
    if isinstance(data, Sequences):
        return data.rows
    if hasattr(data, "ngroups"):
        return joined_groups(data)[1]
    return RowLabels.of(split_sequences(data) or [data])


def concatenate(parts: list[AnyArray], name: str) -> Sequences:
    first = next((part for part in parts if part.ndim and len(part)), parts[0])
    step_shape = first.shape[1:]
    for index, part in enumerate(parts):
        if part.ndim and part.shape[1:] == step_shape:
            continue
        # An empty sequence fits any shape, and a single column is the same as a flat array.
        if part.ndim == 0 or (len(part) and {part.shape[1:], step_shape} != {(), (1,)}):
            raise ValueError(
                f"{name}[{index}] has shape {part.shape}, but another sequence has {first.shape}: "
                "they may differ only in length."
            )
        parts[index] = part.reshape(len(part), *step_shape)
    lengths = np.fromiter(map(len, parts), np.int32, len(parts))
    return Sequences.packed(namespace(parts).concatenate(parts), lengths)


def _check_lengths(lengths: Table, count: int, longest: int) -> Int[AnyArray, " B"]:
    lengths = namespace(lengths).asarray(lengths)
    if lengths.shape != (count,):
        raise ValueError(f"lengths has shape {lengths.shape}, but there are {count} sequences.")
    valid = (lengths >= 0) & (lengths <= longest) & (lengths % 1 == 0)
    require(valid, lengths, "lengths", f"it must be a whole number from 0 to {longest}")
    return lengths.clip(0, longest).astype(np.int32)


def _real_rows(lengths: Int[Array, " B"], longest: int) -> Int[Array, " BT"]:
    """The places of the steps in a flattened padded array, and then that of the first again."""
    if len(lengths) == 1:
        return jnp.where(jnp.arange(longest) < lengths[0], jnp.arange(longest), 0)
    ends, rows = jnp.cumsum(lengths), jnp.arange(len(lengths) * longest)
    places = rows + jnp.cumsum(jnp.zeros_like(rows).at[ends].add(longest - lengths, mode="drop"))
    return jnp.where(rows < ends[-1], places, jnp.where(ends[-1] > 0, places[0], 0))
