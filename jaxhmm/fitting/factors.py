"""A dynamic factor model from the data alone: its start, and the convention that fixes its states.

The data leaves the states' scale and rotation open. The scale is fixed by moves of unit variance.
The rotation is fixed by zeros in the loading: the channel that shows the states best reads only
state 0, the next best only states 0 and 1, and so on.
"""

from typing import cast

import numpy as np
import scipy
from jaxtyping import Float

from jaxhmm.core.types import Series
from jaxhmm.runtime.arrays import AnyArray
from jaxhmm.statespace.algebra.sizes import DENSE_LIMIT
from jaxhmm.statespace.dynamics import LinearGaussian
from jaxhmm.statespace.energy.problem import Dataset
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.observations import AbstractLinked, NegativeBinomial, Normal

Columns = Float[np.ndarray, "T N"]
_NEWTON_STEPS = 12


def factor_model(
    y: Series, inputs: Series | None, family: type[AbstractLinked] | AbstractLinked, size: int
) -> tuple[StateSpaceModel, list[str]]:
    """A start, and the names that a fit must hold."""
    data = Dataset.read(y, inputs)
    if size > min(data.channels, DENSE_LIMIT):
        raise ValueError(
            f"num_states is {size}, but it can be neither more than the {data.channels} columns of "
            f"y nor more than {DENSE_LIMIT}. For one series, add up components such as "
            "dynamics.Trend, and use fit_gradient."
        )
    pattern = _pattern(family, data.channels)
    # This refuses data that the family cannot have made.
    StateSpaceModel(LinearGaussian(0.0, 1.0), pattern).problem(y)
    values, covariates, _ = data.rows.data
    offset, weights, residuals, spread = _without_states(
        pattern, np.asarray(values, float), covariates
    )
    shares, persistence = _persistent_directions(residuals, np.asarray(data.rows.position), size)

    changes = {"offset": offset, "weights": weights}
    sizes = np.linalg.norm(shares, axis=1, keepdims=True)
    if isinstance(pattern, Normal):
        changes["scale"] = spread * np.sqrt((1 - sizes[:, 0] ** 2).clip(0.1))
        loading = shares * spread[:, None]
    else:
        # The variance of a log-normal rate grows much faster than that of its logarithm.
        loading = shares * np.sqrt(np.log1p((sizes * spread[:, None]) ** 2)) / sizes.clip(1e-9)
    shares, loading = (x * np.sqrt(1 - persistence**2)[None] for x in (shares, loading))
    turn, upper, order = cast(tuple, scipy.linalg.qr(shares.T, pivoting=True))
    turn = turn * np.where(np.diagonal(upper) < 0, -1, 1)[None]
    loading, held = loading @ turn, ["dynamics.covariance"]
    for state, channel in enumerate(order[: size - 1]):
        loading[channel, state + 1 :] = 0
        held.append(f"observation.loading[{channel}, {state + 1}:]")
    moves = LinearGaussian((turn.T * persistence[None]) @ turn, 1.0)
    return StateSpaceModel(moves, pattern.replace(loading=loading, **changes)), held


def _pattern(family: type[AbstractLinked] | AbstractLinked, channels: int) -> AbstractLinked:
    """The family, without any loading or covariates."""
    if isinstance(family, AbstractLinked):
        return family.replace(offset=0.0, loading=None, weights=None)
    if family in (Normal, NegativeBinomial):
        return family(np.full(channels, 1.0 if family is Normal else 10.0))
    if family.entrywise:
        raise ValueError(
            f"{family.__name__} needs its {family.entrywise[0]}, so pass an instance as family."
        )
    return family()


def _without_states(
    family: AbstractLinked, y: Columns, inputs: Float[AnyArray, "T p"] | None
) -> tuple[np.ndarray, np.ndarray | None, Columns, np.ndarray]:
    """Each channel's regression: its offset, weights, Pearson residuals, and their unit in η."""
    seen, (steps, channels) = ~np.isnan(y), y.shape
    if not seen.any(0).all():
        raise ValueError(f"Column {np.argmin(seen.any(0))} of y is all missing. Leave it out.")
    constant = np.nanmin(y, 0) == np.nanmax(y, 0)
    if isinstance(family, Normal) and constant.any():
        raise ValueError(
            f"Column {np.argmax(constant)} of y never changes, so the likelihood has no maximum. "
            "Leave it out."
        )
    x = np.zeros((steps, 0)) if inputs is None else np.asarray(inputs, float)
    centre, unit = x.mean(0), np.where(x.std(0) > 0, x.std(0), 1)
    design = np.column_stack([np.ones(steps), (x - centre[None]) / unit[None]])
    tables = family.split(steps, channels, 0)[1]
    tables = [np.asarray(tables[name]) for name in family.entrywise]
    y, coefficients = np.where(seen, y, 0), np.zeros((channels, design.shape[1]))

    def derivatives() -> list[Columns]:
        parts = family.derivatives(design @ coefficients.T, y, *tables)  # pyright: ignore
        return [seen * np.asarray(part) for part in parts]

    for _ in range(_NEWTON_STEPS):
        slope, weight = derivatives()
        hessians = np.einsum("tn,ti,tj->nij", weight, design, design)
        step = np.einsum("nij,jn->ni", np.linalg.pinv(hessians), design.T @ slope)
        coefficients -= step if family.quadratic else step / abs(step).max(1, keepdims=True).clip(1)
    slope, weight = derivatives()
    residuals = -slope / np.sqrt(np.where(weight > 0, weight, 1))
    size = np.sqrt(np.sum(residuals**2, 0) / seen.sum(0))
    size = np.where(size > 0, size, 1)
    weights = coefficients[:, 1:] / unit[None]
    spread = size / np.sqrt(weight.sum(0) / seen.sum(0))
    offset = coefficients[:, 0] - weights @ centre
    return offset, None if inputs is None else weights, residuals / size[None], spread


def _persistent_directions(
    residuals: Columns, position: np.ndarray, size: int
) -> tuple[Float[np.ndarray, "N d"], Float[np.ndarray, " d"]]:
    """Loadings on states of unit variance, and their autocorrelations.

    The channels' own noise is white, so it is absent from the covariances at lags of 1 and 2.
    """

    def lagged(lag: int) -> Float[np.ndarray, "N N"]:
        same = position[lag:] > lag
        products = residuals[lag:][same].T @ residuals[:-lag][same] / max(same.sum(), 1)
        return (products + products.T) / 2

    values, vectors = np.linalg.eigh(lagged(1))
    strongest = np.argsort(-abs(values))[:size]
    values, vectors = values[strongest], vectors[:, strongest]
    sizes = abs(values).clip(1e-3)
    later = np.sum(vectors * (lagged(2) @ vectors), 0)
    persistence = (later / sizes).clip(0.3, 0.98)
    return vectors * np.sqrt(sizes / persistence)[None], np.where(values < 0, -1, 1) * persistence
