"""Families crossed with the other features, against the plain recursions in float64 NumPy.

Each case compiles programs of its own, so few run by default. For a long search, pass
`--hypothesis-profile=long`.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from hypothesis import settings
from scipy import special

import jaxhmm as jh
from tests.emissions.families import FAMILIES, reference

SCHEDULES = [None, jh.Sequential(), jh.Associative(), jh.Windows(length=8)]
CASES = 2 if settings().max_examples <= 10 else settings().max_examples


class Case(NamedTuple):
    family: str
    transformation: str
    schedule: Any
    steps: int
    missing: bool
    ragged: bool
    zeros: bool
    covariates: bool
    labelled: bool
    float64: bool

    @classmethod
    def number(cls, index):
        """Families and transformations take turns, and the rest is drawn at random."""
        rng, (turn, place) = np.random.default_rng(index), divmod(index + 4, len(FAMILIES))
        transformation = ["grad", "jit", "vmap"][(turn + place) % 3]
        steps = 2500 if index > 1 and rng.random() < 0.2 else 100
        flags = (rng.random(6) < 0.5).tolist()
        return cls(list(FAMILIES)[place], transformation, SCHEDULES[rng.integers(4)], steps, *flags)

    def build(self, rng):
        """A model, and sequences of its observations, inputs and labels."""
        transition = np.array(
            [[0.98, 0.02], [0.0, 1.0]] if self.zeros else [[0.9, 0.1], [0.3, 0.7]]
        )
        if self.covariates:
            transition = jh.transitions.Logistic(transition, rng.normal(size=(2, 2, 2)) / 2)
        initial = [1, 0] if self.zeros and not self.ragged else [0.4, 0.6]
        hmm = jh.HMM(initial, transition, FAMILIES[self.family]())
        inputs = np.float64(np.float32(rng.normal(size=(self.steps, 2))))
        states, y = hmm.sample(jax.random.key(rng.integers(2**31)), self.steps, inputs=inputs)
        y = np.array(y, float).reshape(self.steps, -1)
        y[rng.random(y.shape) < 0.2 * self.missing] = np.nan
        labels = np.where(rng.random(self.steps) < 0.1 * self.labelled, states, -1)
        return hmm, [np.split(x, [1, 60] if self.ragged else []) for x in (y, inputs, labels)]


def recursions(hmm, y, inputs, labels):
    """One sequence's log-likelihood, smoothed laws, and best path's log-probability."""
    transition, known = hmm.transition, labels[:, None]
    scores = np.where((known < 0) | (known == [0, 1]), reference(hmm.emission, y, inputs), -np.inf)
    with np.errstate(divide="ignore"):
        if isinstance(transition, jh.transitions.Logistic):
            effects = np.einsum("ijf,tf->tij", np.asarray(transition.coefficients), inputs)
            logs = special.log_softmax(np.log(np.float64(transition.baseline)) + effects, -1)
        else:
            logs = np.broadcast_to(np.log(np.float64(transition)), (len(y), 2, 2))
        forward, backward = [np.log(np.float64(hmm.initial)) + scores[0]], [np.zeros(2)]
    best = forward[0]
    for t in range(1, len(y)):
        forward.append(np.logaddexp.reduce(forward[-1][:, None] + logs[t], 0) + scores[t])
        backward.append(np.logaddexp.reduce(logs[-t] + scores[-t] + backward[-1], 1))
        best = np.max(best[:, None] + logs[t], 0) + scores[t]
    total = np.logaddexp.reduce(forward[-1])
    return total, np.exp(np.add(forward, backward[::-1]) - total), best.max()


@pytest.mark.filterwarnings("ignore:The states", "ignore:The data never shows")
@pytest.mark.parametrize("index", range(CASES))
def test_features_together(index):
    case, rng = Case.number(index), np.random.default_rng([index, 1])
    tolerance = 1e-9 if case.float64 else 2e-5
    print(case)
    with jax.enable_x64(case.float64):
        hmm, data = case.build(rng)
        ys, options = data[0], {"inputs": data[1], "schedule": case.schedule}
        options |= {"labels": data[2]} if case.labelled else {}

        def exact(hmm):
            return sum(recursions(hmm, *one)[0] for one in zip(*data, strict=True))

        def total(hmm):
            return hmm.log_likelihood(ys, **options).sum()

        if case.transformation == "jit":
            smoothed, decoded = jax.jit(
                lambda hmm: (hmm.smooth(ys, **options), hmm.viterbi(ys, **options))
            )(hmm)
            for i, one in enumerate(zip(*data, strict=True)):
                value, probs, best = recursions(hmm, *one)
                found = smoothed.log_likelihood[i], decoded.log_prob[i]
                np.testing.assert_allclose(found, [value, best], tolerance, tolerance)
                np.testing.assert_allclose(smoothed.probs[i], probs, atol=10 * tolerance)
        elif case.transformation == "vmap":
            other = jax.tree.map(lambda x: np.asarray(x) + 0.125, hmm)
            both = jax.jit(jax.vmap(total))(jax.tree.map(lambda *x: np.stack(x), hmm, other))
            np.testing.assert_allclose(both, [exact(hmm), exact(other)], tolerance)
        else:
            along = jax.tree.map(lambda x: rng.normal(size=x.shape) / 10, hmm)
            slope = jax.device_get(jax.jit(jax.grad(total))(hmm))
            found = sum(jax.tree.leaves(jax.tree.map(np.vdot, slope, along)))
            with jax.enable_x64(True):
                above, below = (
                    exact(jax.tree.map(lambda x, d, h=h: np.float64(x) + h * d, hmm, along))
                    for h in (1e-5, -1e-5)
                )
            assert found == pytest.approx((above - below) / 2e-5, rel=2e-3, abs=2e-3)

        fit = jh.fit_em(hmm, ys, 5, 0, prior=0.1 if rng.random() < 0.3 else None, **options)
        # A covariance at its floor keeps few digits of its least eigenvalue when it is read back.
        slack = 1e3 if fit.collapsed else 10
        assert fit.log_likelihood == pytest.approx(exact(fit.model), rel=slack * tolerance)
        assert fit.history[-1] > fit.history[0]
        assert fit.collapsed or np.all(np.diff(fit.history) > -1e-5 * case.steps)
