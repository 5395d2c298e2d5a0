"""NUTS over a model's parameters, against the reference posterior of posteriordb."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest
from numpyro import distributions
from numpyro.distributions import constraints

import jaxhmm as jh

# The posterior mean and standard deviation of p01, p10, φ and λ.
PUBLISHED = np.array(
    [
        [0.009094, 0.0052],
        [0.03526, 0.020],
        [1.7920, 0.10],
        [6.7419, 0.60],
        [0.028359, 0.0016],
        [0.075958, 0.010],
    ]
)


def drive(y):
    transition = numpyro.sample(
        "transition", distributions.Dirichlet(jnp.array([[4.0, 2], [2, 4]]))
    )
    ordered = distributions.ImproperUniform(constraints.positive_ordered_vector, (2,), (2,))
    rates = numpyro.sample("rates", ordered)
    numpyro.factor("prior", distributions.Normal(jnp.array([[0.0, 3]])).log_prob(rates).sum())
    hmm = jh.HMM([0.5, 0.5], transition, jh.emissions.Gamma(1 / rates.T, shape=1.0))
    numpyro.factor("y", hmm.log_likelihood(y))


@pytest.mark.optimised
def test_the_basketball_drive(data_folder):
    y = pd.read_csv(data_folder / "bball_drive.csv")[["u", "v"]].to_numpy(np.float32)
    start = numpyro.infer.init_to_value(values={"rates": jnp.array([[1.0, 5], [0.02, 0.1]])})
    kernel = numpyro.infer.NUTS(drive, init_strategy=start)
    sampler = numpyro.infer.MCMC(kernel, num_warmup=300, num_samples=1500, progress_bar=False)
    with jax.numpy_rank_promotion("allow"):
        sampler.run(jax.random.key(0), y)
    draws = sampler.get_samples()
    draws = np.c_[draws["transition"][:, [0, 1], [1, 0]], draws["rates"].reshape(-1, 4)]
    np.testing.assert_array_less(abs(draws.mean(0) - PUBLISHED[:, 0]), 0.15 * PUBLISHED[:, 1])
    np.testing.assert_allclose(draws.std(0), PUBLISHED[:, 1], rtol=0.15)
