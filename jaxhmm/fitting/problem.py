"""The arguments of an HMM's fit, read and checked."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.checks import finite_array, require
from jaxhmm.core.containers import as_array
from jaxhmm.core.frames import ColumnNames
from jaxhmm.core.names import dotted, within
from jaxhmm.core.reader import Data
from jaxhmm.core.records import replace
from jaxhmm.core.restrictions import Names, read_constraints
from jaxhmm.core.sequences import Sequences
from jaxhmm.core.types import Numbers, Series
from jaxhmm.emissions import GLM
from jaxhmm.fitting.parameterisation import Parameterisation, as_arrays
from jaxhmm.hmm.data import Given, read_data
from jaxhmm.hmm.initial import Stationary, fixed
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.priors import Prior
from jaxhmm.runtime import mapped, precision
from jaxhmm.runtime.arrays import AnyArray, is_traced
from jaxhmm.runtime.buckets import stays_on_device
from jaxhmm.trellis.schedules import Schedule

LogPrior = Callable[[HMM], Float[Array, ""]]


class Options(NamedTuple):
    """The arguments that every fit of an HMM takes, as `fit_em` describes them."""

    given: Given
    weights: Numbers | None
    frozen: Names
    tied: Names
    prior: Prior | float | LogPrior | None
    stationary: bool
    schedule: Schedule
    mesh: Mesh | None
    build: Callable | None = None


class Problem(NamedTuple):
    """A start and its data.

    Attributes:
        params: what `form` makes the start from. Without a `build`, it is the start.
        singles: whether `form` holds or ties only some of a parameter's entries.
        stationary: whether the initial law is to follow a constant transition.
    """

    start: HMM
    data: Data
    params: PyTree
    form: Parameterisation
    singles: bool
    stationary: bool


def read_problem(params: PyTree, y: Series, options: Options) -> Problem:
    build = options.build
    params = precision.cast(params) if build is None else as_arrays(params)
    hmm = params if build is None else precision.cast(build(params))
    if not isinstance(hmm, HMM):
        source = "The model to fit" if build is None else "What build returns"
        raise ValueError(f"{source} must be an HMM, not {type(hmm).__name__}.")
    stationary = bool(options.stationary) and hmm._transition._is_matrix
    if options.stationary and not stationary:
        hmm = hmm.replace(initial="stationary")
        build = build and Partial(_with_stationary_start, Partial(build))
    data = read_data(hmm, y, options.given)[0]
    if len(data["y"].values) == 0:
        raise ValueError("y has no steps, so there is nothing to fit.")
    if options.weights is not None:
        data["weight"] = _by_step(options.weights, data["y"])
    names = ColumnNames.of(y, options.given.inputs)
    hmm = hmm if names is None or is_traced(hmm, data) else replace(hmm, names=names)
    if build is None and stationary:
        hmm = replace(hmm, _initial=fixed(np.full(hmm.num_states, 1 / hmm.num_states)))
    frozen, restriction, singles = read_constraints(
        params if build else hmm, options.frozen, options.tied
    )
    if build is None:
        frozen |= implied(hmm, stationary)
        if own := within(frozen | restriction.rules.keys(), "emission"):
            hmm = replace(hmm, emission=hmm.emission.pinned(own))
        params, restriction = hmm, restriction.at(hmm)
    return Problem(
        hmm, data, params, Parameterisation(frozen, restriction, build), singles, stationary
    )


def implied(hmm: HMM, stationary: bool) -> frozenset[str]:
    """The parameters that a fit holds without being asked."""
    names = ["transition"] * (hmm._transition._input_name == "matrices") + ["initial"] * stationary
    for path, part in jax.tree.leaves_with_path(hmm, is_leaf=lambda x: isinstance(x, GLM)):
        if isinstance(part, GLM) and not part.intercept:
            names += [f"{dotted(path)}.base.{name}" for name in part.on]
    return frozenset(names)


def count_observed(data: Data) -> float:
    """The known steps at which something was seen, each as many times as its weight."""
    y = data["y"].values
    if "weight" in data:
        return float(np.asarray(data["weight"].values)[~np.isnan(np.asarray(y)).all(1)].sum())
    if stays_on_device(y):
        return len(y) - int(jnp.isnan(y).all(-1).sum())
    y = np.asanyarray(y)
    if y.dtype.kind != "f":
        return len(y)
    gaps = (y[rows][np.isnan(y[rows, 0])] for rows in mapped.blocks(y))
    return len(y) - sum(int(np.isnan(rows).all(-1).sum()) for rows in gaps)


def read_weights(weights: Numbers, y: Sequences) -> Float[AnyArray, " B"]:
    """One for each sequence. A pandas series is matched to the keys of a `groupby`."""
    keys = y.rows and y.rows.keys
    if keys is not None and hasattr(weights, "reindex"):
        weights = weights.reindex(keys)  # pyright: ignore[reportAttributeAccessIssue]
    values = finite_array(as_array(weights, "weights"), "weights")
    if values.shape != (len(y),):
        raise ValueError(f"weights has shape {values.shape}, but there are {len(y)} sequences.")
    require(values >= 0, values, "weights", "a weight cannot be negative")
    return values


def _by_step(weights: Numbers, y: Sequences) -> Sequences:
    """Each sequence's weight, at each of its steps."""
    values = read_weights(weights, y)
    if is_traced(values, y.lengths):
        rows = jnp.repeat(jnp.asarray(values), y.lengths, total_repeat_length=len(y.values))
        return y.with_values(rows[:, None])
    return y.with_values(np.repeat(values, y.lengths)[:, None])


def _with_stationary_start(build: Callable, params: PyTree) -> HMM:
    return replace(build(params), _initial=Stationary())
