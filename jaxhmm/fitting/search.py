"""Fitting from the data alone."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxhmm.core.devices import spans_processes
from jaxhmm.core.names import within
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.sequences import Sequences, read_sequences
from jaxhmm.core.threads import meanwhile
from jaxhmm.emissions import AbstractEmission, Product
from jaxhmm.emissions.base import make_template, replace
from jaxhmm.fitting.discrete import Task
from jaxhmm.fitting.em import climber_for, conclude
from jaxhmm.fitting.race import race
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import check_limits, check_whole
from jaxhmm.hmm.baum_welch import Climb, begin
from jaxhmm.hmm.climber import Climber
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.priors import Prior, take
from jaxhmm.hmm.scores import check_data
from jaxhmm.hmm.starts import distant_origin, in_order, shifted, starts
from jaxhmm.hmm.transitions import Logistic
from jaxhmm.trellis.schedules import Schedule

# On longer data the starts race over this many pieces of it, each of this many steps.
_PIECES, _PIECE = 64, 2048
_MOST_STATES = 4096


def fit(
    y: Any,
    family: Any,
    num_states: int,
    key: PRNGKeyArray,
    *,
    inputs: Any = None,
    transition_inputs: bool | Sequence[int] | None = None,
    labels: Any = None,
    frozen: Any = None,
    stationary: bool = False,
    prior: Prior | float | None = None,
    num_starts: int | None = None,
    max_steps: int = 2000,
    tol: float = 1e-8,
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
        y: the data. It and the arguments not listed here are as for `fit_em`.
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
    y, inputs = (
        read_sequences(y)[0],
        None if inputs is None else read_sequences(inputs, "inputs")[0],
    )
    template = _template(y, inputs, family, num_states, transition_inputs)
    task = Task.read(template, y, inputs, labels, frozen, prior, stationary, schedule, mesh)
    _check_frozen(task.frozen, family)
    heats = task if task.steps <= 2 * _PIECES * _PIECE else _on_pieces(task)
    rows = {name: take(part.values, np.arange(heats.steps)) for name, part in heats.data.items()}
    try:
        check_data(template, {n: heats.data[n].with_values(x) for n, x in rows.items()})
    except ValueError:
        # Only the whole data can say where the fault lies.
        check_data(template, task.data)
        raise

    # Moving the origin of the covariates would change the meaning of a given transition.
    given = isinstance(family, HMM) or within(task.frozen, "transition")
    origin = None if given else distant_origin(template, rows.get("inputs"))
    final = climber_for(_measured_from(origin, task))
    first = final if heats is task else climber_for(_measured_from(origin, heats))
    # A climb of no steps compiles EM while the starts compile their own program.
    ready = meanwhile(lambda: first.mesh is None and first.advance(begin(task.start, 0), 0))
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    found = starts(task.start, rows, np.asarray(heats.data["y"].lengths), task.frozen, rng)
    field = list(itertools.islice(found, num_starts or _default_starts(heats.steps, num_states)))
    field = [task.start, *field[:-1]] if isinstance(family, HMM) else field
    ready.result()
    climb, history = race(field, first, final, max_steps, tol, progress, checkpoint)
    if not climb.failed and origin is not None:
        hmm, final = shifted(final.rules.model(climb.best), origin), climber_for(task)
        climb = _restated(climb, hmm, final, 1e-4)
        if climb is None:
            raise ValueError("inputs lies too far from 0 for its spread. Subtract its mean.")
    if not climb.failed and labels is None and not frozen and not isinstance(family, HMM):
        # A user's family may not reorder as the default assumes, and then keeps its order.
        climb = _restated(climb, in_order(final.rules.model(climb.best)), final, 1e-5) or climb
    return conclude(task, final, climb, history.values).report(limit=tol > 0)


def _check_frozen(frozen: frozenset[str], family: Any) -> None:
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


def _restated(climb: Climb, hmm: HMM, climber: Climber, tolerance: float) -> Climb | None:
    """The end of `climb` in the terms of `hmm`, if one more E-step shows that to be the same."""
    new = climber.advance(begin(hmm, 0), 1)[0]
    same = abs(new.value - climb.value) <= tolerance * max(abs(climb.value), climb.observed)
    return new._replace(converged=climb.converged) if same else None


def _measured_from(origin: np.ndarray | None, task: Task) -> Task:
    if origin is None:
        return task
    inputs, prior = task.data["inputs"], task.prior
    data = task.data | {"inputs": inputs.with_values(inputs.values - origin[None])}
    if prior is not None:
        prior = replace(prior, inputs=prior.inputs - origin[:, None].astype(prior.inputs.dtype))
    return dataclasses.replace(task, data=data, prior=prior)


def _default_starts(steps: int, states: int) -> int:
    if states == 1:
        return 2
    return 64 if steps <= 2048 else 32 if steps <= 8192 or states > 4 else 16


def _template(y: Sequences, inputs: Sequences | None, family: Any, size: int, driving: Any) -> HMM:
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
        if (
            not isinstance(family.scores.transition, Probabilities | Logistic)
            or driving is not None
        ):
            raise ValueError(
                "An HMM as family brings its own transition, which must be one matrix or Logistic. "
                "Leave out transition_inputs, or use fit_em."
            )
        if family.num_states != size:
            raise ValueError(f"num_states is {size}, but family has {family.num_states} states.")
        return family
    values, covariates = _on_host(y), None if inputs is None else _on_host(inputs)
    family = Product.family(*family) if isinstance(family, list | tuple) else family
    emission = make_template(family, values, size, covariates)
    uniform = np.full((size, size), 1 / size)
    return HMM(uniform[0], _transition(uniform, emission, covariates, driving), emission)


def _transition(
    baseline: np.ndarray, emission: AbstractEmission, inputs: np.ndarray | None, driving: Any
) -> Any:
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
        values = take(values, np.arange(0, len(values), len(values) // 2**18 + 1))
    return np.asarray(values)[:, 0] if values.shape[1:] == (1,) else np.asarray(values)


def _on_pieces(task: Task) -> Task:
    """The same task on pieces from all over the data, cut also where its sequences end."""
    first = np.linspace(0, task.steps - _PIECE, _PIECES, dtype=np.int64)
    rows = (first[:, None] + np.arange(_PIECE)).ravel()
    ends = np.cumsum(np.asarray(task.data["y"].lengths), dtype=np.int64)
    cuts = np.flatnonzero(np.isin(rows, ends) | (np.arange(len(rows)) % _PIECE == 0))
    lengths = np.diff(cuts, append=len(rows))
    data = {n: Sequences.packed(take(part.values, rows), lengths) for n, part in task.data.items()}
    return dataclasses.replace(task, data=data, mesh=None)
