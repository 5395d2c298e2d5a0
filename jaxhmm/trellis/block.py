"""One block of steps, and what can be read from it. Nothing is computed until it is asked for."""

from dataclasses import dataclass
from functools import cached_property

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8

from jaxhmm.core.linalg import einsum
from jaxhmm.core.logspace import finite_or_zero
from jaxhmm.trellis import reductions
from jaxhmm.trellis.arithmetic import AbstractArithmetic, Logs, Scaled, offset
from jaxhmm.trellis.problem import BLANK, END, ENTRY, FIRST, AbstractScores, Columns

LIFT = 30.0


def lift(log_matrix: Float[Array, "K K"]) -> Float[Array, "K K"]:
    """What to add to the logarithms of very rare moves, so that their counts do not underflow."""
    return jnp.where(log_matrix < np.log(jnp.finfo(log_matrix.dtype).tiny) + LIFT, LIFT, 0)


class Sparse(eqx.Module):
    """A number for each of the sparse `Moves`. It stays sparse until the blocks have been added."""

    values: Float[Array, "W K"]
    sources: bytes = eqx.field(static=True)

    def to_dense(self) -> Float[Array, "K K"]:
        size = self.values.shape[1]
        sources = np.frombuffer(self.sources, np.intp).reshape(-1, size)
        dense = jnp.zeros((size, size), self.values.dtype)
        return dense.at[sources, np.arange(size)[None]].set(self.values)


@dataclass(frozen=True)
class Block:
    """The data of T steps, in an order that only the layout knows, and their scores."""

    model: AbstractScores
    columns: Columns
    marks: UInt8[Array, " T"]

    def marked(self, bits: int) -> Bool[Array, " T"]:
        return self.marks & bits != 0

    def pick(self, bit: int, *arrays: Array) -> list[Array]:
        """Each array's column for the one step with this mark, and whether this block holds it."""
        size = len(self.marks)
        index = jnp.min(jnp.where(self.marked(bit), jnp.arange(size), size))
        return [*(jax.lax.dynamic_slice_in_dim(x, index, 1, -1) for x in arrays), index < size]

    @cached_property
    def log_weights(self) -> tuple[Float[Array, "K T"], Float[Array, " T"]]:
        """The log-likelihoods less the largest of each step, and that largest."""
        scores = self.model.log_likelihoods(self.columns)
        chex.assert_shape(scores, (self.model.num_states, len(self.marks)))
        scores = reductions.stored(jnp.where(self.marked(BLANK)[None], 0, scores))
        top = offset(scores)
        return scores - top[None], top


@dataclass(frozen=True)
class Filter:
    """A block after the forward sweep. `messages` are the predicted laws, in `arithmetic`."""

    block: Block
    arithmetic: AbstractArithmetic
    weights: Float[Array, "K T"]
    messages: Float[Array, "K T"]
    totals: Float[Array, " T"]

    @property
    def log_increments(self) -> Float[Array, " T"]:
        """log p(y_t | y_0, ..., y_{t-1})."""
        terms = self.arithmetic.to_log(self.totals) + self.block.log_weights[1]
        return jnp.where(self.block.marked(BLANK), 0, terms)

    @property
    def log_probs(self) -> Float[Array, "K T"]:
        """The log filter. It is exact where the filter itself would underflow."""
        weights = self.block.log_weights[0] if isinstance(self.arithmetic, Scaled) else self.weights
        joint = self.arithmetic.to_log(self.messages) + weights
        return joint - finite_or_zero(self.arithmetic.to_log(self.totals))[None]

    @property
    def handed_on(self) -> Float[Array, " K"]:
        """The log filter at the last step of all, or zeros if another block holds that."""
        log_probs, here = self.block.pick(END, self.log_probs)
        return jnp.where(here, log_probs[:, 0], 0)

    @property
    def predicted(self) -> Float[Array, "K T"]:
        """P(x_t = k | y_0, ..., y_{t-1})."""
        return self.messages if isinstance(self.arithmetic, Scaled) else jnp.exp(self.messages)

    @property
    def probs(self) -> Float[Array, "K T"]:
        """P(x_t = k | y_0, ..., y_t)."""
        scaled = isinstance(self.arithmetic, Scaled)
        return self.law if scaled else Logs().probabilities(self.log_probs)

    @cached_property
    def law(self) -> Float[Array, "K T"]:
        """The filter, in `arithmetic`."""
        if isinstance(self.arithmetic, Scaled):
            return self.messages * self.weights / self.totals[None]
        return self.log_probs


