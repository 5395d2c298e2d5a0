"""The file: a NumPy .npz archive of named arrays, with a JSON header and no pickle."""

import json
import os
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxhmm.runtime.files import atomic_write
from jaxhmm.storage.descriptions import Arrays, build, describe

_FORMAT, _VERSION, _HEADER = "jaxhmm", 1, "header.json"
# What zipfile, NumPy and json raise on bytes that are not theirs.
UNREADABLE = (
    zipfile.BadZipFile,
    tokenize.TokenError,
    EOFError,
    LookupError,
    MemoryError,
    OSError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    SystemError,
    TypeError,
    UnicodeError,
)


def save(model: PyTree, path: str | os.PathLike, *, metadata: dict | None = None) -> None:
    """Writes a model to `path`. The file appears whole or not at all.

    `numpy.load` reads it too: its arrays have names like "model.emission.rate", and natural units.

    Args:
        model: a chain, an HMM, a state-space model or a part of one. Of your own parts, only the
            arrays are saved.
        path: the file to write. No suffix is added.
        metadata: a dictionary that JSON can hold, for `jaxhmm.storage.load_metadata`.

    Raises:
        ValueError: if `model` is not a valid model or part, `path` is not a path, or JSON cannot
            hold `metadata`.
        OSError: if the file cannot be written.

    >>> import tempfile, jaxhmm as jh
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(jh.emissions.Normal([0.0, 4.0], 1.0), f"{folder}/normal.npz")
    ...     with np.load(f"{folder}/normal.npz") as arrays:
    ...         print(arrays["model.mean"])
    [0. 4.]
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path is a {type(path).__name__}. The call is save(model, path).")
    with atomic_write(path) as file:
        write_model(model, file, metadata)


def write_model(model: PyTree, file: BinaryIO, metadata: dict | None) -> None:
    arrays: Arrays = {}
    # In float32 a logit of -200 would read back as probability 0, and be lost.
    with jax.enable_x64(True):
        description = describe(jax.tree.map(_widen, model), "model", arrays)
    own = type(model).__module__.partition(".")[0] != "jaxhmm" and isinstance(model, eqx.Module)
    if not (own or (isinstance(description, dict) and "type" in description)):
        raise ValueError(
            f"model is a {type(model).__name__}, and not a model. To save a fit, pass fit.model."
        )
    build(description, "model", arrays, model)  # Better to fail now than when it is loaded.
    header = {"format": _FORMAT, "version": _VERSION, "model": description}
    try:
        text = json.dumps(header | {"metadata": {**(metadata or {})}}, indent=1)
    except (TypeError, ValueError) as error:
        raise ValueError(f"metadata must be a dictionary that JSON can hold: {error}.") from None
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), text)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load(path: str | os.PathLike, *, like: PyTree = None) -> PyTree:
    """Reads a model that `save` wrote, in JAX's present precision. It runs no code from the file.

    Args:
        path: the file to read.
        like: for a model with your own parts, such as a network or a family, a model of the same
            form. It supplies the code, and the file supplies the numbers.

    Returns:
        The model or part that was saved.

    Raises:
        ValueError: if the file is damaged, is not from `save` or has a newer format, or if `like`
            is needed and is missing or does not match.
        OSError: if the file cannot be opened.

    >>> import tempfile, jaxhmm as jh
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jh.save(jh.emissions.Normal([0.0, 4.0], 1.0), f"{folder}/normal.npz")
    ...     load(f"{folder}/normal.npz").mean.tolist()
    [0.0, 4.0]
    """
    with _open(path) as (archive, header):
        arrays = {}
        for name in (name for name in archive.namelist() if name != _HEADER):
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member)
                member.read()  # The checksum is tested at the end of the member.
        if not {"type", "own"} & dict(header["model"]).keys():
            raise ValueError("its header describes no model.")
        return build(header["model"], "model", arrays, like)


def load_metadata(path: str | os.PathLike) -> dict:
    """Reads the `metadata` that was given to `save`, and not the model.

    Args:
        path: the file to read.

    Returns:
        The dictionary, which is empty if none was given.

    Raises:
        ValueError: if the file is damaged, is not from `save` or has a newer format.
        OSError: if the file cannot be opened.

    >>> import tempfile, jaxhmm as jh
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jh.save(jh.emissions.Normal([0.0, 4.0], 1.0), f"{folder}/a", metadata={"unit": "m"})
    ...     load_metadata(f"{folder}/a")
    {'unit': 'm'}
    """
    with _open(path) as (_, header):
        return dict(header["metadata"] or {})


@contextmanager
def _open(path: str | os.PathLike) -> Iterator[tuple[zipfile.ZipFile, dict]]:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # Compression is never written, and could make a small file fill the memory.
                if any(member.compress_type for member in archive.infolist()):
                    raise zipfile.BadZipFile("it is compressed")
                header = json.loads(archive.read(_HEADER))
                if header["format"] != _FORMAT:
                    raise zipfile.BadZipFile("it has another format")
                if header["version"] != _VERSION:
                    raise ValueError(
                        f"it has format version {header['version']}, and this jaxhmm reads version "
                        f"{_VERSION}. Upgrade jaxhmm."
                    )
                yield archive, header
        except (*UNREADABLE, json.JSONDecodeError) as error:
            raise ValueError(
                f"Cannot load {path}: it is cut short, damaged, or not from jaxhmm.save ({error})."
            ) from None
        except ValueError as error:
            raise ValueError(f"Cannot load {path}: {error}") from None


def _widen(leaf: PyTree) -> PyTree:
    floating = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
    return jax.device_put(np.asarray(leaf, np.float64)) if floating else leaf
