"""What the fits of an HMM share: reading the problem, and turning a result into a `Fit`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import NamedTuple, NoReturn, Self

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.names import leaf_names, within
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.reader import Data
from jaxhmm.core.records import replace
from jaxhmm.core.types import Series, constant
from jaxhmm.emissions.gaussian import resolution_floor
from jaxhmm.fitting import parameterisation, uncertainty
from jaxhmm.fitting.notes import unseen_outcomes
from jaxhmm.fitting.parameterisation import Coordinates, Names
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import retained
from jaxhmm.fitting.standardisation import Standardisation, composed, standardise
from jaxhmm.hmm.baum_welch import EMProblem, tie_start
from jaxhmm.hmm.data import read_data
from jaxhmm.hmm.em_loop import EMLoop
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.priors import ImaginaryData, Prior, read_prior
from jaxhmm.runtime import mapped, precision
from jaxhmm.runtime.arrays import AnyArray, float_dtype
from jaxhmm.runtime.buckets import stays_on_device
from jaxhmm.runtime.devices import count_devices, flatten_mesh, require_memory, sample_rows
from jaxhmm.runtime.identity import program
from jaxhmm.runtime.programs import compiled
from jaxhmm.runtime.tuning import tuning
from jaxhmm.trellis import batches, derivatives
from jaxhmm.trellis.batches import Batch
from jaxhmm.trellis.execution import execute
from jaxhmm.trellis.kernels.forward import Forward
from jaxhmm.trellis.kernels.potentials import Columns
from jaxhmm.trellis.schedules import Schedule, Sequential

LogPrior = Callable[[HMM], Float[Array, ""]]
# From so many steps times states, float32 saves more time than a second program takes to compile.
_BULK = 2**16
# Below so many parameters times steps times states, windows would not repay their compilation.
_BRIEF = 2**20


class Options(NamedTuple):
    """The arguments that every fit of an HMM takes, as `fit_em` describes them."""

    inputs: Series | None
    labels: Series | None
    frozen: Names
    prior: Prior | float | LogPrior | None
    stationary: bool
    schedule: Schedule
    mesh: Mesh | None


@dataclass(frozen=True)
class Task:
    """A starting model, its data, and the terms of its fit. It works in float64.

    Attributes:
        start, data: in the coordinates of `standardisation`.
        given: the start and the data as the user has them.
        single: whether the user works in float32, in which the bulk of a large fit may run too.
    """

    start: HMM
    data: Data
    standardisation: Standardisation
    given: tuple[HMM, Data]
    frozen: frozenset[str]
    prior: LogPrior | None
    stationary: bool
    schedule: Schedule
    mesh: Mesh | None
    single: bool
    _em: dict[np.dtype, EMLoop] = field(default_factory=dict, init=False)

    @classmethod
    @contextmanager
    def read(cls, hmm: HMM, y: Series, options: Options) -> Iterator[Self]:
        """The task, for as long as this thread is in float64."""
        single = precision.in_float32()
        # Nothing here is traced, but an enclosing `jit` would stage it all the same.
        with jax.core.eval_context(), precision.float64():
            hmm, data, frozen = read_problem(hmm, y, options)
            hmm = jax.device_get(hmm)
            standardisation, start, rows = standardise(hmm, data, frozen)
            start, prior = jax.device_get(start), options.prior
            if callable(prior):
                log_prior = composed(standardisation.way_back(start), prior)
            else:
                log_prior = read_prior(prior, start, rows)
            terms = bool(options.stationary), options.schedule, flatten_mesh(options.mesh), single
            yield cls(start, rows, standardisation, (hmm, data), frozen, log_prior, *terms)

    @property
    def steps(self) -> int:
        return len(self.data["y"].values)

    @cached_property
    def observed(self) -> int:
        """The steps at which something was seen."""
        return self.steps - _count_missing(self.data["y"].values)

    @cached_property
    def problem(self) -> EMProblem:
        sizes = constant(resolution_floor(self.data["y"].values)), np.float64(self.observed)
        return EMProblem(self.start, conjugate(self.prior), *sizes, self.frozen, self.stationary)

    def em(self) -> EMLoop:
        """EM on this data, in the precision that is set."""
        if float_dtype() not in self._em:
            self._em.clear()
            self._em[float_dtype()] = EMLoop(self.problem, self.data, self.schedule, self.mesh)
        return self._em[float_dtype()]

    def batch(self, purpose: str) -> Batch:
        """All the data at once, for gradients, unless that does not fit in memory."""
        entries = sum(part.values.size for part in self.data.values()) + 4 * self.steps
        size = 2 * entries * float_dtype().itemsize / count_devices(self.mesh)
        require_memory(size, purpose, "Use a part of the data; only EM reads it in chunks.")
        return batches.prepare(
            self.start._potentials, self.data, self.schedule, self.mesh, "repeated"
        )

    def suits_float32(self, hmm: HMM) -> bool:
        """Whether the work is large enough to gain from float32, and well enough conditioned."""
        if not self.single or self.steps * hmm.num_states < _BULK:
            return False
        return hmm._potentials.condition(self.data) <= precision.WELL_CONDITIONED

    def identity(self, em: bool) -> PyTree:
        """All of the task that decides a fit by EM, or else by gradients."""
        columns = {name: sample_rows(part.values, 1).T for name, part in self.data.items()}
        code = program(_parts_at_work, self.start, columns, self.prior, em)
        terms = sorted(self.frozen), self.stationary, self.schedule, self.single
        return self.given, terms, count_devices(self.mesh), code, jax.tree.leaves(self.prior)

    def units(self, hmm: HMM) -> PyTree:
        return units(hmm, {name: sample_rows(x.values, 4096) for name, x in self.data.items()})

    def refuse(self, log_likelihood: float, change: PyTree) -> NoReturn:
        """Explains why the fit cannot move, given the gradient or the M-step as a `change`."""
        self.start._potentials.check(self.data)
        if np.isneginf(log_likelihood):
            raise ValueError(
                "The data is impossible under the starting model, so no step can improve it. Look "
                "for zeros among its probabilities that the data or the labels contradict."
            )
        if np.isfinite(log_likelihood) and (names := parameterisation.not_finite(change)):
            raise ValueError(
                f"The fit cannot move: the gradient or the M-step of {names} is not finite. Look "
                "for a root, a logarithm or a division at 0, even in a branch that `where` drops."
            )
        tied = ", and that the chain has one stationary law" if self.stationary else ""
        raise ValueError(
            "The model's log-likelihood is not finite. Check that its parameters and its prior "
            f"are{tied}. If y has gaps, a family of your own must allow for NaN."
        )

    def finish(
        self,
        hmm: HMM,
        log_likelihood: float | None,
        converged: bool,
        history: Float[np.ndarray, " steps+1"],
        notes: tuple[str, ...] = (),
        collapsed: bool = False,
        obstacle: str = "",
    ) -> Fit:
        """The `Fit`, in the user's terms. Give the `log_likelihood` if it is known in float64."""
        if self.observed == 0:
            raise ValueError("Every entry of y is missing, so there is nothing to fit.")
        (start, data), way_back = self.given, self.standardisation.way_back(hmm)
        held = self.frozen - {"initial"} if self.stationary else self.frozen
        model = _holding(held, start, way_back(hmm))
        rounding = max(model._potentials.condition(data), 1)
        with jax.enable_x64(jax.enable_x64.value and not self.single):
            model = precision.fitted(model, rounding, self.steps)
            unrounded = precision.has_float64(model)
        # Away from a maximum, rounding the model changes its likelihood at first order.
        moved = self.single and not (unrounded or converged) and rounding * self.steps > 1e4
        volume = self.standardisation.log_volume * self.observed
        if log_likelihood is None or moved:
            exact = precision.cast(model)._potentials
            log_likelihood = float(execute(Forward(), exact, data, self.schedule, self.mesh).total)
        else:
            log_likelihood -= volume
        kept, rest = retained(self.data), dataclasses.replace(self, data={}, given=(start, {}))

        def errors() -> SimpleNamespace:
            task = dataclasses.replace(rest, data=kept())
            constraint = composed(way_back, tie_start) if task.stationary else way_back
            with precision.float64():
                terms = task.frozen, task.units, task._information, constraint
                return uncertainty.standard_errors(hmm, *terms)

        summary = float(log_likelihood), bool(converged), history - volume, len(history) - 1
        sizes = parameterisation.count_parameters(model, self.frozen), self.observed, self.frozen
        notes = (*notes, *unseen_outcomes(self.start, hmm))
        return Fit(model, *summary, *sizes, collapsed, notes, errors, _obstacle=obstacle)

    def _information(self, coordinates: Coordinates) -> uncertainty.Information:
        with jax.enable_x64(True):
            work = coordinates.size * self.steps * self.start.num_states
            brief = work < _BRIEF and tuning().cpu and self.mesh is None
            task = (
                dataclasses.replace(self, schedule=self.schedule or Sequential()) if brief else self
            )
            batch = task.batch("Standard errors")
            batch = batch if self.mesh else jax.device_put(batch)
        score = compiled(_score, "light" if brief else batches.effort(self.start._potentials))
        return uncertainty.differenced(
            lambda hmm: score(hmm, batch, self.prior, self.stationary),
            coordinates,
            alone=self.mesh is not None,
        )


