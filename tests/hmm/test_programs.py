"""What a first call costs, in counts that have no noise: programs, and the kernels in them."""

import subprocess
import sys

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm.runtime.tuning import CPU, tuned

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="counted for the CPU")
CALLS = {
    "log-likelihood": lambda hmm, y: hmm.log_likelihood(y),
    "viterbi": lambda hmm, y: hmm.viterbi(y).states,
    "gradient": jax.grad(lambda hmm, y: hmm.log_likelihood(y)),
}


def model(states, shift=0):
    transition = 0.9 * np.eye(states) + 0.1 / states
    emission = jh.emissions.Normal(np.arange(states) + shift, 1.0)
    return jh.HMM(np.full(states, 1 / states), transition, emission)


@pytest.mark.parametrize(
    ("call", "steps", "most"),
    [
        ("log-likelihood", 1000, 45),
        ("viterbi", 1000, 33),
        ("gradient", 1000, 95),
        ("log-likelihood", 100_000, 75),
        ("viterbi", 100_000, 105),
        ("gradient", 100_000, 175),
    ],
)
def test_kernels_under_jit(call, steps, most):
    program = jax.jit(CALLS[call]).lower(model(3), np.zeros(steps, np.float32)).compile()
    assert program.as_text().count(" fusion(") <= most


@pytest.mark.parametrize("cores", [1, 2])
def test_a_service_compiles_few_programs(cores, compilations):
    hmm, rng = model(6), np.random.default_rng(0)
    sizes = [
        (1, 5),
        (256, 600),
        *zip(2 ** rng.uniform(0, 8, 58), rng.integers(5, 601, 58), strict=True),
    ]
    with tuned(CPU, cores=cores):
        for count, steps in sizes:
            hmm.viterbi(list(rng.normal(size=(int(count), steps))))
    assert len(compilations) <= 5


def test_a_fit_and_its_table_compile_few_programs(compilations):
    y = np.random.default_rng(0).normal(5.0 * (np.arange(1000) // 50 % 3))
    key = jax.random.key(0)
    compilations.clear()
    assert "±" in repr(jh.fit(y, jh.emissions.Normal, 3, key))
    assert len(compilations) <= 4


def test_a_bound_method_is_a_pytree(compilations):
    y = np.zeros(3, np.float32)
    totals = [eqx.filter_jit(model(2, shift).log_likelihood)(y) for shift in (0, 1)]
    assert float(totals[0]) > float(totals[1]) and len(compilations) == 1


def test_slow_libraries_are_imported_only_when_needed():
    slow = {"scipy.linalg", "scipy.special", "scipy.optimize", "optax", "tqdm", "matplotlib"}
    code = (
        "import sys, jax, equinox; before = set(sys.modules); import jaxhmm;"
        "print(*set(sys.modules) - before)"
    )
    added = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "jaxhmm.fitting" in added.stdout and not slow & set(added.stdout.split())
