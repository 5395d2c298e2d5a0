"""A model and its data, checked and laid out as one long run of rows."""

import dataclasses
from typing import Self

import jax
import numpy as np
from jaxtyping import Int

from jaxhmm.core.checks import require
from jaxhmm.core.reader import read_aligned
from jaxhmm.core.records import record, replace
from jaxhmm.core.sequences import PerStep, Sequences, read_sequences
from jaxhmm.core.types import Series
from jaxhmm.runtime import devices, mapped, precision
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, namespace
from jaxhmm.runtime.buckets import bucket, pad_rows
from jaxhmm.runtime.programs import compiled_for
from jaxhmm.runtime.tuning import tuning
from jaxhmm.statespace.algebra.sizes import KernelPlan
from jaxhmm.statespace.dynamics import AbstractDynamics
from jaxhmm.statespace.dynamics.prior import PathPrior
from jaxhmm.statespace.energy.window import Rows, Shared
from jaxhmm.statespace.observations import (
    AbstractLinked,
    AbstractObservation,
    CoupledSpiking,
    Custom,
    Data,
)
from jaxhmm.statespace.observations.guarded import Guarded


@record
class Dataset:
    """The user's observations and covariates, read once. Large arrays stay as and where they are.

    Attributes:
        rows: with no tables, since those come from a model.
        many: whether the data came as many sequences.
    """

    rows: Rows
    lengths: Int[AnyArray, " B"]
    max_length: int = dataclasses.field(metadata={"static": True})
    many: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def read(cls, y: Series, inputs: Series | None) -> Self:
        """Checks the sizes and the covariates, but not yet the entries of y."""
        data, many = read_aligned(y, inputs=inputs)
        sequences = data["y"]
        values = as_columns(sequences.values, "y")
        if values.size == 0:
            raise ValueError(
                f"y has shape {values.shape}, but it needs at least one step and column."
            )
        covariates = None if inputs is None else as_columns(data["inputs"].values, "inputs")
        if covariates is not None:
            _require_finite(covariates, "inputs")
        rows = Rows(Data(values, covariates, {}), _positions(sequences.lengths, len(values)))
        return cls(rows, sequences.lengths, sequences.max_length, many)

    @property
    def steps(self) -> int:
        return len(self.rows.position)

    @property
    def channels(self) -> int:
        return self.rows.data.y.shape[1]

    def joined(self, dynamics: AbstractDynamics, observation: AbstractObservation) -> "Problem":
        """The problem of this model on the data, in the precision that is set."""
        dynamics, observation = precision.cast((dynamics, observation))
        (y, inputs, _), observation = self.rows.data, with_loading(dynamics, observation)
        dim, family = count_states(dynamics, observation, self.channels), observation.for_data(y)
        width = 0 if inputs is None else inputs.shape[1]
        observation, tables = family.split(self.steps, self.channels, width)
        if not isinstance(observation, AbstractLinked | Custom | CoupledSpiking):
            observation = Guarded(observation)
        constant = {name: table for name, table in tables.items() if len(table) == 1}
        varying = {name: table for name, table in tables.items() if len(table) > 1}
        if "loading" in tables:
            # This row marks the loading as varying, and the rows of the data replace it.
            constant["loading"] = tables["loading"][:1]
        machine = tuning()
        plan = KernelPlan(
            machine.path_unroll, machine.path_tile_entries, machine.warm_start_columns
        )
        shared = Shared(build_prior(dynamics, dim), observation, constant, plan)
        rows = Rows(Data(y, inputs, varying), self.rows.position)
        return Problem(rows, self.lengths, self.max_length, self.many, shared, family)

    def padded(self, rows: int | None = None) -> Rows:
        """The rows, followed by padding: by default up to a round number."""
        rows = rows or bucket(self.steps)
        return jax.tree.map(lambda part: pad_rows(part, rows, stored_type(part)), self.rows)

    def first_rows(self) -> Rows:
        """As few rows as a program can be traced on."""
        return jax.tree.map(lambda part: np.asarray(part[:2], stored_type(part)), self.rows)

    def as_given(self, values: AnyArray) -> PerStep:
        """Results for each step, as `Sequences` if the data came as many."""
        return Sequences.packed(values, self.lengths, self.max_length) if self.many else values


@record
class Problem(Dataset):
    """A model joined with its data: everything that an algorithm needs.

    Attributes:
        family: the observations as the model has them, before their tables were set apart.
    """

    shared: Shared
    family: AbstractObservation

    @property
    def dim(self) -> int:
        return self.shared.prior.dim

    @property
    def row_entries(self) -> int:
        """The entries of one row in the widest array, or the products in one block's inverse."""
        coupled = 0 if self.shared.separable else self.dim ** (3 if self.shared.dense else 2)
        return max(self.dim, self.channels, coupled)

    @property
    def entries(self) -> int:
        """`row_entries` over all the padded rows: the work of one pass."""
        return bucket(self.steps) * self.row_entries

    def read_path(self, x: Series, name: str) -> AnyArray:
        """A user's path or paths, as one array of shape (steps, d)."""
        paths, _ = read_sequences(x, name)
        values = as_columns(paths.values, name)
        if values.shape != (self.steps, self.dim) or not _same_lengths(paths, self.lengths):
            raise ValueError(
                f"{name} must have a row of {self.dim} states for each of y's {self.steps} steps, "
                f"in sequences of the same lengths, but it has shape {values.shape}."
            )
        _require_finite(values, name)
        return values