@dataclass(frozen=True)
class Likelihood:
    """The objective of a fit by gradients."""

    stationary: bool

    def __call__(self, hmm: HMM, batch: Batch, carry: None) -> tuple[Float[Array, ""], None]:
        return log_likelihood(hmm, batch, self.stationary), carry


def log_likelihood(hmm: HMM, batch: Batch, stationary: bool) -> Float[Array, ""]:
    return derivatives.log_likelihood((tie_start(hmm) if stationary else hmm)._potentials, batch)


def conjugate(prior: LogPrior | None) -> ImaginaryData | None:
    if not isinstance(prior, ImaginaryData | None):
        raise ValueError(
            "EM takes a jaxhmm.Prior or a number as prior; a function needs fit_gradient."
        )
    return prior


def units(hmm: HMM, rows: Mapping[str, AnyArray]) -> PyTree:
    """Like `hmm`, with the size of a natural step in each leaf, for data like these `rows`."""
    return replace(
        hmm,
        _initial=parameterisation.units(hmm._initial),
        _transition=parameterisation.units(hmm._transition, hmm._potentials.drivers(rows)),
        emission=parameterisation.units(hmm.emission, rows.get("inputs")),
    )


def _score(hmm: HMM, batch: Batch, prior: LogPrior | None, stationary: bool) -> HMM:
    def log_posterior(hmm: HMM) -> Float[Array, ""]:
        return log_likelihood(hmm, batch, stationary) + (0 if prior is None else prior(hmm))

    return eqx.filter_grad(log_posterior)(hmm)


