"""Linear maps with a transpose of their own, so that one derivative rule serves both modes.

JAX finds reverse mode by transposing a `custom_jvp` rule, and cannot transpose a `while_loop`. Its
`custom_vjp` has no forward mode, and its `linear_call` cannot be mapped.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from jaxhmm.runtime.settings import with_settings

Arrays = list[Array]


class LinearMap(NamedTuple):
    """Three functions of a fixed pytree and a second one, in which `None` stands for zeros.

    Attributes:
        apply: the map.
        transpose: its transpose.
        differentiable: the map again, in a form that JAX can differentiate in any way.
    """

    apply: Callable[[PyTree, PyTree], PyTree]
    transpose: Callable[[PyTree, PyTree], PyTree]
    differentiable: Callable[[PyTree, PyTree], PyTree]


def apply_linear(linear: LinearMap, fixed: PyTree, argument: PyTree, like: PyTree) -> PyTree:
    """`linear.apply(fixed, argument)`, whose result has the form of `like`."""
    arrays, static = eqx.partition(fixed, eqx.is_array)
    (held, held_form), (moved, moved_form) = map(jax.tree.flatten, (arrays, argument))
    zeros, result_form = jax.tree.flatten(jax.tree.map(jnp.zeros_like, like))

    def on_leaves(function: Callable, given: PyTree, found: PyTree) -> Callable:
        def call(held: Arrays, leaves: list) -> list:
            fixed = eqx.combine(held_form.unflatten(held), static)
            return found.flatten_up_to(function(fixed, given.unflatten(leaves)))

        # JAX may call it later, when the settings have changed.
        return with_settings(call)

    flat = LinearMap(
        on_leaves(linear.apply, moved_form, result_form),
        on_leaves(linear.transpose, result_form, moved_form),
        on_leaves(linear.differentiable, moved_form, result_form),
    )
    return result_form.unflatten(_bind(flat, zeros, held, moved))


# Its operands are arrays like the results, then the fixed arrays, and then the argument.
_primitive = Primitive("jaxhmm_linear")
_primitive.multiple_results = True
Cuts = tuple[int, int]


def _bind(linear: LinearMap, like: Arrays, held: Arrays, moved: Arrays) -> Arrays:
    cuts = len(like), len(like) + len(held)
    return _primitive.bind(*like, *held, *moved, linear=linear, cuts=cuts)


def _split(operands: Sequence, cuts: Cuts) -> tuple[list, list, list]:
    return list(operands[: cuts[0]]), list(operands[cuts[0] : cuts[1]]), list(operands[cuts[1] :])


def _with_zeros(results: list, like: Arrays) -> Arrays:
    return [jnp.zeros_like(y) if x is None else x for x, y in zip(results, like, strict=True)]


def _without_zeros(tangents: Sequence) -> list:
    return [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]


def _evaluate(*operands: Array, linear: LinearMap, cuts: Cuts) -> Arrays:
    like, held, moved = _split(operands, cuts)
    return _with_zeros(linear.apply(held, moved), like)


def _shapes(*operands: object, linear: LinearMap, cuts: Cuts) -> list:
    return _split(operands, cuts)[0]


def _jvp(primals: tuple, tangents: tuple, *, linear: LinearMap, cuts: Cuts) -> tuple:
    (like, *point), (_, *direction) = _split(primals, cuts), _split(_without_zeros(tangents), cuts)
    results, changes = eqx.filter_jvp(linear.differentiable, tuple(point), tuple(direction))
    return _with_zeros(results, like), _with_zeros(changes, like)


def _transpose(cotangents: list, *operands: Array, linear: LinearMap, cuts: Cuts) -> list:
    _, held, moved = _split(operands, cuts)
    pairs = zip(linear.transpose(held, _without_zeros(cotangents)), moved, strict=True)
    return [None] * cuts[1] + [x if ad.is_undefined_primal(old) else None for x, old in pairs]


def _mapped(operands: tuple, axes: tuple, *, linear: LinearMap, cuts: Cuts) -> tuple:
    """Every argument and result is mapped, so that the transpose has nothing to add up."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)

    def in_front(x: Array, axis: int | None) -> Array:
        return jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)

    like, held, moved = zip(_split(operands, cuts), _split(axes, cuts), strict=True)
    mapped = LinearMap(*(jax.vmap(one, (held[1], 0), axis_size=size) for one in linear))
    results = _bind(mapped, list(map(in_front, *like)), held[0], list(map(in_front, *moved)))
    return results, [0] * len(results)


_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_shapes)
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _mapped