def values_of(result: PerStep) -> AnyArray:
    """Undoes `Dataset.as_given`."""
    return result.values if isinstance(result, Sequences) else result


def with_loading(
    dynamics: AbstractDynamics, observation: AbstractObservation
) -> AbstractObservation:
    """Components are read by their sum, unless the observations say otherwise."""
    own = dynamics._loading
    if (
        own is None
        or not isinstance(observation, AbstractLinked)
        or observation.loading is not None
    ):
        return observation
    return replace(observation, loading=own.astype(float_dtype()))


def count_states(
    dynamics: AbstractDynamics, observation: AbstractObservation, channels: int
) -> int:
    moved, seen = dynamics.state_dim, observation.state_dim(channels)
    if moved and seen and moved != seen:
        raise ValueError(
            f"The dynamics have {moved} states, but the observations, with {channels} columns in "
            f"y, read {seen}. A loading of shape ({channels}, {moved}) joins the two."
        )
    return moved or seen or channels


def build_prior(dynamics: AbstractDynamics, dim: int) -> PathPrior:
    size = max([dim, *map(np.size, jax.tree.leaves(dynamics))])
    return compiled_for(_prior, size)(dynamics, dim)


def _prior(dynamics: AbstractDynamics, dim: int) -> PathPrior:
    return dynamics.prior(dim)


def as_columns(values: AnyArray, name: str) -> AnyArray:
    if values.ndim > 2:
        raise ValueError(
            f"{name} has shape {values.shape}, but one sequence has shape (steps,) or (steps, "
            "columns). Pass many as a list, or as jaxhmm.Sequences."
        )
    values = devices.without_explicit_axes(values)
    if values.ndim == 1 and not (is_traced(values) or devices.spans_processes(values)):
        values = np.asanyarray(values)  # NumPy reshapes without compiling for each length.
    return values[:, None] if values.ndim == 1 else values


def stored_type(values: AnyArray) -> np.dtype:
    """Bytes and positions stay as they are until a window reads them, which saves bandwidth."""
    small = values.dtype.itemsize == 1 or values.dtype == np.int32
    return values.dtype if small else float_dtype()


def _same_lengths(sequences: Sequences, lengths: AnyArray) -> bool:
    """Whether the sequences have these lengths, or are one that holds them end to end."""
    ours = sequences.lengths
    return len(ours) == 1 or is_traced(ours, lengths) or np.array_equal(ours, lengths)


def _positions(lengths: AnyArray, steps: int) -> Int[AnyArray, " T"]:
    xp = namespace(lengths)
    lengths, rows = xp.asarray(lengths), xp.arange(1, steps + 1, dtype=np.int32)
    if xp is np and lengths.tolist() == [steps]:
        return rows
    ends = xp.cumsum(lengths)
    trial = xp.minimum(xp.searchsorted(ends, rows), len(ends) - 1)
    return xp.where(rows <= ends[-1], rows - (ends - lengths)[trial], 0).astype(np.int32)


def _require_finite(values: AnyArray, name: str) -> None:
    if is_traced(values):
        return
    for _, part in devices.local_parts(values):
        if not all(np.all(np.isfinite(part[rows])) for rows in mapped.blocks(part)):
            require(np.isfinite(part), part, name, "it must be finite")


def check_entries(problem: Problem) -> Problem:
    """The problem, once every known observation has been found possible under its model."""
    observation, data, dim = problem.shared.observation, problem.rows.data, problem.dim
    if is_traced(data.y):
        return problem
    y, tables = Sequences.packed(data.y, problem.lengths, 0), problem.shared.tables | data.tables
    if is_traced(problem.shared):
        precision.check_resolution(data.y, "y")
        precision.check_resolution(data.inputs, "inputs")
    tables = {name: np.asarray(part) for name, part in tables.items() if not is_traced(part)}
    for first, part in devices.local_parts(data.y):
        for rows in mapped.blocks(part):
            block, start = np.asarray(part[rows]), first + rows.start
            cut: dict[str, AnyArray] = {
                name: table[start : start + len(block)] if len(table) > 1 else table
                for name, table in tables.items()
            }
            inputs = data.inputs
            if inputs is not None:
                inputs = np.broadcast_to(0.0, (len(block), inputs.shape[1]))
            valid, rule = observation.check(Data(block, inputs, cut), dim)
            if not np.all(valid):
                row, column = np.argwhere(~np.asarray(valid))[0]
                within = f" in column {column}" if block.shape[1] > 1 else ""
                place = y.place(start + row, "y")
                raise ValueError(f"{place}{within} is {block[row, column]:.10g}, but {rule}.")
    return problem
