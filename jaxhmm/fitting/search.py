"""Fitting from the data alone."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxhmm.core.checks import check_whole
from jaxhmm.core.containers import require_same_order
from jaxhmm.core.frames import ColumnNames
from jaxhmm.core.names import within
from jaxhmm.core.reader import read_aligned
from jaxhmm.core.records import replace
from jaxhmm.core.restrictions import Names, listed_names
from jaxhmm.core.sequences import Sequences
from jaxhmm.core.times import check_unit, in_unit, is_dated, read_times, typical_gap
from jaxhmm.core.types import Numbers, Series
from jaxhmm.emissions import AbstractEmission, Product
from jaxhmm.emissions.base import Family as OneFamily
from jaxhmm.emissions.base import make_template
from jaxhmm.fitting.durations import semi_markov_starts, semi_markov_template
from jaxhmm.fitting.factors import factor_model
from jaxhmm.fitting.gradient import fit_gradient
from jaxhmm.fitting.problem import Options, implied
from jaxhmm.fitting.restarts import best_of, best_of_restarts, renumbered
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import check_limits, require_known
from jaxhmm.fitting.task import Task
from jaxhmm.hmm.data import Given
from jaxhmm.hmm.initial import LogisticInitial
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.priors import Prior
from jaxhmm.hmm.starts import off_zero
from jaxhmm.hmm.transitions import ContinuousTime, Logistic
from jaxhmm.runtime.devices import sample_rows, spans_processes
from jaxhmm.runtime.loop import Loop
from jaxhmm.runtime.precision import float64
from jaxhmm.runtime.settings import entry_point
from jaxhmm.statespace.observations import AbstractLinked
from jaxhmm.trellis.schedules import Schedule

Family = (
    type[AbstractEmission] | Callable[..., AbstractEmission] | AbstractEmission | HMM | list | tuple
)
Driving = bool | Sequence[int | str] | None
_MOST_STATES = 4096


@entry_point
def fit(
    y: Series,
    family: Family | type[AbstractLinked] | AbstractLinked,
    num_states: int,
    key: PRNGKeyArray,
    *,
    inputs: Series | None = None,
    times: Series | None = None,
    unit: str = "days",
    durations: "OneFamily | None" = None,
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
    """Fits an HMM, or a model with continuous states, to `y`, with no starting values needed.

    Starts at several scales of persistence run accelerated EM side by side, and the weaker half is
    dropped in each round. The states come back in the order of their means, unless `labels`,
    `frozen` or an `HMM` numbers them. It costs a few hundred steps of Baum-Welch, most of them on a
    sample if the data is long.

    Args:
        y, inputs, labels, weights, tied, stationary, prior, tol: as for `fit_em`.
        schedule, mesh, progress, checkpoint: likewise.
        family: a class such as `emissions.Poisson`; one with options, such as
            `emissions.Binomial.family(trials=10)`; a list with a family for each column; or an
            emission or a whole `HMM` as a pattern, whose zeros stay zero. One of `observations`
            gives so many continuous states, with a full transition, moves of unit variance, and a
            loading that is triangular in the channels that show them best.
        num_states: K.
        key: the source of the starts.
        times: those of the steps. The transition is then a `ContinuousTime`, with every rate free
            unless `family` is an HMM.
        unit: what its rates are per, if the times are dates.
        durations: a family of counts, such as `emissions.NegativeBinomial`. The transition is then
            a `SemiMarkov`, whose starts come from the paths of the best plain HMM.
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
    if isinstance(family, AbstractLinked) or (
        isinstance(family, type) and issubclass(family, AbstractLinked)
    ):
        discrete = times, durations, transition_inputs, labels, weights, num_starts, schedule
        if stationary or initial_inputs or any(x is not None for x in discrete):
            raise ValueError(
                "With continuous states, fit takes only inputs, frozen, tied, prior, max_steps, "
                "tol, mesh, progress and checkpoint."
            )
        require_known(y, inputs, key)
        with float64():
            start, held = factor_model(y, inputs, family, num_states)
        held += listed_names(frozen)
        return fit_gradient(
            start, y, inputs=inputs, frozen=held, tied=tied, prior=prior, key=key,
            max_steps=max_steps, tol=tol, mesh=mesh, progress=progress, checkpoint=checkpoint,
        )  # fmt: skip
    data = read_aligned(y, inputs=inputs, labels=labels)[0]
    observed, covariates = data["y"], data.get("inputs")
    require_known(data, key, family, times, durations)
    with float64():
        names = ColumnNames.of(y, inputs)
        driving = [_positions(x, names, covariates) for x in (transition_inputs, initial_inputs)]
        template = _template(observed, covariates, family, num_states, *driving)
        if times is not None and not isinstance(family, HMM):
            template = _in_continuous_time(template, read_times(times), unit)
        template = template if names is None else _named(template, names)
    given = Given(covariates, data.get("labels"), times)
    if times is not None:
        require_same_order(y, times, "times")
    options = Options(given, weights, frozen, tied, prior, stationary, schedule, mesh)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    pattern = isinstance(family, HMM)
    plain, extra = options, ()
    if durations is not None:
        plain, extra = _before_durations(template, family, durations, options)
    with Task.read(template, observed, plain) as task:
        _check_frozen(task, family, durations)
        settings = key, num_starts, pattern, max_steps, tol, *extra
        loop = Loop(progress, checkpoint, lambda: (task.identity(em=True), settings))
        run = best_of_restarts(task, rng, max_steps, tol, loop, num_starts, pattern)
        run = run if pattern else renumbered(task, run)
        if durations is None or run.state.failed:
            return run.to_fit(task).report(limit=tol > 0)
        hmm = run.model(task)
        stays = semi_markov_starts(task, hmm, durations, rng)
        hmm = off_zero(task.standardisation.way_back(hmm)(hmm), 0.1, 0.1)
    with Task.read(replace(hmm, _transition=stays[0]), observed, options) as task:
        _check_frozen(task, family, durations)
        field = [replace(task.start, _transition=one) for one in stays]
        run = renumbered(task, best_of(task, field, max_steps, tol, loop))
        return run.to_fit(task).report(limit=tol > 0)


