"""Starting values from the data alone.

Each start clusters the data after averaging it over some span of steps, and lets its states last
about that long. Single steps reveal states that alternate or lie far apart; only long spans reveal
sticky states whose emissions differ little, such as the regions of a genome.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxhmm.core.names import holding, within
from jaxhmm.core.parameters import has_zeros
from jaxhmm.core.records import replace
from jaxhmm.emissions import AbstractEmission
from jaxhmm.emissions.base import Block, Inputs, Weights
from jaxhmm.emissions.parameters import off_boundary
from jaxhmm.hmm.model import HMM
from jaxhmm.runtime.arrays import float_dtype
from jaxhmm.runtime.buckets import bucket, pad_rows, repeat_rows
from jaxhmm.runtime.precision import column_medians
from jaxhmm.runtime.programs import compiled

# Starts are estimated from this many steps, and clusters from this many of those.
SAMPLE, _CLUSTERED = 4096, 512
_LLOYD_STEPS = 4
_M_STEPS = 4
# No outcome starts less likely than e to minus this, whether or not the sample shows it.
_RAREST = 15
# Beyond so many typical deviations a value is drawn in, lest it hide all else in its column.
_FAR = 20


class Estimator(NamedTuple):
    """Makes emissions like a template from weights on `rows` of the data's "y" and "inputs"."""

    data: dict[str, np.ndarray]
    frozen: frozenset[str]
    floor: Float[np.ndarray, " D"]
    rng: np.random.Generator

    def sample(self) -> Int[np.ndarray, " N"]:
        steps = len(self.data["y"])
        return self.rng.choice(steps, min(steps, SAMPLE), replace=False)

    def __call__(
        self, template: AbstractEmission, rows: np.ndarray, weights: Float[np.ndarray, "N K"]
    ) -> AbstractEmission:
        width, key = bucket(len(rows)), self.rng.integers(2**32, size=2, dtype=np.uint32)
        y, inputs = (
            repeat_rows(self.data[name][rows], width).T if name in self.data else None
            for name in ("y", "inputs")
        )
        padded, frozen = pad_rows(weights, width, float_dtype()).T, within(self.frozen, "emission")
        found = compiled(_estimate, "light")(template, key, y, padded, inputs, frozen, self.floor)
        return off_boundary(found, _RAREST)


