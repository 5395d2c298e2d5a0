"""What the fits of an HMM share: reading the problem, and turning a result into a `Fit`."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.records import replace
from jaxhmm.core.sequences import Sequences
from jaxhmm.emissions.gaussian import resolution_floor
from jaxhmm.fitting import freedom, uncertainty
from jaxhmm.fitting.notes import unseen_outcomes
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.runs import require_known, retained
from jaxhmm.fitting.standardisation import Standardisation, composed, standardise
from jaxhmm.hmm.baum_welch import Rules, tie_start
from jaxhmm.hmm.climber import Climber
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.priors import ImaginaryData, read_prior
from jaxhmm.hmm.scores import check_data, condition, drivers, read_data
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import float_dtype
from jaxhmm.runtime.devices import count_devices, require_memory, sample_rows
from jaxhmm.runtime.identity import program
from jaxhmm.runtime.programs import compiled
from jaxhmm.trellis.expectations import value_and_gradient
from jaxhmm.trellis.passes import FORWARD
from jaxhmm.trellis.problem import Columns, pad_steps
from jaxhmm.trellis.schedules import Schedule
from jaxhmm.trellis.streaming import Stream

# From so many steps times states, float32 saves more time than a second program takes to compile.
_BULK = 2**16


@dataclass(frozen=True)
class Task:
    """A starting model, its data, and the terms of its fit. It works in float64.

    Attributes:
        start, data: in the coordinates of `bases`.
        given: the start and the data as the user has them.
        single: whether the user works in float32, in which the bulk of a large fit may run too.
    """

    start: HMM
    data: dict[str, Sequences]
    bases: Standardisation
    given: tuple[HMM, dict[str, Sequences]]
    frozen: frozenset[str]
    prior: Any
    stationary: bool
    schedule: Schedule
    mesh: Mesh | None
    single: bool

    @classmethod
    @contextmanager
    def read(cls, hmm: HMM, y: Any, inputs: Any, *terms: Any) -> Iterator[Self]:
        """The task, for as long as this thread is in float64. `terms` are as for `_read`."""
        if not isinstance(hmm, HMM):
            raise ValueError(f"The model to fit must be an HMM, not {type(hmm).__name__}.")
        single = precision.in_float32()
        with precision.float64():
            yield cls._read(precision.cast(hmm), y, inputs, *terms, single=single)

    @classmethod
    def _read(
        cls,
        hmm: HMM,
        y: Any,
        inputs: Any,
        labels: Any,
        frozen: Any,
        prior: Any,
        stationary: bool,
        schedule: Schedule,
        mesh: Mesh | None,
        single: bool,
    ) -> Self:
        data = read_data(hmm, y, inputs, labels)[0]
        require_known(hmm, data)
        if len(data["y"].values) == 0:
            raise ValueError("y has no steps, so there is nothing to fit.")
        frozen = freedom.read_frozen(hmm, frozen)
        if hmm.scores.transition is None:
            frozen |= {"transition"}
        if stationary:
            if hmm.scores.varies:
                raise ValueError(
                    "stationary=True needs a transition that is the same at every step."
                )
            anywhere = Probabilities(np.full(hmm.num_states, 1 / hmm.num_states), "initial")
            hmm, frozen = replace(hmm, _initial=anywhere), frozen | {"initial"}
        own = frozenset(n.removeprefix("emission.") for n in frozen)
        hmm = replace(hmm, emission=hmm.emission.pinned(own)) if frozen else hmm
        hmm = jax.device_get(hmm)
        bases, start, rows = standardise(hmm, data, frozen)
        start = jax.device_get(start)
        prior = composed(bases, prior) if callable(prior) else read_prior(prior, start, rows)
        terms = frozen, prior, bool(stationary), schedule, mesh, single
        return cls(start, rows, bases, (hmm, data), *terms)

    @property
    def steps(self) -> int:
        return len(self.data["y"].values)

    @cached_property
    def rules(self) -> Rules:
        if not isinstance(self.prior, ImaginaryData | None):
            raise ValueError(
                "EM takes a jaxhmm.Prior or a number as prior; a function needs fit_gradient."
            )
        floor = resolution_floor(self.data["y"].values)
        return Rules(self.start, self.prior, floor, self.frozen, self.stationary)

    def climber(self) -> Climber:
        """EM on this data, in the precision that is set."""
        key = float_dtype()
        if key not in self._climbers:
            self._climbers.clear()
            self._climbers[key] = Climber(self.rules, self.data, self.schedule, self.mesh)
        return self._climbers[key]

    def suits_float32(self, hmm: HMM) -> bool:
        """Whether the work is large enough to gain from float32, and well enough conditioned."""
        if not self.single or self.steps * hmm.num_states < _BULK:
            return False
        return condition(hmm, self.data) <= precision.WELL_CONDITIONED

    def identity(self, em: bool) -> PyTree:
        """All of the task that decides a fit by EM, or else by gradients."""
        columns = {name: sample_rows(part.values, 1).T for name, part in self.data.items()}
        code = program(_parts_at_work, self.start, columns, self.prior, em)
        terms = sorted(self.frozen), self.stationary, self.schedule, self.single
        return self.given, self.prior, terms, count_devices(self.mesh), code

    def require_room(self, purpose: str) -> None:
        """Refuses work that needs all the data at once, unless that fits in memory."""
        entries = sum(part.values.size for part in self.data.values()) + 4 * self.steps
        size = 2 * entries * float_dtype().itemsize / count_devices(self.mesh)
        require_memory(size, purpose, "Use a part of the data; only EM reads it in chunks.")

    def units(self, hmm: HMM) -> PyTree:
        rows = {name: sample_rows(part.values, 4096) for name, part in self.data.items()}
        moves = freedom.units(hmm._transition, drivers(rows))
        emission = freedom.units(hmm.emission, rows.get("inputs"))
        return replace(
            hmm, _initial=freedom.units(hmm._initial), _transition=moves, emission=emission
        )

    def refuse(self, log_likelihood: float, change: PyTree) -> NoReturn:
        """Explains why the fit cannot move, given the gradient or the M-step as a `change`."""
        check_data(self.start, self.data)
        if np.isneginf(log_likelihood):
            raise ValueError(
                "The data is impossible under the starting model, so no step can improve it. Look "
                "for zeros among its probabilities that the data or the labels contradict."
            )
        if np.isfinite(log_likelihood) and (names := freedom.not_finite(change)):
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
        history: np.ndarray,
        observed: int,
        notes: tuple[str, ...] = (),
        collapsed: bool = False,
        obstacle: str = "",
    ) -> Fit:
        """The `Fit`, in the user's terms. Give the `log_likelihood` if it is known in float64."""
        if observed == 0:
            raise ValueError("Every entry of y is missing, so there is nothing to fit.")
        (start, data), bases = self.given, self.bases.for_result(hmm)
        model = bases.restore(
            hmm, start, self.frozen - {"initial"} if self.stationary else self.frozen
        )
        rounding = max(condition(model, data), 1)
        with jax.enable_x64(jax.enable_x64.value and not self.single):
            model = precision.fitted(model, rounding, self.steps)
            unrounded = precision.has_float64(model)
        # Away from a maximum, rounding the model changes its likelihood at first order.
        moved = self.single and not (unrounded or converged) and rounding * self.steps > 1e4
        volume = bases.log_volume * observed
        if log_likelihood is None or moved:
            stream = Stream(precision.cast(model).scores, data, self.schedule, self.mesh)
            log_likelihood = float(stream.run(FORWARD).total)
        else:
            log_likelihood -= volume
        kept, rest = retained(self.data), dataclasses.replace(self, data={}, given=(start, {}))

        def errors() -> SimpleNamespace:
            task = dataclasses.replace(rest, data=kept())
            constraint = composed(bases, tie_start) if task.stationary else bases
            with precision.float64():
                terms = task.frozen, task.units, task._information, constraint
                return uncertainty.standard_errors(hmm, *terms)

        summary = (
            float(log_likelihood),
            bool(converged),
            history - volume,
            int(observed),
            self.frozen,
        )
        notes = (*notes, *unseen_outcomes(self.start, hmm))
        return Fit(model, *summary, errors, notes, collapsed, _obstacle=obstacle)

    @cached_property
    def _climbers(self) -> dict[np.dtype, Climber]:
        return {}

    def _information(self, coordinates: freedom.Coordinates) -> uncertainty.Information:
        self.require_room("Standard errors")
        with jax.enable_x64(True):
            steps = pad_steps(self.data, self.mesh)

        def score(hmm: HMM) -> PyTree:
            tied = _tie_start(hmm) if self.stationary else hmm
            slope = value_and_gradient(tied.scores, steps, (), self.schedule, self.mesh)[1][0]
            plain = self.prior is None and not self.stationary
            return slope if plain else _pull_back(hmm, slope, self.prior, self.stationary)

        return uncertainty.differenced(score, coordinates, alone=self.mesh is not None)


_tie_start = compiled(tie_start)


def _parts_at_work(hmm: HMM, columns: Columns, prior: Any, em: bool) -> tuple:
    """Calls each function that a fit takes from the user."""

    def value(hmm: HMM) -> Array:
        scores = hmm.scores
        total = scores.log_likelihoods(columns).sum() + scores.log_transition(columns).sum()
        return total if prior is None else total + prior(hmm)

    if not em:
        return eqx.filter_value_and_grad(value)(hmm)
    weights = jnp.ones((hmm.num_states, 1))
    statistics = hmm.emission.statistics(columns["y"], weights, columns.get("inputs"))
    return value(hmm), hmm.emission.m_step(statistics)


@compiled
def _pull_back(hmm: HMM, slope: Any, prior: Any, stationary: bool) -> HMM:
    def forward(hmm: HMM) -> tuple:
        hmm = tie_start(hmm) if stationary else hmm
        return hmm.scores, 0 * hmm.initial[0] if prior is None else prior(hmm)

    (_, value), pull_back = eqx.filter_vjp(forward, hmm)
    return pull_back((slope, 1 + 0 * value))[0]
