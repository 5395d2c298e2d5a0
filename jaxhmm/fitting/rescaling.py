"""A state-space model and its covariates in the units that a fit works in, and the way back."""

from typing import Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from jaxhmm.core.basis import Basis
from jaxhmm.core.names import leaf_names
from jaxhmm.core.records import replace
from jaxhmm.runtime.arrays import AnyArray
from jaxhmm.runtime.devices import sample_rows
from jaxhmm.statespace.energy.problem import Problem
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.observations import AbstractLinked, Normal

_SAMPLE = 4096
# A start is in the wrong units if its moves, or its level, are out by so many times the data's.
_WRONG = 10


class Covariates(eqx.Module):
    """Centred and orthogonal covariates. Calling it puts a model back in the user's terms."""

    basis: Basis | None
    moves_offset: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls, model: StateSpaceModel, problem: Problem, frozen: frozenset[str], free_level: bool
    ) -> Self:
        """Centring needs an offset to take up the shift, or a path with a `free_level`."""
        inputs, family = problem.rows.data.inputs, model.observation
        if inputs is None or not isinstance(family, AbstractLinked) or family.weights is None:
            return cls(None, False)
        weights, offset = family.weights, None if "observation.offset" in frozen else family.offset
        fits = offset is not None and (weights.ndim == 1 or offset.size == len(weights))
        origin = None if fits or free_level else np.zeros(inputs.shape[1])
        return cls(Basis.of(sample_rows(inputs, _SAMPLE), origin), fits)

    def __call__(self, model: StateSpaceModel) -> StateSpaceModel:
        return model if self.basis is None else self._rebased(model, self.basis.reversed())

    def standardised(
        self, model: StateSpaceModel, inputs: AnyArray | None
    ) -> tuple[StateSpaceModel, AnyArray | None]:
        if self.basis is None or inputs is None:
            return model, inputs
        return self._rebased(model, self.basis), self.basis.apply(inputs)

    def _rebased(self, model: StateSpaceModel, basis: Basis) -> StateSpaceModel:
        family = model.observation
        assert isinstance(family, AbstractLinked) and family.weights is not None
        weights, offset = family.weights, family.offset
        if self.moves_offset and offset is not None:
            shift = basis.shift(weights)
            offset = offset + (shift.reshape(offset.shape) if weights.ndim == 2 else shift)
        observation = replace(model.observation, weights=basis.slopes(weights), offset=offset)
        return replace(model, observation=observation)


def in_units_of_data(
    model: StateSpaceModel, problem: Problem, frozen: frozenset[str]
) -> StateSpaceModel:
    """`model`, or if its normal observations are far from the data, one like it that is near."""
    observation, y = problem.shared.observation, problem.rows.data.y
    if not isinstance(observation, Normal):
        return model
    now, later = (np.ma.masked_invalid(sample_rows(y, _SAMPLE, lag)) for lag in (0, 1))
    moves, level, spread = (
        np.ma.filled(x, 0) for x in ((later - now).std(0), now.mean(0), now.std(0))
    )
    if not np.all(moves > 0):
        return model
    tables, prior = problem.shared.tables | problem.rows.data.tables, problem.shared.prior
    loading = np.eye(len(moves)) if observation.loading is None else np.asarray(observation.loading)
    drift = np.sqrt(loading**2 @ np.broadcast_to(np.asarray(prior.noise.spread) ** 2, problem.dim))
    noise = np.asarray(tables["scale"]).mean(0)
    free = set(leaf_names(model)) - frozen
    anchor = next((name for name in _LEVELS if name in free), None)
    expected = np.asarray(tables.get("offset", np.zeros((1, 1)))).mean(0)
    if (start := getattr(prior.start, "mean", None)) is not None:
        expected = expected + loading @ np.asarray(start)
    right_size = np.all(abs(np.log(np.hypot(drift, noise) / moves)) < np.log(_WRONG))
    if right_size and (anchor is None or np.all(abs(level - expected) < _WRONG * spread)):
        return model

    # Half of a typical move goes to the noise, and half to the states.
    growth = np.log(moves / 2 / np.where(drift > 0, drift, moves))
    by_loading = "observation.loading" in free
    growth = growth if by_loading or observation.loading is None else growth.mean()

    def moved(name: str, raw: np.ndarray) -> np.ndarray:
        if name == "observation.scale":
            return _like(raw, np.log(moves / 2))
        if name == "observation.loading":
            return raw * np.exp(growth)[:, None]
        if name.startswith("dynamics.") and name.endswith((".variance", ".slope_variance")):
            return raw if by_loading else raw + 2 * growth
        if name in _SPREADS and not by_loading:
            # A matrix is stored by its Cholesky factor, whose diagonal holds scales.
            shift = np.diag(_like(raw[0], growth)) if raw.ndim == 2 else _SPREADS[name] * growth
            return raw + (shift if raw.ndim == 2 else _like(raw, shift))
        if name == anchor == "observation.offset":
            return _like(raw, level)
        if name == anchor:
            first = now[np.argmin(np.ma.count_masked(now, 1))].filled(level)
            gap = first - np.asarray(tables.get("offset", np.zeros((1, 1))))[0]
            return _like(raw, np.linalg.lstsq(loading, gap)[0])
        return 0 * raw if name in (*_LEVELS, "observation.weights") else raw

    leaves, structure = jax.tree.flatten(jax.device_get(model))
    pairs = zip(leaf_names(model), leaves, strict=True)
    return structure.unflatten(moved(name, raw) if name in free else raw for name, raw in pairs)


# The parameters that can set the level, and the power of the states' scale in each spread.
_LEVELS = ("observation.offset", "dynamics.initial_mean", "dynamics.initial.mean")
_SPREADS = {
    "dynamics.covariance": 2,
    "dynamics.initial_covariance": 2,
    "dynamics.noise.covariance": 2,
    "dynamics.initial.covariance": 2,
    "dynamics.noise.scale": 1,
    "dynamics.initial.scale": 1,
}


def _like(raw: np.ndarray, values: Float[np.ndarray, "*N"]) -> np.ndarray:
    """One value for each column, or their mean if `raw` is shared by the columns."""
    if np.size(values) == raw.size:
        return np.reshape(values, raw.shape)
    return np.full(raw.shape, np.mean(values))
