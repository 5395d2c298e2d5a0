"""Parameters that only continuous-state models need."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, PyTree

from jaxhmm.core.checks import finite_array
from jaxhmm.core.linalg import einsum
from jaxhmm.core.parameters import AbstractParameter, Covariance, Positive
from jaxhmm.core.types import Numbers
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace, to_device
from jaxhmm.runtime.programs import compiled_for
from jaxhmm.statespace.algebra.matrices import gram_sum, product

FOREVER = 2**30


def square(value: Numbers, name: str) -> AnyArray:
    """A scalar, a diagonal or a square matrix."""
    value = finite_array(value, name)
    if value.ndim > 2 or 0 in value.shape or len(set(value.shape)) > 1:
        raise ValueError(
            f"{name} must be a scalar, a diagonal of shape (d,) or a matrix of shape (d, d), but "
            f"has shape {value.shape}."
        )
    return value


def variances(value: Numbers, name: str) -> Positive | Covariance:
    """A scalar, diagonal or full covariance."""
    value = square(value, name)
    return (Covariance if value.ndim == 2 else Positive)(value, name)


def common_dim(**parts: object) -> int | None:
    """The length of the first axis of all the parts that have one."""
    shapes = {name: getattr(part, "shape", ()) for name, part in parts.items()}
    dims = {name: shape[0] for name, shape in shapes.items() if shape}
    if len(set(dims.values())) > 1:
        sizes = ", ".join(f"{name} has {dim}" for name, dim in dims.items())
        raise ValueError(f"The parts must agree on the number of states, but {sizes}.")
    return next(iter(dims.values()), None)


class Stable(AbstractParameter):
    """Transitions of spectral radius below one.

    They are stored as B = sinh(raw) with A = B C⁻¹ and CCᵀ = I + BBᵀ, which covers each stable
    matrix once, since CCᵀ is its stationary covariance under unit noise. Scalars are tanh(raw).
    """

    raw: Array

    def __init__(self, value: Numbers, name: str) -> None:
        value = square(value, name)
        xp = namespace(value)
        if not is_traced(value):
            rounded = np.asarray(value, to_device(value).dtype)
            radius = np.max(np.abs(np.linalg.eigvals(rounded) if value.ndim == 2 else rounded))
            if radius >= 1:
                raise ValueError(
                    f"{name} has spectral radius {radius:.6g}, so there is no stationary start. "
                    "Give initial_covariance (inf for a flat start), or use dynamics.RandomWalk."
                )
        if value.ndim < 2:
            self.raw = to_device(xp.arctanh(value))
            return
        if is_traced(value):
            _, stationary = gram_sum(jnp.asarray(value), jnp.ones(len(value)), FOREVER)
            factor = einsum("ij,jk->ik", value, jnp.linalg.cholesky(stationary))
        else:
            stationary = scipy.linalg.solve_discrete_lyapunov(value, np.eye(len(value)))
            factor = value @ np.linalg.cholesky(stationary)
        self.raw = to_device(xp.arcsinh(factor))

    @property
    def value(self) -> Array:
        return compiled_for(_stable, self.raw.size)(self.raw)


def _stable(raw: Array) -> Array:
    if raw.ndim < 2:
        # XLA's tanh is several units of rounding out, and that matters in 1 - a.
        size = jnp.where(raw < 0, -raw, raw)
        near_one = jnp.sign(raw) * (1 - 2 * jax.nn.sigmoid(-2 * size))
        return jnp.where(size > 0.5, near_one, jnp.tanh(raw))
    factor = jnp.sinh(raw)
    return einsum("ij,jk->ik", factor, _inverse_root(factor))


@jax.custom_jvp
def _inverse_root(factor: Array) -> Array:
    """C⁻¹. A QR factorisation finds it without squaring B, which would lose half of the digits."""
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    orthogonal, upper = jnp.linalg.qr(jnp.vstack([identity, factor.T]))
    return (orthogonal[: len(factor)] * jnp.sign(jnp.diagonal(upper))[None]).T


@_inverse_root.defjvp
def _inverse_root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Cholesky's derivative, written out because that of QR multiplies at the default precision."""
    inverse = _inverse_root(*primals)
    half = product(product(inverse, *tangents), product(inverse, *primals).T)
    change = half + half.T
    return inverse, -product(jnp.tril(change) - jnp.diag(jnp.diagonal(change)) / 2, inverse)


class Known(eqx.Module):
    """Numbers that are part of a model's structure, out of any optimiser's reach."""

    data: bytes = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, value: AnyArray, name: str) -> None:
        if is_traced(value):
            raise ValueError(
                f"{name} cannot be traced: build the model outside the transformation."
            )
        self.data, self.shape = np.asarray(value, np.float64).tobytes(), value.shape

    @property
    def value(self) -> np.ndarray:
        return np.frombuffer(self.data).reshape(self.shape)


class Function(eqx.Module):
    """A user's function or equinox module, with only its float arrays as leaves."""

    arrays: tuple[Array | None, ...]
    others: tuple[object, ...] = eqx.field(static=True)
    structure: PyTree = eqx.field(static=True)

    def __init__(self, function: Callable, name: str) -> None:
        if not callable(function):
            raise ValueError(f"{name} must be a function or a module, not {function!r}.")
        leaves, self.structure = jax.tree.flatten(function)
        self.arrays = tuple(leaf if eqx.is_inexact_array(leaf) else None for leaf in leaves)
        self.others = tuple(_static(leaf, name) for leaf in leaves)

    @property
    def value(self) -> Callable:
        pairs = zip(self.arrays, self.others, strict=True)
        leaves = [_restore(other) if array is None else array for array, other in pairs]
        return jax.tree.unflatten(self.structure, leaves)


def _static(leaf: PyTree, name: str) -> object:
    if eqx.is_inexact_array(leaf):
        return None
    return (Known(leaf, name), leaf.dtype) if eqx.is_array(leaf) else leaf


def _restore(other: object) -> object:
    return other[0].value.astype(other[1]) if isinstance(other, tuple) else other
