"""Hamiltonian Monte Carlo on blocks of time: the default sampler."""

import math
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.iterate import Count, Scalar
from jaxhmm.core.linalg import einsum
from jaxhmm.core.records import replace
from jaxhmm.statespace.algebra.matrices import Path, Stack, where_rows
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.sampling.base import AbstractSampler, Survey, require_count
from jaxhmm.statespace.sampling.blocks import Blocks
from jaxhmm.statespace.sampling.metric import Metric, correlation_length
from jaxhmm.statespace.sampling.noise import Noise

# The length of a trajectory. On a normal law π/2 gives an independent draw; a little more makes up
# for rejections and frozen rows, without slowing the second moments.
_ANGLE = 1.9
# High, since a leapfrog step costs little beside the factorisation and the Metropolis test.
_ACCEPTANCE = 0.92
_FIRST_LEAPFROGS, _MOST_LEAPFROGS = 4, 64
# A block's length in correlation lengths, and in rows where those cannot be measured.
_BLOCK_SPAN, _TRACED_BLOCK = 4, 128


class Adaptation(NamedTuple):
    """Averages over recent draws. They define the normal law that the moves follow exactly.

    Its gradient is `slope` at the path `anchor`, and its Hessian has the parts in `curvature`.
    """

    anchor: Path
    slope: Path
    curvature: dict[str, Stack]
    log_step: Float[Array, "T #d"]


class BlockHMC(AbstractSampler):
    """Metropolis-adjusted Hamiltonian moves on blocks of time, preconditioned by the Hessian.

    Each iteration freezes one row in every `block_length`, at a new offset. The blocks between
    are then independent, as are separable coordinates, and each accepts or rejects on its own:
    acceptance does not fall as n grows. A move follows a normal approximation exactly and takes
    leapfrog steps only for the remainder. Burn-in tunes that approximation and each block's step.
    An iteration costs a factorisation, and a gradient and a banded solve for each leapfrog step.

    Args:
        block_length: by default, a few of the posterior's longest correlation lengths.
        num_leapfrogs: by default tuned during burn-in, to at most 64.

    Raises:
        ValueError: unless `block_length` is at least 2 and `num_leapfrogs` at least 1.

    A step reads a block and a frozen row on each side:

    >>> BlockHMC(block_length=32).reach
    33
    """

    block_length: int | None = eqx.field(static=True)
    num_leapfrogs: int | None = eqx.field(static=True)
    _leapfrogs: Count = eqx.field(repr=False)
    _uncut: bool = eqx.field(static=True, repr=False)
    adjusted: ClassVar[bool] = True
    copies: ClassVar[int] = 5

    def __init__(self, block_length: int | None = None, num_leapfrogs: int | None = None) -> None:
        settings = (("block_length", block_length, 2), ("num_leapfrogs", num_leapfrogs, 1))
        for name, value, least in settings:
            if value is not None:
                require_count(value, name, least)
        self.block_length, self.num_leapfrogs, self._uncut = block_length, num_leapfrogs, False
        self._leapfrogs = np.asarray(num_leapfrogs or _FIRST_LEAPFROGS, np.int32)

    @property
    def reach(self) -> int:
        return (self.block_length or _TRACED_BLOCK) + 1

    def prepared(self, survey: Survey) -> Self:
        length = self.block_length
        if length is None:
            rows = _BLOCK_SPAN * survey.largest(_memory, None) if survey.readable else _TRACED_BLOCK
            length = 1 << math.ceil(math.log2(min(max(rows, 16), 8 * survey.longest)))
        # Where the whole path moves as one, a single frozen row would pin it.
        uncut = length > survey.steps or (not self.block_length and 2 * length >= survey.steps)
        whole = 1 << (survey.steps - 1).bit_length()
        return replace(self, block_length=whole if uncut else length, _uncut=uncut)

    def init(self, window: WindowEnergy, mode: Path) -> Adaptation:
        log_step = jnp.zeros((len(mode), mode.shape[1] if window.separable else 1), mode.dtype)
        return _measure(window, mode, log_step)

    def demand(self, window: WindowEnergy, adaptation: Adaptation) -> Float[Array, ""]:
        # The fourth power leans towards the hardest blocks.
        wanted = jnp.minimum(_ANGLE * jnp.exp(-adaptation.log_step), _MOST_LEAPFROGS)
        return jnp.sum(where_rows(window.core, wanted**4)) / wanted.shape[1]

    def retuned(self, demand: Scalar) -> Self:
        if self.num_leapfrogs is not None:
            return self
        # Rounded up, since with too few steps a trajectory falls short.
        return replace(self, _leapfrogs=(demand**0.25 + 0.95).astype(np.int32))

    def step(
        self,
        window: WindowEnergy,
        x: Path,
        adaptation: Adaptation,
        noise: Noise,
        rate: Float[Array, ""],
    ) -> tuple[Path, Adaptation, Float[Array, "T #d"]]:
        x, chance = self.move(window, x, adaptation, noise, rate > 0)

        def adapt() -> Adaptation:
            latest = _measure(window, x, adaptation.log_step + 4 * (chance - _ACCEPTANCE))
            new = jax.tree.map(lambda old, now: old + rate * (now - old), adaptation, latest)
            return new._replace(log_step=jnp.minimum(new.log_step, math.log(_ANGLE)))

        return x, jax.lax.cond(rate > 0, adapt, lambda: adaptation), chance

    def move(
        self,
        window: WindowEnergy,
        x: Path,
        adaptation: Adaptation,
        noise: Noise,
        adapting: Array | bool,
    ) -> tuple[Path, Float[Array, "T #d"]]:
        # The next path, and the chance that each row's block had of accepting.
        blocks = Blocks.at(
            window.times, None if self._uncut else self.block_length, noise.iteration
        )
        moving, block_noise = window.free & blocks.inner(), noise.at(blocks.names)
        columns = adaptation.log_step.shape[1]

        sizes = jnp.maximum(blocks.total(window.free[:, None].astype(x.dtype)), 1)
        step = jnp.exp(blocks.total(where_rows(window.free, adaptation.log_step)) / sizes)
        # While it adapts, a block tries its own step, even if the others need more leapfrogs.
        most = jnp.asarray(self._leapfrogs, x.dtype)
        counts = jnp.where(adapting, jnp.clip(jnp.round(_ANGLE / step), 1, most), most)
        step = jnp.where(adapting, step, jnp.minimum(step, _ANGLE / most))
        step *= 0.75 + block_noise.uniform(columns, 1) / 2

        reference = window.curvature(x)._replace(**adaptation.curvature)
        pull = adaptation.slope + reference.times(x - adaptation.anchor)
        momentum = where_rows(moving, noise.normal(x.shape[1]))
        metric = Metric.of(reference, blocks)
        steps = _Steps(step, counts, self._leapfrogs)
        proposal, kinetic = _trajectory(window, metric, x, pull, momentum, steps)

        # Term by term: the difference of two long sums would be all rounding in float32.
        change = blocks.total(window.terms(proposal) - window.terms(x))
        change += kinetic if window.separable else jnp.sum(kinetic, 1, keepdims=True)
        chance = jnp.where(jnp.isfinite(change), jnp.exp(-jnp.maximum(change, 0)), 0)
        accepted = blocks.spread(block_noise.uniform(columns, 2) <= chance) & moving[:, None]
        return jnp.where(accepted, proposal, x), blocks.spread(chance)


