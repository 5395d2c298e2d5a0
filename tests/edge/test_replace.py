"""Changing a model, and reading its gradient."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from jaxhmm import dynamics, emissions, observations
from jaxhmm.core.summary import arguments
from tests.edge.test_storage import LATER, MODELS

HMM = jh.HMM([1, 0], [[1 - 1e-60, 1e-60], [0.5, 0.5]], emissions.Normal([0.0, 3.0], [1.0, 2.0]))


def parts(part):
    if isinstance(part, tuple | list):
        return [inner for item in part for inner in parts(item)]
    return (
        [part, *parts(list(arguments(part).values()))]
        if hasattr(part, "replace") and not isinstance(part, str)
        else []
    )


@pytest.mark.parametrize("name", MODELS | LATER)
def test_every_argument_of_every_part_can_be_replaced(name):
    for part in parts((MODELS | LATER)[name]()):
        for argument, value in arguments(part).items():
            copy = part.replace(**{argument: value})
            assert jax.tree.structure(copy) == jax.tree.structure(part)
            for ours, theirs in zip(*map(jax.tree.leaves, (copy, part)), strict=True):
                assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_replace_changes_only_what_it_names():
    changed = HMM.replace(emission=HMM.emission.replace(scale=2.0))
    assert_allclose(changed.emission.scale, [2, 2], rtol=1e-6)
    for name in ("initial", "transition", "emission.mean"):
        assert_array_equal(jh.unconstrained(changed)[name], jh.unconstrained(HMM)[name])
    model = jh.StateSpaceModel(dynamics.LinearGaussian(0.9, 1.0), observations.Poisson())
    assert_allclose(
        model.replace(dynamics=model.dynamics.replace(covariance=4.0)).dynamics.covariance, 4
    )
    with pytest.raises(ValueError, match=r"no argument 'scale'\. It takes initial, transition"):
        HMM.replace(scale=2.0)
    with pytest.raises(ValueError, match="must be positive"):
        HMM.emission.replace(scale=-1.0)


def test_gradients_are_read_by_name_or_taken_in_natural_units():
    def natural(scale):
        return HMM.replace(emission=HMM.emission.replace(scale=scale)).log_likelihood([2.0])

    gradient = jax.grad(lambda hmm: hmm.log_likelihood([2.0]))(HMM)
    assert_allclose(jh.unconstrained(gradient)["emission.scale"], [2**2 - 1, 0], atol=1e-5)
    assert_allclose(jax.grad(natural)(np.array([2.0, 1.0])), [(1 - 1) / 2, 0], atol=1e-5)
    assert_allclose(jax.grad(natural)(np.array([0.5, 1.0])), [(16 - 1) / 0.5, 0], rtol=1e-5)
    assert "emission.scale: 3  0" in repr(gradient).replace("-0", "0")


def test_a_mask_holds_parameters():
    params = {"hmm": HMM, "shift": np.float32(0)}
    optimizer = optax.chain(optax.sgd(0.1), optax.freeze(jh.mask(params, "hmm.emission.scale")))
    slope = jax.grad(lambda p: p["hmm"].log_likelihood(np.array([2.0]) + p["shift"]))(params)
    updates = optimizer.update(slope, optimizer.init(params))[0]
    moved = {name for name, x in jh.unconstrained(updates).items() if np.any(x)}
    assert moved == {"hmm.emission.mean", "shift"}
    with pytest.raises(ValueError, match="the parameters are initial, transition"):
        jh.mask(HMM, "scale")
