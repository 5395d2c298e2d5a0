"""Fitting from the data alone."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxhmm.core.checks import check_whole
from jaxhmm.core.frames import ColumnNames
from jaxhmm.core.names import within
from jaxhmm.core.reader import read_aligned
from jaxhmm.core.records import replace
from jaxhmm.core.restrictions import Names
from jaxhmm.core.sequences import Sequences
from jaxhmm.core.types import Numbers, Series
from jaxhmm.emissions import AbstractEmission, Product
from jaxhmm.emissions.base import make_template
from jaxhmm.fitting.problem import Options, implied
from jaxhmm.fitting.restarts import best_of_restarts, renumbered
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import check_limits, require_known
from jaxhmm.fitting.task import Task
from jaxhmm.hmm.initial import LogisticInitial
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
Driving = bool | Sequence[int | str] | None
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
    initial_inputs: Driving = False,
    labels: Series | None = None,
    weights: Numbers | None = None,
    frozen: Names = None,
    tied: Names = None,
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
        y, inputs, labels, weights, tied, stationary, prior, tol: as for `fit_em`.
        schedule, mesh, progress, checkpoint: likewise.
        family: a class such as `emissions.Poisson`; one with options, such as
            `emissions.Binomial.family(trials=10)`; a list with a family for each column; or an
            emission or a whole `HMM` as a pattern, whose zeros stay zero.
        num_states: K.
        key: the source of the starts.
        transition_inputs: whether `inputs` drive the transition, or which of their columns do, by
            position or by name. By default they do unless another part reads them.
        initial_inputs: likewise for the initial law, which reads each sequence's first row.
        frozen: parameters or entries that keep the pattern's values.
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
        names = ColumnNames.of(y, inputs)
        driving = [_positions(x, names, covariates) for x in (transition_inputs, initial_inputs)]
        template = _template(observed, covariates, family, num_states, *driving)
        template = template if names is None else _named(template, names)
    options = Options(
        covariates, data.get("labels"), weights, frozen, tied, prior, stationary, schedule, mesh
    )
    with Task.read(template, observed, options) as task:
        rules = task.form.restriction.rules
        held = task.frozen | {name for name, rule in rules.items() if np.any(rule.frozen)}
        _check_frozen(held - implied(task.start, task.stationary), family)
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        pattern = isinstance(family, HMM)
        settings = key, num_starts, pattern, max_steps, tol
        loop = Loop(progress, checkpoint, lambda: (task.identity(em=True), settings))
        run = best_of_restarts(task, rng, max_steps, tol, loop, num_starts, pattern)
        if not pattern:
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
    y: Sequences,
    inputs: Sequences | None,
    family: Family,
    size: int,
    driving: Driving,
    starting: Driving,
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
        if family._transition._laws() is None or driving is not None or starting is not False:
            raise ValueError(
                "An HMM as family brings its own transition, which must be one matrix or Logistic. "
                "Leave out transition_inputs and initial_inputs, or use fit_em."
            )
        if family.num_states != size:
            raise ValueError(f"num_states is {size}, but family has {family.num_states} states.")
        return family
    values, covariates = _on_host(y), None if inputs is None else _on_host(inputs)
    one = Product.family(*family) if isinstance(family, list | tuple) else family
    emission = make_template(one, values, size, covariates)
    uniform = np.full((size, size), 1 / size)
    if driving is None:
        driving = inputs is not None and not emission.reads_inputs and starting is False
    initial = _logistic(LogisticInitial, uniform[0], covariates, starting)
    return HMM(initial, _logistic(Logistic, uniform, covariates, driving), emission)


def _logistic(kind: type, baseline: np.ndarray, inputs: np.ndarray | None, driving: Driving) -> Any:
    """`baseline`, or a law of this `kind` with no effects yet."""
    if driving is False or driving is None:
        return baseline
    assert inputs is not None
    columns = None if driving is True else driving
    width = inputs[0].size if columns is None else len(columns)
    return kind(baseline, np.zeros((*baseline.shape, width)), columns)


def _positions(driving: Driving, names: ColumnNames | None, inputs: Sequences | None) -> Driving:
    if driving is None or driving is False:
        return driving
    if inputs is None:
        raise ValueError("transition_inputs or initial_inputs is given, so inputs= is needed.")
    known = names.inputs if names else ()
    columns = [] if driving is True else np.atleast_1d(np.array(driving, object)).tolist()
    if unknown := [x for x in columns if isinstance(x, str) and x not in known]:
        raise ValueError(f"inputs has no column {unknown[0]!r}. Its names are {list(known)}.")
    return driving is True or [known.index(x) if isinstance(x, str) else x for x in columns]


def _named(hmm: HMM, names: ColumnNames) -> HMM:
    if hmm.names is not None:
        hmm.names.check(names)
    return replace(hmm, names=names)


def _on_host(data: Sequences) -> np.ndarray:
    """The values, or a sample of them if they lie on other machines, without an idle last axis."""
    values = data.values
    if spans_processes(values):
        values = sample_rows(values, 2**18)
    return np.asarray(values)[:, 0] if values.shape[1:] == (1,) else np.asarray(values)