def starts(hmm: HMM, lengths: Int[np.ndarray, " B"], estimate: Estimator) -> Iterator[HMM]:
    """Models like `hmm` without end, from the rows of "y", "inputs" and "labels"."""
    data, rng = estimate.data, estimate.rng
    template, size, steps = hmm.emission, hmm.num_states, len(data["y"])
    rows = estimate.sample()
    embedded, wild = _drawn_in(template.embed(data["y"]))
    level, spread = _features(template, embedded, data)
    sums = np.zeros((steps + 1, level.shape[1] + spread.shape[1]))
    np.cumsum(np.hstack([level, spread]), 0, out=sums[1:])
    labels = (
        np.nan_to_num(data["labels"][rows, 0], nan=-1) if "labels" in data else -np.ones(len(rows))
    )
    ends = np.cumsum(lengths)
    sequence = np.searchsorted(ends, rows, side="right")
    lateness = (rows - ends[sequence]) / lengths[sequence]
    ordered = has_zeros(hmm._transition) and "labels" not in data
    regression = template.reads_inputs and "inputs" in data
    spans = _spans(min(int(lengths.max()), steps // (2 * size)), 3 if regression else 1)
    for index, span in enumerate(spans):
        low = np.clip(rows - span // 2, 0, steps - span)
        points = (sums[low + span] - sums[low]) / span
        # States that differ only in their spread show in the squares.
        points = points if span > 1 and rng.random() < 0.5 else points[:, : level.shape[1]]
        if regression and span > 1 and index % 4 != 1:
            # States may differ in only a few of many slopes, which the others would drown.
            points = (sums[low + span] - sums[low]) * rng.exponential(size=(1, sums.shape[1])) ** 2
        nearest = _cluster(
            points, labels.astype(int), size, rng, careful=index < 2 or index % 3 == 0
        )
        if ordered and index % 4 < 2:
            # Zeros make the states' numbers matter, and they usually follow time.
            when = np.bincount(nearest, lateness, size) / np.bincount(nearest, None, size).clip(1)
            nearest = np.argsort(np.argsort(when))[nearest]
        # A little of everything in every state, so that none starts out on a single value.
        weights = np.eye(size)[nearest] + 0.2 / len(rows) * ~wild[rows, None]
        emission = estimate(template, rows, weights)
        stay = 1 - 1 / (2 * span) if span > 1 else (0.0, 0.8)[index % 4 // 2]
        yield start_from(hmm, emission, stay, estimate)


def start_from(hmm: HMM, emission: AbstractEmission, stay: float, estimate: Estimator) -> HMM:
    """`hmm` with this emission, and a chain that stays by the chance `stay` or moves anywhere."""
    logits = np.log(stay * np.eye(hmm.num_states) + (1 - stay) / hmm.num_states)
    start = replace(hmm._map_logits(lambda x: x, lambda _: logits), emission=emission)
    start = replace(start, _transition=start._transition._started(stay, estimate.data))
    return holding(estimate.frozen, hmm, start)


def in_order(hmm: HMM, like: HMM | None = None) -> HMM:
    """The same model, with its states in the canonical order, or ranked as those of `like` are."""
    order = _order(hmm) if like is None else _order(hmm)[np.argsort(_order(like))]
    parts = {
        "_initial": hmm._initial._reordered(order),
        "_transition": hmm._transition._reordered(order),
        "emission": hmm.emission.reorder(order),
    }
    return replace(hmm, **parts)._map_logits(
        lambda x: np.asarray(x)[order], lambda x: np.asarray(x)[np.ix_(order, order)]
    )


def off_zero(hmm: HMM, initial: float, transition: float) -> HMM:
    """`hmm` with no probability of its chain below the given share of the largest in its row."""

    def floor(least: float) -> Callable:
        return lambda x: np.maximum(x := np.asarray(x), x.max(-1, keepdims=True) + np.log(least))

    return hmm._map_logits(floor(initial), floor(transition))


def _order(hmm: HMM) -> Int[np.ndarray, " K"]:
    """By the emission's keys. Where states share those, its other parameters decide."""
    size, leaves = hmm.num_states, jax.tree.leaves(hmm.emission)
    others = [np.reshape(np.asarray(x), (size, -1)) for x in leaves if np.shape(x)[:1] == (size,)]
    return np.lexsort(np.hstack([hmm.emission.sort_keys(), *(x[:, :8] for x in others)]).T[::-1])


def _spans(longest: int, between: int) -> Iterator[int]:
    """Single steps, and `between` them so many spans, of all scales up to `longest`."""
    count = min(max(round(np.log(max(longest, 1)) / np.log(3)), 1), 6)
    scales = itertools.cycle(
        np.geomspace(max(longest, 1), 1, count + 1)[-2::-1].astype(int).tolist()
    )
    while True:
        yield from (1, *itertools.islice(scales, between))


def _drawn_in(values: np.ndarray) -> tuple[np.ndarray, Bool[np.ndarray, " N"]]:
    """`values` with a logarithmic scale for distant ones, and the rows that are wildly distant."""
    sample = values[:: len(values) // SAMPLE + 1]
    centre = column_medians(sample, 0)[None]
    deviations = abs(sample - centre)
    typical = column_medians(np.where(deviations > 0, deviations, np.nan), 1)[None]
    distance = (values - centre) / (_FAR * typical)
    far = abs(distance) > 1
    wild = np.count_nonzero(abs(distance) > _FAR, 1) > 0
    distance[far] = np.sign(distance[far]) * (1 + np.log(abs(distance[far])))
    return distance, wild


def _features(
    template: AbstractEmission, embedded: np.ndarray, data: dict[str, np.ndarray]
) -> tuple[np.ndarray, ...]:
    """Coordinates that show a state's level, and others that show its spread."""
    level = _standardise(embedded)
    if template.reads_inputs and "inputs" in data:
        inputs = _standardise(data["inputs"])
        slopes = np.linalg.lstsq(inputs.T @ inputs, inputs.T @ level)[0]
        residual = _standardise(level - inputs @ slopes)
        # The products with the inputs show states that differ in their slopes.
        products = residual[:, :4, None] * inputs[:, None, :8]
        return np.hstack([level, residual]), _standardise(
            np.hstack([abs(residual), *products.swapaxes(0, 1)])
        )
    return level, _standardise(abs(level))


def _standardise(values: np.ndarray) -> np.ndarray:
    # Transposed, since NumPy is slow along the long axis of a narrow array.
    columns = np.array(values.T, np.float64, order="C")
    missing = np.isnan(columns)
    columns[missing] = 0
    count = np.maximum(columns.shape[1] - missing.sum(1, keepdims=True), 1)
    columns -= columns.sum(1, keepdims=True) / count
    columns[missing] = 0
    spread = np.sqrt(np.einsum("dt,dt->d", columns, columns)[:, None] / count)
    return (columns / np.where(spread > 0, spread, 1)).T


def _cluster(
    points: np.ndarray, labels: np.ndarray, size: int, rng: np.random.Generator, careful: bool
) -> Int[np.ndarray, " N"]:
    """k-means++. Unless `careful` it stops at the seeds, which keeps the starts diverse."""
    some = points[: max(_CLUSTERED, 8 * size)] if not careful else points
    known = {k: points[labels == k].mean(0) for k in np.unique(labels[labels >= 0])}
    centres = np.zeros((size, points.shape[1]))
    gaps = np.full(len(some), np.inf)
    for k in sorted(range(size), key=lambda k: k not in known):
        if k in known:
            options = known[k][None]
        else:
            chances = np.cumsum(gaps if 0 < gaps.max() < np.inf else np.ones(len(some)))
            options = some[np.searchsorted(chances, chances[-1] * rng.random(4 if careful else 1))]
        after = np.minimum(gaps, _distances(options, some))
        choice = np.argmin(after.sum(1))
        centres[k], gaps = options[choice], after[choice]
    for _ in range(1 + _LLOYD_STEPS * careful):
        nearest = np.where(labels >= 0, labels, np.argmin(_distances(centres, points), 0))
        members = (nearest == np.arange(size)[:, None]).astype(float)
        counts = members.sum(1, keepdims=True)
        centres = np.where(counts > 0, members @ points / np.maximum(counts, 1), centres)
    return nearest  # pyright: ignore[reportPossiblyUnbound]


def _distances(centres: np.ndarray, points: np.ndarray) -> Float[np.ndarray, "K N"]:
    squares = np.einsum("ke,ke->k", centres, centres)[:, None] + np.einsum(
        "ne,ne->n", points, points
    )
    return np.maximum(squares - 2 * centres @ points.T, 0)


def _estimate(
    emission: AbstractEmission,
    key: UInt32[Array, "2"],
    y: Block,
    weights: Weights,
    inputs: Inputs,
    frozen: frozenset[str],
    floor: Float[Array, " D"],
) -> AbstractEmission:
    """The emission that fits weighted data. M-steps are repeated, since some only refine."""
    arrays, rest = eqx.partition(emission, eqx.is_array)
    key = jax.random.wrap_key_data(key, impl="threefry2x32")

    def refine(_: Array, arrays: AbstractEmission) -> AbstractEmission:
        emission = eqx.combine(arrays, rest)
        statistics = emission.with_floor(emission.seeded(key, y, weights, inputs), floor)
        new = emission.m_step(statistics, frozen)
        return eqx.filter(holding(frozen, emission, new), eqx.is_array)

    return jax.lax.fori_loop(0, _M_STEPS, refine, arrays)
