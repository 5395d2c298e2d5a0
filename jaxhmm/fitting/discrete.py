"""What the fits of an HMM share: reading the problem, and turning a result into a `Fit`."""

import functools
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxhmm.core.arrays import float_dtype, is_traced
from jaxhmm.core.devices import count_devices, require_memory
from jaxhmm.core.names import leaf_names
from jaxhmm.core.parameters import AbstractParameter, Probabilities
from jaxhmm.core.sequences import Sequences
from jaxhmm.core.transforms import compiled
from jaxhmm.emissions.base import replace
from jaxhmm.emissions.parameters import FAR, Chance, NonNegative
from jaxhmm.fitting import freedom, uncertainty
from jaxhmm.fitting.result import Fit
from jaxhmm.hmm.baum_welch import tie_start
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.priors import read_prior, take
from jaxhmm.hmm.scores import check_data, read_data
from jaxhmm.trellis.expectations import value_and_gradient
from jaxhmm.trellis.problem import Steps, pad_steps
from jaxhmm.trellis.schedules import Schedule


@dataclass(frozen=True)
class Task:
    """A starting model, its data, and the terms of its fit."""

    start: HMM
    data: dict[str, Sequences]
    frozen: frozenset[str]
    prior: Any
    stationary: bool
    schedule: Schedule
    mesh: Mesh | None

    @classmethod
    def read(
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
    ) -> Self:
        if not isinstance(hmm, HMM):
            raise ValueError(f"The model to fit must be an HMM, not {type(hmm).__name__}.")
        data = read_data(hmm, y, inputs, labels)[0]
        if is_traced(hmm, data):
            raise ValueError(
                "A fit compiles itself, and cannot run under jit, vmap or grad. There, write a "
                "loop over jax.grad of the model's log_likelihood."
            )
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
        prior = prior if callable(prior) else read_prior(prior, hmm, data)
        return cls(hmm, data, frozen, prior, bool(stationary), schedule, mesh)

    @property
    def steps(self) -> int:
        return len(self.data["y"].values)

    def whole(self, purpose: str) -> Steps:
        """All the data at once, if it fits in memory."""
        entries = sum(part.values.size for part in self.data.values()) + 4 * self.steps
        size = 2 * entries * float_dtype().itemsize / count_devices(self.mesh)
        require_memory(size, purpose, "Use a part of the data; only EM reads it in chunks.")
        return pad_steps(self.data, self.mesh)

    def units(self, hmm: HMM) -> PyTree:
        if "inputs" not in self.data:
            return freedom.units(hmm)
        rows = np.linspace(0, self.steps - 1, min(self.steps, 4096), dtype=int)
        return freedom.units(hmm, take(self.data["inputs"].values, rows))

    def refuse(self, log_likelihood: float) -> NoReturn:
        """Explains why the start has no finite likelihood."""
        check_data(self.start, self.data)
        if np.isneginf(log_likelihood):
            raise ValueError(
                "The data is impossible under the starting model, so no step can improve it. Look "
                "for zeros among its probabilities that the data or the labels contradict."
            )
        tied = ", and that the chain has one stationary law" if self.stationary else ""
        raise ValueError(
            "The starting model's log-likelihood or its gradient is not finite. Check that its "
            f"parameters and its prior are{tied}."
        )

    def finish(
        self,
        hmm: HMM,
        log_likelihood: float,
        converged: bool,
        history: np.ndarray,
        observed: int,
        notes: tuple[str, ...] = (),
        collapsed: bool = False,
    ) -> Fit:
        if observed == 0:
            raise ValueError("Every entry of y is missing, so there is nothing to fit.")
        tie = tie_start if self.stationary else None
        errors = functools.partial(
            uncertainty.standard_errors, hmm, self.frozen, self.units, self._information, tie
        )
        summary = float(log_likelihood), bool(converged), history, int(observed), self.frozen
        return Fit(hmm, *summary, errors, (*notes, *_unseen(self.start, hmm)), collapsed)

    def _information(self, coordinates: freedom.Coordinates) -> uncertainty.Information:
        with jax.enable_x64(True):
            steps = self.whole("Standard errors")

        def score(hmm: HMM) -> PyTree:
            tied = _tie_start(hmm) if self.stationary else hmm
            slope = value_and_gradient(tied.scores, steps, (), self.schedule, self.mesh)[1][0]
            plain = self.prior is None and not self.stationary
            return slope if plain else _pull_back(hmm, slope, self.prior, self.stationary)

        return uncertainty.differenced(score, coordinates, alone=self.mesh is not None)


_tie_start = compiled(tie_start)


@compiled
def _pull_back(hmm: HMM, slope: Any, prior: Any, stationary: bool) -> HMM:
    def forward(hmm: HMM) -> tuple:
        hmm = tie_start(hmm) if stationary else hmm
        return hmm.scores, 0 * hmm.initial[0] if prior is None else prior(hmm)

    (_, value), pull_back = eqx.filter_vjp(forward, hmm)
    return pull_back((slope, 1 + 0 * value))[0]


def _unseen(start: HMM, fitted: HMM) -> list[str]:
    """Notes on the outcomes that the fit has made impossible in every state."""

    bounded = Probabilities, NonNegative, Chance

    def impossible(hmm: HMM) -> list[np.ndarray]:
        parts = jax.tree.leaves(hmm.emission, is_leaf=lambda x: isinstance(x, AbstractParameter))
        logs = [part.raw if isinstance(part, bounded) else np.zeros(1) for part in parts]
        return [(np.max(x, 0) < -FAR / 2) | (np.min(x, 0) > FAR / 2) for x in map(np.asarray, logs)]

    notes = []
    for name, old, new in zip(
        leaf_names(fitted.emission), impossible(start), impossible(fitted), strict=True
    ):
        if np.any(new & ~old):
            place = f", at index {np.flatnonzero(new & ~old).tolist()} of its last axis"
            notes.append(
                f"The data never shows an outcome that emission.{name} allowed{place * new.ndim}. "
                "New data that does will have log-likelihood -inf; pass prior= to keep it finite. "
                "Symbols are numbered from 0, as by jaxhmm.Labels."
            )
    return notes