def _before_durations(
    template: HMM, family: Family, durations: OneFamily, options: Options
) -> tuple[Options, tuple]:
    """The options of the plain HMM that is fitted first, and what else decides the result."""
    if isinstance(family, HMM) or not template._transition._is_matrix:
        raise ValueError(
            "durations cannot be combined with times, with covariates in the transition, or with "
            "an HMM as family, which brings its own transition."
        )
    with float64():
        stays = semi_markov_template(durations, template.num_states)
    names = listed_names(options.frozen), listed_names(options.tied)
    frozen, tied = ([x for x in part if not x.startswith("transition")] for part in names)
    return options._replace(frozen=frozen, tied=tied, stationary=False), (
        stays,
        names,
        options.stationary,
    )


def _in_continuous_time(template: HMM, times: Sequences, unit: str) -> HMM:
    """With a jump in about every other step, to any state."""
    size, dated = template.num_states, is_dated(times.values)
    check_unit(unit)
    gaps = in_unit(np.diff(np.asarray(times.values)), unit, "times")
    rates = (1 - np.eye(size)) / (2 * typical_gap(gaps) * max(size - 1, 1))
    slopes, columns = (getattr(template.transition, x, None) for x in ("coefficients", "columns"))
    return template.replace(
        transition=ContinuousTime(rates, slopes, (), unit if dated else None, columns)
    )


def _check_frozen(task: Task, family: Family, durations: "OneFamily | None") -> None:
    """Refuses to hold an emission's parameter at a value that nobody chose."""
    rules = task.form.restriction.rules
    frozen = task.frozen | {name for name, rule in rules.items() if np.any(rule.frozen)}
    frozen -= implied(task.start, task.stationary)
    listed = isinstance(family, list | tuple)
    parts = (
        {f"emission.parts.{i}": x for i, x in enumerate(family)} if listed else {"emission": family}
    )
    for name, part in (parts | {"transition.durations": durations or family}).items():
        pattern = part[0] if isinstance(part, tuple) else part
        if within(frozen, name) and not isinstance(pattern, AbstractEmission | HMM):
            raise ValueError(
                f"frozen holds a parameter of {name}, but its family gives no value for it. Pass "
                "an emission in place of its class, such as emissions.Normal([0, 0], 1.0)."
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
        if not family._transition._can_start or driving is not None or starting is not False:
            raise ValueError(
                "An HMM as family brings its own transition, which must be a built-in kind. "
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