class _Steps(NamedTuple):
    """Each block's leapfrog steps, and the most that any block takes."""

    size: Float[Array, "B #d"]
    count: Float[Array, "B #d"]
    most: Count


def _trajectory(
    window: WindowEnergy, metric: Metric, x: Path, pull: Path, momentum: Path, steps: _Steps
) -> tuple[Path, Float[Array, "B d"]]:
    """The proposal, and each block's gain in kinetic energy.

    In whitened coordinates the reference law, whose gradient at x is `pull`, is standard normal,
    and its flow is a rotation. Each leapfrog step is half a rotation, a kick from the remainder,
    and half a rotation.
    """
    start, first = metric.whiten(pull), metric.blocks.cut(momentum)
    moves = (jnp.cos(steps.size / 2), 1), (jnp.sin(steps.size / 2), 0), (steps.size, 0)

    def leapfrog(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (z, p), going = state, (index < steps.count)[None]
        cos, sin, size = (jnp.where(going, part[None], rest) for part, rest in moves)
        z, p = cos * z + sin * p, cos * p - sin * z
        moved = metric.blocks.stored(x + metric.colour(z - start))
        p -= size * (metric.whiten(window.gradient(moved)) - z)
        return cos * z + sin * p, cos * p - sin * z

    z, last = jax.lax.fori_loop(0, steps.most, leapfrog, (start, first))
    # As a product, since XLA's own sum over a leading axis is ten times slower on the CPU.
    terms = ((last - first) * (last + first) / 2).reshape(len(z), -1)
    gain = einsum("l,lk->k", jnp.ones(len(z)), terms).reshape(z.shape[1:])
    return x + metric.colour(z - start), gain


def _measure(window: WindowEnergy, x: Path, log_step: Float[Array, "T #d"]) -> Adaptation:
    curvature = window.curvature(x)
    varying = ("own",) if window.prior.gaussian else ("own", "transition", "precision")
    parts = {name: getattr(curvature, name) for name in varying}
    parts = {
        name: jnp.broadcast_to(part, (len(x), *part.shape[1:])) for name, part in parts.items()
    }
    return Adaptation(x, window.gradient(x), parts, log_step)


def _memory(window: WindowEnergy, mode: Path, args: None) -> Float[Array, ""]:
    return correlation_length(window, window.curvature(mode))
