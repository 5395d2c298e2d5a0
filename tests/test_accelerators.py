"""The main kernels lower for CUDA and TPU, and their matrix products ask for full precision."""

import re

import jax
import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm import dynamics, emissions, observations
from jaxhmm.runtime.tuning import ACCELERATOR, tuned

HMM = jh.HMM(
    [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emissions.MultivariateNormal(np.eye(2), [np.eye(2)] * 2)
)
MODEL = jh.StateSpaceModel(
    dynamics.LinearGaussian([[0.8, 0.1], [0, 0.5]], [[1, 0.2], [0.2, 0.5]]),
    observations.Poisson(offset=-1.0, loading=[[1, 0.5], [0, 1]]),
)
WINDOWS = jh.Windows(length=16, overlap=4)
KERNELS = {
    "gradient": lambda y: jax.grad(lambda hmm: hmm.log_likelihood(y, schedule=WINDOWS))(HMM),
    "viterbi": lambda y: HMM.viterbi(y, schedule=WINDOWS).states,
    "associative": lambda y: HMM.filter(y[:4], schedule=jh.Associative()).probs,
    "map_path": lambda y: jh.map_path(MODEL, y, windows=WINDOWS).path,
    "sample_paths": lambda y: (
        jh.sample_paths(
            MODEL, y, jax.random.key(0), 5, sampler=jh.ULA(0.01), init=y, windows=WINDOWS
        ).mean
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_lowering(name):
    # The kernels take other forms on an accelerator.
    flat = jax.jit(lambda y: jax.tree.leaves(KERNELS[name](y)))
    shape = jax.ShapeDtypeStruct((61, 2), np.float32)
    with tuned(ACCELERATOR):
        text = jax.export.export(flat, platforms=("cuda", "tpu"))(shape).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