@dataclass(frozen=True)
class Posterior:
    """A block after both sweeps. All that it gives is zero at blank steps.

    `backward` holds the backward messages, and `edge` the filter just before the block, both in
    `arithmetic`. `weights` are the sequences' weights at each step.
    """

    filter: Filter
    arithmetic: Scaled | Logs
    backward: Float[Array, "K T"]
    edge: Float[Array, "K L"]
    weights: Float[Array, " T"]

    @property
    def block(self) -> Block:
        return self.filter.block

    @cached_property
    def probs(self) -> Float[Array, "K T"]:
        """P(x_t = k | y)."""
        if isinstance(self.arithmetic, Scaled):
            probs = self.filter.messages * self._ratios
        else:
            probs = self.arithmetic.probabilities(self.filter.law + self.backward)
        return probs * self._weights(BLANK)

    @property
    def check(self) -> Float[Array, ""]:
        """NaN if the backward sweep or the product of the two has underflowed."""
        # As a product, since XLA would recompute the totals inside a reduction, and slowly.
        return einsum("t,t->", self._total, self._total)

    @property
    def log_backward(self) -> Float[Array, "K T"]:
        """log p(y_{t+1}, ... | x_t = k) − log p(y_{t+1}, ... | y_0, ..., y_t)."""
        backward = self.arithmetic.to_log(self.backward)
        total = Logs().add(self.filter.log_probs + backward)
        return backward - finite_or_zero(total)[None]

    @property
    def handed_back(self) -> Float[Array, " K"]:
        """The log backward message of the entry step, or zeros if another block holds that."""
        backward, here = self.block.pick(ENTRY, self.backward)
        backward = self.arithmetic.to_log(backward[:, 0])
        return jnp.where(here, backward - finite_or_zero(jnp.max(backward)), 0)

    def first_counts(self) -> Float[Array, " K"]:
        """The sum of the laws of the sequences' first states."""
        return einsum("kt,t->k", self.probs, self.block.marked(FIRST).astype(self.probs.dtype))

    def pair_probs(self) -> Float[Array, "K K T"]:
        """P(x_{t-1} = i, x_t = j | y), and zero at first steps."""
        moves = self.block.model.log_transition(self.block.columns)
        moves = self.arithmetic.from_log(moves if moves.ndim == 3 else moves[..., None])
        times = self.arithmetic.times
        pairs = times(times(self._before[:, None], moves), self._arrivals[None])
        pairs = pairs if isinstance(self.arithmetic, Scaled) else jnp.exp(pairs)
        return pairs * self._weights(FIRST | BLANK)[None]

    def pair_counts(self, lifted: bool = False) -> Float[Array, "K K"] | Sparse:
        """The sum of `pair_probs` for a constant transition, if `lifted` times exp(`lift`)."""
        model, weights = self.block.model, self._weights(FIRST | BLANK)
        log_matrix = model.log_transition({})
        log_matrix = log_matrix + lift(log_matrix) if lifted else log_matrix
        if isinstance(self.arithmetic, Scaled):
            sums = einsum("it,jt->ij", self._before, self._arrivals * weights)
            return jnp.exp(log_matrix) * sums
        moves = self.arithmetic.moves(log_matrix, model.support)
        before, arrivals = self._before, self._arrivals

        def row(move: tuple[Array, Array]) -> Float[Array, " K"]:
            weight, source = move
            return jnp.sum(jnp.exp(before[source] + weight[:, None] + arrivals) * weights, 1)

        sources = jnp.arange(len(log_matrix))[:, None] if moves.sources is None else moves.sources
        counts = jax.lax.map(row, (moves.weights, sources))
        return counts if moves.sources is None else Sparse(counts, moves.sources.tobytes())

    def _weights(self, zero_at: int) -> Float[Array, "1 T"]:
        return jnp.where(self.block.marked(zero_at), 0, self.weights)[None]

    @cached_property
    def _before(self) -> Float[Array, "K T"]:
        return jnp.concatenate([self.edge, self.filter.law[:, : -self.edge.shape[1]]], 1)

    @cached_property
    def _future(self) -> Float[Array, "K T"]:
        return self.arithmetic.times(self.filter.weights, self.backward)

    @cached_property
    def _total(self) -> Float[Array, " T"]:
        return self.arithmetic.add(self.arithmetic.times(self.filter.messages, self._future))

    @cached_property
    def _ratios(self) -> Float[Array, "K T"]:
        """The smoothed law over the predicted one."""
        if isinstance(self.arithmetic, Scaled):
            return self._future / self._total[None]
        return self._future - finite_or_zero(self._total)[None]

    @cached_property
    def _arrivals(self) -> Float[Array, "K T"]:
        """`_ratios`, but zero at first steps, where the predicted law is not a move's."""
        zero = 0 if isinstance(self.arithmetic, Scaled) else -jnp.inf
        return jnp.where(self.block.marked(FIRST)[None], zero, self._ratios)