def read_problem(hmm: HMM, y: Series, options: Options) -> tuple[HMM, Data, frozenset[str]]:
    """The start, the data, and all that a fit must hold fixed."""
    if not isinstance(hmm, HMM):
        raise ValueError(f"The model to fit must be an HMM, not {type(hmm).__name__}.")
    hmm = precision.cast(hmm)
    data = read_data(hmm, y, options.inputs, options.labels)[0]
    if len(data["y"].values) == 0:
        raise ValueError("y has no steps, so there is nothing to fit.")
    frozen = parameterisation.read_frozen(hmm, options.frozen)
    if hmm._transition._input_name == "matrices":
        frozen |= {"transition"}
    if options.stationary:
        if hmm._transition._varies:
            raise ValueError("stationary=True needs a transition that is the same at every step.")
        anywhere = Probabilities(np.full(hmm.num_states, 1 / hmm.num_states), "initial")
        hmm, frozen = replace(hmm, _initial=anywhere), frozen | {"initial"}
    if own := within(frozen, "emission"):
        hmm = replace(hmm, emission=hmm.emission.pinned(own))
    return hmm, data, frozen


def _holding(frozen: frozenset[str], start: HMM, fitted: HMM) -> HMM:
    """The way back rounds even frozen parameters, and may add some, such as an origin."""
    given = dict(zip(leaf_names(start), jax.tree.leaves(start), strict=True))
    leaves, structure = jax.tree.flatten(fitted)
    pairs = zip(leaf_names(fitted), leaves, strict=True)
    return structure.unflatten(given[name] if name in frozen else leaf for name, leaf in pairs)


def _count_missing(y: Float[AnyArray, "N D"]) -> int:
    if stays_on_device(y):
        return int(jnp.isnan(y).all(-1).sum())
    y = np.asanyarray(y)
    if y.dtype.kind != "f":
        return 0
    gaps = (y[rows][np.isnan(y[rows, 0])] for rows in mapped.blocks(y))
    return sum(int(np.isnan(rows).all(-1).sum()) for rows in gaps)


def _parts_at_work(hmm: HMM, columns: Columns, prior: LogPrior | None, em: bool) -> PyTree:
    """Calls each function that a fit takes from the user."""

    def value(hmm: HMM) -> Array:
        model = hmm._potentials
        total = model.log_likelihoods(columns).sum() + model.log_transition(columns).dense().sum()
        return total if prior is None else total + prior(hmm)

    if not em:
        return eqx.filter_value_and_grad(value)(hmm)
    model, weights = hmm._potentials, jnp.ones((hmm.num_states, 1))
    emission = hmm.emission.statistics(columns["y"], weights, columns.get("inputs"))
    counts = jax.tree.map(jnp.exp, model.log_transition(columns))
    transition = model.transition.statistics(counts, model.drivers(columns))
    return value(hmm), hmm.emission.m_step(emission), model.transition.m_step(transition)
