"""What tells one run from another: its arrays, its structure, and the programs of its functions."""

import hashlib
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, subjaxprs
from jaxtyping import PyTree

from jaxhmm.runtime import mapped
from jaxhmm.version import __version__


def fingerprint(run: PyTree) -> bytes:
    """A hash of `run`, with its classes and static fields, that is the same in every process.

    A function counts only by its name. To cover what it does, put its `program` in `run`.
    """
    leaves, structure = jax.tree.flatten(run)
    digest = hashlib.sha256(_text((__version__, jax.__version__, structure)))
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            digest.update(_text(leaf.dtype))
            leaf = jax.random.key_data(leaf)
        if not isinstance(leaf, jax.Array | np.ndarray):
            digest.update(_text(leaf))
            continue
        array = np.atleast_1d(np.asanyarray(leaf))
        digest.update(_text((array.dtype, array.shape)))
        for rows in mapped.blocks(array):
            digest.update(array[rows].tobytes())
    return digest.digest()


def program(function: Callable, *arguments: PyTree) -> str:
    """The text of the traced `function`, and a hash of the values that it closes over."""
    arrays, rest = eqx.partition(arguments, eqx.is_array)

    def run(arrays: PyTree) -> list[Any]:
        return jax.tree.leaves(eqx.filter(function(*eqx.combine(arrays, rest)), eqx.is_array))

    traced = jax.jit(run).trace(arrays)
    text = traced.lower().as_text() + fingerprint(list(_constants(traced.jaxpr))).hex()
    # What a call back to Python returns is not in the text, so no two such runs are the same.
    return uuid.uuid4().hex if re.search(r"python_\w+_callback\(.*-> \(?tensor", text) else text


def _constants(jaxpr: Any) -> Iterator[Any]:
    """The values in a jaxpr. From JAX 0.12 the large ones are left out of the program's text."""
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    literals = [atom.val for atom in atoms if isinstance(atom, Literal)]
    for value in *getattr(jaxpr, "consts", ()), *literals:
        yield value if isinstance(value, jax.Array) else np.asarray(value)
    for inner in subjaxprs(jaxpr):
        yield from _constants(inner)


def _text(value: Any) -> bytes:
    # An address differs from one process to the next.
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)).encode()
