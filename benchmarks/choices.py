"""A GLM-HMM of the choices of mice, from Bolkan, Stone et al. (2022), beside dynamax."""

import os
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxhmm as jh
from benchmarks.harness import Row, measure
from jaxhmm.emissions import GLM, Bernoulli

BEST, STEPS, GROUP = -30065.6248, 10, "A GLM-HMM of 49,177 choices, K = 3"


def dynamax_fit(start, y, inputs):
    """Its M-step is 50 steps of Adam. It takes no ragged data, so both fit one long sequence."""
    from dynamax.hidden_markov_model import LogisticRegressionHMM

    peer = LogisticRegressionHMM(3, inputs.shape[1])
    parameters, properties = peer.initialize(
        initial_probs=start.initial,
        transition_matrix=start.transition,
        emission_weights=start.emission.coefficients,
        emission_biases=jax.numpy.zeros(3),
    )

    @jax.jit
    def run(parameters, y, inputs):
        def step(carry, _):
            sums, value = jax.vmap(lambda *data: peer.e_step(carry[0], *data))(
                y[None], inputs[None]
            )
            return peer.m_step(carry[0], properties, sums, carry[1]), value[0]

        state = peer.initialize_m_step_state(parameters, properties)
        return jax.lax.scan(step, (parameters, state), length=STEPS)[1]

    return lambda: run(parameters, y, inputs)


def run(peers):
    if "JAXHMM_TEST_DATA" not in os.environ:
        return
    table = pd.read_csv(Path(os.environ["JAXHMM_TEST_DATA"]) / "mouse_choices.csv")
    y, inputs = table.choice.to_numpy(), table.loc[:, "cues":].to_numpy(np.float32)
    slopes = np.random.default_rng(0).normal(0, 0.3, (3, inputs.shape[1]))
    start = jh.HMM(
        np.full(3, 1 / 3), 0.01 + 0.97 * np.eye(3), GLM(Bernoulli(np.full(3, 0.5)), slopes)
    )
    fit, seconds, first = measure(lambda: jh.fit_em(start, y, STEPS, tol=0, inputs=inputs))
    row = Row(GROUP, f"{STEPS} steps of EM", seconds, first)
    if peers:
        history, row.peers["dynamax"], _ = measure(dynamax_fit(start, y, inputs), 0)
        np.testing.assert_allclose(fit.history[0], history[0], rtol=1e-4)
        row.note = f"{fit.history[-2] - history[-1]:.0f} nats above theirs"
    yield row

    mice, keys = table.groupby("sequence"), iter(jax.random.split(jax.random.key(0), 10))
    options = {"inputs": mice[list(table.loc[:, "bias":])], "frozen": "initial"}

    def from_data():
        return jh.fit(mice.choice, GLM.family(Bernoulli), 3, next(keys), **options).log_likelihood

    values = []
    _, seconds, first = measure(lambda: values.append(from_data()), 0)
    values += [from_data() for _ in range(8)]
    reached = sum(value > BEST - 0.05 for value in values)
    yield Row(GROUP, "`jh.fit`", seconds, first, note=f"{reached} of 10 keys reach {BEST}")
