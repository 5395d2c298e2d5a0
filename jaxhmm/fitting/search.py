"""Fitting from the data alone."""

import os
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxhmm.core.checks import check_whole
from jaxhmm.core.names import within
from jaxhmm.core.reader import read_aligned
from jaxhmm.core.sequences import Sequences
from jaxhmm.core.types import Series
from jaxhmm.emissions import AbstractEmission, Product
from jaxhmm.emissions.base import make_template
from jaxhmm.fitting.parameterisation import Names
from jaxhmm.fitting.restarts import best_of_restarts, renumbered
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import check_limits, require_known
from jaxhmm.fitting.task import Options, Task
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.priors import Prior
from jaxhmm.hmm.transitions import Logistic
from jaxhmm.runtime.devices import sample_rows, spans_processes
from jaxhmm.runtime.loop import Loop
from jaxhmm.runtime.precision import float64
from jaxhmm.runtime.settings import entry_point
from jaxhmm.trellis.schedules import Schedule

Family = (
    type[AbstractEmission] | Callable[..., AbstractEmission] | AbstractEmission | HMM | list | tuple
)
Driving = bool | Sequence[int] | None
_MOST_STATES = 4096


@entry_point
def fit(
    y: Series,
    family: Family,
    num_states: int,
    key: PRNGKeyArray,
    *,
    inputs: Series | None = None,
    transition_inputs: Driving = None,
    labels: Series | None = None,
    frozen: Names = None,
    stationary: bool = False,
    prior: Prior | float | None = None,
    num_starts: int | None = None,
    max_steps: int = 2000,
    tol: float = 1e-4,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike | None = None,
) -> Fit:
    """Fits an HMM to `y`, with no starting values needed.

    Starts at several scales of persistence run accelerated EM side by side, and the weaker half is
    dropped in each round. The states come back in the order of their means, unless `labels`,
    `frozen` or an `HMM` numbers them. It costs a few hundred steps of Baum-Welch, most of them on a
    sample if the data is long.

    Args:
        y, inputs, labels, stationary, prior, tol: as for `fit_em`.
        schedule, mesh, progress, checkpoint: likewise.
        family: a class such as `emissions.Poisson`; one with options, such as
            `emissions.Binomial.family(trials=10)`; a list with a family for each column; or an
            emission or a whole `HMM` as a pattern, whose zeros stay zero.
        num_states: K.
        key: the source of the starts.
        transition_inputs: whether `inputs` drive the transition, or which of their columns do. By
            default they do unless the emission reads them.
        frozen: names of parameters that keep the pattern's values.
        num_starts: by default, more for small data and for many states.
        max_steps: the most steps of any one start.

    Returns:
        A `Fit`.

    Raises:
        ValueError: as for `fit_em`, or if `family` does not suit the data.

    >>> from jaxhmm import emissions
    >>> result = fit([1, 0, 2, 1, 30, 32, 28, 0, 2], emissions.Poisson, 2, jax.random.key(0))
    >>> [round(float(rate)) for rate in result.model.emission.rate]
    [1, 30]
    """
    check_limits(max_steps, tol)
    check_whole(num_states, "num_states", 1)
    if num_starts is not None:
        check_whole(num_starts, "num_starts", 1)
    if not isinstance(key, jax.Array):
        raise ValueError(f"key is {key!r}, but it must be a key such as jax.random.key(0).")
    data = read_aligned(y, inputs=inputs, labels=labels)[0]
    observed, covariates = data["y"], data.get("inputs")
    require_known(data, key, family)
    with float64():
        template = _template(observed, covariates, family, num_states, transition_inputs)
    options = Options(covariates, data.get("labels"), frozen, prior, stationary, schedule, mesh)
    with Task.read(template, observed, options) as task:
        _check_frozen(task.frozen, family)
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        pattern = isinstance(family, HMM)
        settings = key, num_starts, pattern, max_steps, tol
        loop = Loop(progress, checkpoint, lambda: (task.identity(em=True), settings))
        run = best_of_restarts(task, rng, max_steps, tol, loop, num_starts, pattern)
        if not pattern and not frozen:
            run = renumbered(task, run)
        return run.to_fit(task).report(limit=tol > 0)


def _check_frozen(frozen: frozenset[str], family: Family) -> None:
    """Refuses to hold an emission's parameter at a value that nobody chose."""
    listed = isinstance(family, list | tuple)
    for index, part in enumerate(family if listed else [family]):
        name = f"emission.parts.{index}" if listed else "emission"
        pattern = part[0] if isinstance(part, tuple) else part
        if within(frozen, name) and not isinstance(pattern, AbstractEmission | HMM):
            raise ValueError(
                f"frozen holds a parameter of {name}, but family gives no value for it. Pass an "
                "emission in place of its class, such as emissions.Normal([0, 0], 1.0)."
            )


def _template(
    y: Sequences, inputs: Sequences | None, family: Family, size: int, driving: Driving
) -> HMM:
    steps = len(y.values)
    if size > min(steps, _MOST_STATES):
        raise ValueError(
            f"num_states is {size}, but it can be neither more than the {steps} steps of y nor "
            f"more than {_MOST_STATES}."
        )
    if y.values.ndim > 2 or y.values.size == 0:
        raise ValueError(
            f"y has steps of shape {y.values.shape[1:]}, but a step must be a number or a vector. "
            "An array is one sequence, with time first; pass many as a list, or as Sequences."
        )
    if isinstance(family, HMM):
        if family._transition._laws() is None or driving is not None:
            raise ValueError(
                "An HMM as family brings its own transition, which must be one matrix or Logistic. "
                "Leave out transition_inputs, or use fit_em."
            )
        if family.num_states != size:
            raise ValueError(f"num_states is {size}, but family has {family.num_states} states.")
        return family
    values, covariates = _on_host(y), None if inputs is None else _on_host(inputs)
    one = Product.family(*family) if isinstance(family, list | tuple) else family
    emission = make_template(one, values, size, covariates)
    uniform = np.full((size, size), 1 / size)
    return HMM(uniform[0], _transition(uniform, emission, covariates, driving), emission)


def _transition(
    baseline: np.ndarray, emission: AbstractEmission, inputs: np.ndarray | None, driving: Driving
) -> np.ndarray | Logistic:
    if driving is None:
        driving = inputs is not None and not emission.reads_inputs
    if driving is False:
        return baseline
    if inputs is None:
        raise ValueError("transition_inputs is given, so inputs= is needed.")
    columns = None if driving is True else np.atleast_1d(driving)
    width = inputs[0].size if columns is None else len(columns)
    return Logistic(baseline, np.zeros((*baseline.shape, width)), columns)


def _on_host(data: Sequences) -> np.ndarray:
    """The values, or a sample of them if they lie on other machines, without an idle last axis."""
    values = data.values
    if spans_processes(values):
        values = sample_rows(values, 2**18)
    return np.asarray(values)[:, 0] if values.shape[1:] == (1,) else np.asarray(values)
