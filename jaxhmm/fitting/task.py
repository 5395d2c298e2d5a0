"""What the fits of an HMM share: reading the problem, and turning a result into a `Fit`."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NoReturn, Self

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.names import holding, leaf_names, within
from jaxhmm.core.reader import Data
from jaxhmm.core.records import replace
from jaxhmm.core.types import Series, constant
from jaxhmm.emissions.gaussian import resolution_floor
from jaxhmm.fitting import parameterisation
from jaxhmm.fitting.information import Information, differenced
from jaxhmm.fitting.notes import unseen_outcomes
from jaxhmm.fitting.parameterisation import Coordinates, Parameterisation
from jaxhmm.fitting.problem import LogPrior, Options, count_observed, implied, read_problem
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import retained
from jaxhmm.fitting.standardisation import Standardisation, composed, standardise
from jaxhmm.fitting.uncertainty import Uncertainty, rank
from jaxhmm.hmm.baum_welch import EMProblem, tie_start
from jaxhmm.hmm.em_loop import EMLoop
from jaxhmm.hmm.generalised import NewtonStep
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.priors import ImaginaryData, read_prior
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray, float_dtype
from jaxhmm.runtime.devices import count_devices, flatten_mesh, require_memory, sample_rows
from jaxhmm.runtime.identity import program
from jaxhmm.runtime.programs import compiled
from jaxhmm.runtime.tuning import tuning
from jaxhmm.trellis import batches, derivatives
from jaxhmm.trellis.batches import Batch
from jaxhmm.trellis.execution import execute
from jaxhmm.trellis.kernels.forward import Forward
from jaxhmm.trellis.kernels.plan import Ages
from jaxhmm.trellis.kernels.potentials import Columns
from jaxhmm.trellis.schedules import Schedule, Sequential

# From so many steps times states, float32 saves more time than a second program takes to compile.
_BULK = 2**16
# Below so many parameters times steps times states, windows would not repay their compilation.
_BRIEF = 2**20


@dataclass(frozen=True)
class Task:
    """A starting model, its data, and the terms of its fit. It works in float64.

    Attributes:
        start, data: in the coordinates of `standardisation`.
        given: the start and the data as the user has them.
        params: what `form` makes the start from. Without a `build`, it is the start.
        numbered: whether the user's constraints tell the states apart.
        single: whether the user works in float32, in which the bulk of a large fit may run too.
    """

    start: HMM
    data: Data
    standardisation: Standardisation
    given: tuple[HMM, Data]
    params: PyTree
    form: Parameterisation
    numbered: bool
    prior: LogPrior | None
    stationary: bool
    schedule: Schedule
    mesh: Mesh | None
    single: bool
    _em: dict[np.dtype, EMLoop] = field(default_factory=dict, init=False)

    @classmethod
    @contextmanager
    def read(cls, model: PyTree, y: Series, options: Options) -> Iterator[Self]:
        """The task, for as long as this thread is in float64."""
        single = precision.in_float32()
        # Nothing here is traced, but an enclosing `jit` would stage it all the same.
        with jax.core.eval_context(), precision.float64():
            hmm, data, params, form, singles, stationary = read_problem(model, y, options)
            hmm, params = jax.device_get((hmm, params))
            standardisation, start, rows = Standardisation(), hmm, data
            if form.build is None:
                held = form.frozen | form.restriction.rules.keys()
                standardisation, params, rows = standardise(hmm, data, held, singles)
                form = replace(form, restriction=form.restriction.at(params))
            params = jax.device_get(form.restriction.nearest(params))
            start, prior = params if form.build is None else start, options.prior
            if callable(prior):
                log_prior = composed(standardisation.way_back(start), prior)
            else:
                log_prior = read_prior(prior, start, rows)
            numbered = singles or bool(form.frozen - implied(hmm, stationary))
            terms = stationary, options.schedule, flatten_mesh(options.mesh), single
            yield cls(
                start, rows, standardisation, (hmm, data), params, form, numbered, log_prior, *terms
            )

    @property
    def frozen(self) -> frozenset[str]:
        return self.form.frozen

    def obeying(self, hmm: HMM) -> HMM:
        """A starting value with the frozen parameters put back, and the tied ones made equal."""
        if own := within(self.form.restriction.rules, "emission"):
            hmm = replace(hmm, emission=hmm.emission.pinned(own))
        return self.form.restriction.nearest(holding(self.frozen, self.start, hmm))

    @property
    def steps(self) -> int:
        return len(self.data["y"].values)

    @cached_property
    def observed(self) -> float:
        return count_observed(self.data)

    @cached_property
    def problem(self) -> EMProblem:
        sizes = constant(resolution_floor(self.data["y"].values)), np.float64(self.observed)
        newton = NewtonStep.of(
            self.start._potentials, self.form.restriction, self.frozen, self.stationary
        )
        return EMProblem(
            self.start, conjugate(self.prior), *sizes, self.frozen, self.stationary, newton
        )

    def em(self) -> EMLoop:
        """EM on this data, in the precision that is set."""
        if float_dtype() not in self._em:
            self._em.clear()
            self._em[float_dtype()] = EMLoop(self.problem, self.data, self.schedule, self.mesh)
        return self._em[float_dtype()]

    def batch(self, purpose: str, ages: Ages | None) -> Batch:
        """All the data at once, for gradients, unless that does not fit in memory."""
        entries = sum(part.values.size for part in self.data.values()) + 4 * self.steps
        size = 2 * entries * float_dtype().itemsize / count_devices(self.mesh)
        require_memory(size, purpose, "Use a part of the data; only EM reads it in chunks.")
        return batches.prepare(
            self.start._potentials, self.data, self.schedule, self.mesh, "repeated", ages=ages
        )

    def ages_for(self, params: PyTree) -> Ages | None:
        """Enough ages for the semi-Markov chain that `params` make, and none if it is not one.

        A pass with them leaves out longer stays unchecked, so its likelihood is smooth.
        """
        if (stays := self.start._potentials.stay_lengths()) is None:
            return None
        model = precision.cast(self.form(params))._potentials
        count = execute(Forward(), model, self.data, self.schedule, self.mesh).ages
        assert count is not None
        return Ages((count,), stays.laws, count)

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
        built = self.form.build and (self.params, program(self.form, self.params))
        arrays = jax.tree.leaves((self.prior, self.form.restriction))
        return self.given, terms, count_devices(self.mesh), code, arrays, built

    def units(self, params: PyTree) -> PyTree:
        return units(
            params, self.form, {name: sample_rows(x.values, 4096) for name, x in self.data.items()}
        )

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
        params: PyTree,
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
        (start, data), build = self.given, self.form.build
        hmm = params if build is None else replace(precision.cast(build(params)), names=start.names)
        hmm = compiled(tie_start)(hmm) if self.stationary and build else hmm
        way_back = self.standardisation.way_back(hmm)
        held = self.frozen - {"initial"} if self.stationary else self.frozen
        model = hmm if build else _holding(held, start, way_back(hmm))
        rounding = max(model._potentials.condition(data), 1)
        with jax.enable_x64(jax.enable_x64.value and not self.single):
            model, own = precision.fitted((model, params if build else None), rounding, self.steps)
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

        to_model = composed(
            self.form, composed(way_back, tie_start) if self.stationary else way_back
        )

        def errors() -> Uncertainty:
            task = dataclasses.replace(rest, data=kept())
            with precision.float64():
                terms = task.form, task.units(params), task._information, to_model
                return Uncertainty.of(params, *terms)

        size = self.form.count(params)
        size = (
            rank(Coordinates.of(params, self.form, self.units(params)), to_model) if build else size
        )
        summary = float(log_likelihood), bool(converged), history - volume, len(history) - 1
        observed = int(self.observed) if self.observed % 1 == 0 else self.observed
        details = collapsed, (*notes, *unseen_outcomes(self.start, hmm)), own, errors
        return Fit(model, *summary, size, observed, self.frozen, *details, _obstacle=obstacle)

    def _information(self, coordinates: Coordinates) -> Information:
        with jax.enable_x64(True):
            work = coordinates.size * self.steps * self.start.num_states
            brief = work < _BRIEF and tuning().cpu and self.mesh is None
            task = (
                dataclasses.replace(self, schedule=self.schedule or Sequential()) if brief else self
            )
            batch = task.batch("Standard errors", self.ages_for(coordinates.model))
            batch = batch if self.mesh else jax.device_put(batch)
        score = compiled(_score, "light" if brief else batches.effort(self.start._potentials))
        return differenced(
            lambda params: score(params, self.form, batch, self.prior, self.stationary),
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


def units(params: PyTree, form: Parameterisation, rows: Mapping[str, AnyArray]) -> PyTree:
    """Like `params`, with the size of a natural step in each leaf, for data like these `rows`."""
    if form.build is not None:
        return parameterisation.units(params, rows.get("inputs"))
    hmm = params
    return replace(
        hmm,
        _initial=parameterisation.units(hmm._initial, hmm._potentials.start_inputs(rows)),
        _transition=parameterisation.units(hmm._transition, hmm._potentials.drivers(rows)),
        emission=parameterisation.units(hmm.emission, rows.get("inputs")),
    )


def _score(
    params: PyTree, form: Parameterisation, batch: Batch, prior: LogPrior | None, stationary: bool
) -> PyTree:
    def log_posterior(params: PyTree) -> Float[Array, ""]:
        hmm = form(params)
        return log_likelihood(hmm, batch, stationary) + (0 if prior is None else prior(hmm))

    return eqx.filter_grad(log_posterior)(params)


def _holding(frozen: frozenset[str], start: HMM, fitted: HMM) -> HMM:
    """The way back rounds even frozen parameters, and may add some, such as an origin."""
    given = dict(zip(leaf_names(start), jax.tree.leaves(start), strict=True))
    leaves, structure = jax.tree.flatten(fitted)
    pairs = zip(leaf_names(fitted), leaves, strict=True)
    return structure.unflatten(given[name] if name in frozen else leaf for name, leaf in pairs)


def _parts_at_work(hmm: HMM, columns: Columns, prior: LogPrior | None, em: bool) -> PyTree:
    """Calls each function that a fit takes from the user."""

    def value(hmm: HMM) -> Array:
        model = hmm._potentials
        total = model.log_likelihoods(columns).sum() + model.log_transition(columns).dense().sum()
        total += model.log_initial(columns).sum()
        return total if prior is None else total + prior(hmm)

    if not em:
        return eqx.filter_value_and_grad(value)(hmm)
    model, weights = hmm._potentials, jnp.ones((hmm.num_states, 1))
    emission = hmm.emission.statistics(columns["y"], weights, columns.get("inputs"))
    counts = model.log_transition(columns).map(jnp.exp)
    transition = model.transition.statistics(counts, model.transition_inputs(columns))
    return value(hmm), hmm.emission.m_step(emission), model.transition.m_step(transition)
