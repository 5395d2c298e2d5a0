"""A model and its data, checked and laid out as one long run of rows."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxhmm.core.checks import require
from jaxhmm.core.records import record
from jaxhmm.core.sequences import Sequences, read_sequences, require_same_order
from jaxhmm.runtime import devices, mapped, precision
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, namespace
from jaxhmm.runtime.buckets import pad_rows
from jaxhmm.statespace.dynamics import AbstractDynamics
from jaxhmm.statespace.dynamics.prior import Prior
from jaxhmm.statespace.observations import (
    AbstractLinked,
    AbstractObservation,
    CoupledSpiking,
    Custom,
    Data,
)
from jaxhmm.statespace.observations.guarded import Guarded


class Shared(NamedTuple):
    """What is the same at every step."""

    prior: Prior
    observation: AbstractObservation
    tables: dict[str, AnyArray]


class Rows(NamedTuple):
    """What differs from step to step. Trials lie end to end, and a row of zeros is padding.

    Attributes:
        position: each step's place in its own trial, counted from 1.
    """

    data: Data
    position: Int[AnyArray, " T"]


@record
class Problem:
    """Everything that an algorithm needs. Large arrays stay as and where the user has them."""

    shared: Shared
    rows: Rows
    lengths: Int[AnyArray, " B"]
    max_length: int = dataclasses.field(metadata={"static": True})
    many: bool = dataclasses.field(metadata={"static": True})

    @property
    def steps(self) -> int:
        return len(self.rows.position)

    @property
    def dim(self) -> int:
        return self.shared.prior.dim

    @property
    def channels(self) -> int:
        return self.rows.data.y.shape[1]

    @property
    def separable(self) -> bool:
        return separable(self.shared.prior, self.shared.observation)

    @property
    def convex(self) -> bool:
        return convex(self.shared.prior, self.shared.observation)

    def padded(self, rows: int) -> Rows:
        """The rows, followed by padding."""
        return jax.tree.map(lambda part: pad_rows(part, rows, stored_type(part)), self.rows)

    def first_rows(self) -> Rows:
        """As few rows as a program can be traced on."""
        return jax.tree.map(lambda part: np.asarray(part[:2], stored_type(part)), self.rows)

    def read_path(self, x: Any, name: str) -> AnyArray:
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

    def as_given(self, values: AnyArray) -> Any:
        """Results for each step, as `Sequences` if the data came as many."""
        return Sequences.packed(values, self.lengths, self.max_length) if self.many else values


def separable(prior: Prior, observation: AbstractObservation) -> bool:
    """Whether the Hessian is tridiagonal for each coordinate apart."""
    return prior.dim == 1 or (observation.separable and prior.separable)


def convex(prior: Prior, observation: AbstractObservation) -> bool:
    return observation.convex and prior.gaussian


def read_problem(
    dynamics: AbstractDynamics, observation: AbstractObservation, y: Any, inputs: Any = None
) -> Problem:
    """Checks the sizes, but not yet the entries. Large arrays are neither converted nor copied."""
    dynamics, observation = precision.cast((dynamics, observation))
    sequences, many = read_sequences(y)
    require_same_order(y, inputs, "inputs")
    values = as_columns(sequences.values, "y")
    if values.size == 0:
        raise ValueError(f"y has shape {values.shape}, but it needs at least one step and column.")
    covariates = read_inputs(inputs, len(values), sequences.lengths)
    dim = count_states(dynamics, observation, values.shape[1])
    width = 0 if covariates is None else covariates.shape[1]
    observation, tables = observation.for_data(values).split(len(values), values.shape[1], width)
    if not isinstance(observation, AbstractLinked | Custom | CoupledSpiking):
        observation = Guarded(observation)
    constant = {name: table for name, table in tables.items() if len(table) == 1}
    varying = {name: table for name, table in tables.items() if len(table) > 1}
    shared = Shared(build_prior(dynamics, dim), observation, constant)
    rows = Rows(Data(values, covariates, varying), _positions(sequences.lengths, len(values)))
    return Problem(shared, rows, sequences.lengths, sequences.max_length, many)


def read_inputs(inputs: Any, steps: int, lengths: AnyArray) -> AnyArray | None:
    if inputs is None:
        return None
    covariates, _ = read_sequences(inputs, "inputs")
    values = as_columns(covariates.values, "inputs")
    if len(values) != steps or not _same_lengths(covariates, lengths):
        raise ValueError(
            f"inputs has {len(values)} steps and y has {steps}, but inputs needs one row for each "
            "step, in sequences of the same lengths."
        )
    _require_finite(values, "inputs")
    return values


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


@functools.partial(jax.jit, static_argnums=1)
def build_prior(dynamics: AbstractDynamics, dim: int) -> Prior:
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
