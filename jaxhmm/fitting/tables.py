"""A fit's estimates by name: intervals that stay in range, and rows for a table."""

import statistics
from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, PyTree

from jaxhmm.core.frames import axis_names
from jaxhmm.core.names import as_parameter, is_fitted, leaf_names, parameters


class Estimate(NamedTuple):
    """A function of a fitted model, with its uncertainty. All four have the function's shape.

    Attributes:
        value: the function at the fit.
        standard_error: by the delta method. It is NaN if the data leaves the value open.
        low, high: the ends of the confidence interval.

    >>> import jaxhmm as jh
    >>> fit = jh.fit_em(jh.HMM([1.0], [[1.0]], jh.emissions.Poisson([1.0])), [2, 6, 3, 5])
    >>> round(float(fit.estimate(lambda hmm: hmm.emission.rate[0]).standard_error), 3)
    1.0
    """

    value: Float[np.ndarray, "*shape"]
    standard_error: Float[np.ndarray, "*shape"]
    low: Float[np.ndarray, "*shape"]
    high: Float[np.ndarray, "*shape"]


class Column(NamedTuple):
    """One parameter's entries: their labels, values and derivatives, and which are free."""

    name: str
    labels: list[str]
    values: Float[np.ndarray, "..."]
    slopes: Float[np.ndarray, "P ..."]
    free: Bool[np.ndarray, " N"]


def quantile(level: float) -> float:
    if not (isinstance(level, float) and 0 < level < 1):
        raise ValueError(f"level is {level!r}, but it must lie between 0 and 1, as 0.95 does.")
    return statistics.NormalDist().inv_cdf((1 + level) / 2)


def intervals(model: PyTree, values: PyTree, errors: PyTree, level: float) -> tuple[PyTree, PyTree]:
    """For the `values` of the model's arguments, ends that are symmetric on their link scales."""
    links, reach = {name: as_parameter(x).link for name, x in parameters(model)}, quantile(level)
    (leaves, structure), names = jax.tree.flatten(values), leaf_names(values)
    terms = list(zip(names, leaves, jax.tree.leaves(errors), strict=True))
    low, high = (
        structure.unflatten(
            _moved(x, sign * reach * error, links.get(name)) for name, x, error in terms
        )
        for sign in (-1, 1)
    )
    return low, high


def columns(params: PyTree, values: PyTree, slopes: PyTree, free: dict) -> Iterator[Column]:
    """The parameters that can be fitted, in the order of the leaves of `params`."""
    pairs = zip(*map(jax.tree.leaves, (values, slopes)), strict=True)
    found, headings = dict(zip(leaf_names(values), pairs, strict=True)), axis_names(params)
    for name, part in parameters(params):
        if is_fitted(part) and name in found:
            value, slope = found[name]
            flags = as_parameter(part).laid_out(free[name]) if name in free else False
            flags = np.broadcast_to(np.ravel(flags), value.size)
            yield Column(name, _labels(name, value.shape, headings), value, slope, flags)


def namespace(tree: PyTree) -> PyTree:
    """Nested dictionaries, made to read like a model."""
    if isinstance(tree, dict):
        return SimpleNamespace(**{str(name): namespace(value) for name, value in tree.items()})
    return tuple(map(namespace, tree)) if isinstance(tree, list) else tree


def _moved(value: np.ndarray, change: np.ndarray, link: str | None) -> np.ndarray:
    if link not in ("log", "logit", "variances"):
        return value + change
    with np.errstate(all="ignore"):
        if link == "logit":
            odds = np.exp(-change / (value * (1 - value)))
            moved = value / (value + (1 - value) * odds)
        else:
            moved = value * np.exp(change / value)
    if link == "variances" and value.ndim > 1:
        moved = np.where(
            np.indices(value.shape)[-1] == np.indices(value.shape)[-2], moved, value + change
        )
    return np.where(change == 0, value, moved)


def _labels(name: str, shape: tuple[int, ...], headings: dict[str, tuple[str, ...]]) -> list[str]:
    """Such as "emission.coefficients[0, price]"."""
    last, own = headings.get(name), headings.get(name.rpartition(".")[0], ())

    def label(index: tuple[int, ...]) -> str:
        places = [*index[:-1], last[index[-1]]] if last else [*index, *own * (len(own) == 1)]
        return f"{name}[{', '.join(map(str, places))}]" if places else name

    return [label(index) for index in np.ndindex(shape)]
