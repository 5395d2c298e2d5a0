"""Families crossed with the other features, against a forward recursion in float64 NumPy.

Each example compiles programs of its own, so few run by default. For a long search, pass
`--hypothesis-profile=long`.
"""

import jax
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import special

import jaxhmm as jh
from tests.emissions.families import FAMILIES, reference

SCHEDULES = [None, jh.Sequential(), jh.Associative(), jh.Windows(length=8)]


def exact(hmm, ys, inputs):
    """Each sequence's log-likelihood."""
    totals = []
    for y, u in zip(ys, inputs, strict=True):
        moves = hmm.transition
        with np.errstate(divide="ignore"):
            if isinstance(moves, jh.transitions.Logistic):
                logits = np.log(np.float64(moves.baseline)) + np.moveaxis(
                    np.asarray(moves.coefficients) @ u.T, -1, 0
                )
                logs = special.log_softmax(logits, -1)
            else:
                logs = np.broadcast_to(np.log(np.float64(moves)), (len(y), 2, 2))
            message = np.log(np.float64(hmm.initial))
            for t, scores in enumerate(reference(hmm.emission, y, u)):
                message = scores + (
                    special.logsumexp(message[:, None] + logs[t], 0) if t else message
                )
        totals.append(special.logsumexp(message))
    return np.array(totals)


def check(name, seed):
    rng = np.random.default_rng(seed)
    missing, ragged, zeros, covariates, wide = rng.random(5) < 0.5
    schedule, transformation = SCHEDULES[rng.integers(4)], rng.choice(["jit", "vmap", "grad"])
    tolerance = 1e-9 if wide else 2e-5
    with jax.enable_x64(bool(wide)):
        moves = np.array([[0.9, 0.1], [0.0, 1.0] if zeros else [0.3, 0.7]])
        moves = (
            jh.transitions.Logistic(moves, rng.normal(size=(2, 2, 2)) / 2) if covariates else moves
        )
        hmm = jh.HMM([1, 0] if zeros and not ragged else [0.4, 0.6], moves, FAMILIES[name]())
        cuts = [1, 60] if ragged else []
        u = np.float64(np.float32(rng.normal(size=(100, 2))))
        y = np.array(hmm.sample(jax.random.key(seed), 100, inputs=u)[1], float).reshape(100, -1)
        y[rng.random(y.shape) < 0.2 * missing] = np.nan
        ys, inputs = np.split(y, cuts), np.split(u, cuts)
        options = {"inputs": inputs, "schedule": schedule}

        def total(hmm):
            return hmm.log_likelihood(ys, **options).sum()

        expected = exact(hmm, ys, inputs).sum()
        if transformation == "jit":
            assert float(jax.jit(total)(hmm)) == pytest.approx(expected, rel=tolerance)
        elif transformation == "vmap":
            other = jax.tree.map(lambda x: np.asarray(x) + 0.125, hmm)
            both = jax.jit(jax.vmap(total))(jax.tree.map(lambda *x: np.stack(x), hmm, other))
            np.testing.assert_allclose(both, [expected, exact(other, ys, inputs).sum()], tolerance)
        else:
            slope = jax.tree.leaves(jax.jit(jax.grad(total))(hmm))
            along = jax.tree.map(lambda x: rng.normal(size=x.shape) / 10, hmm)
            found = sum(
                np.sum(np.asarray(a) * b)
                for a, b in zip(slope, jax.tree.leaves(along), strict=True)
            )
            with jax.enable_x64(True):
                ends = (
                    jax.tree.map(lambda x, d, h=h: np.float64(x) + h * d, hmm, along)
                    for h in (1e-5, -1e-5)
                )
                above, below = (exact(end, ys, inputs).sum() for end in ends)
            assert found == pytest.approx((above - below) / 2e-5, rel=2e-3, abs=2e-3)

        fit = jh.fit_em(hmm, ys, 5, 0, prior=0.1 if rng.random() < 0.3 else None, **options)
        assert fit.log_likelihood == pytest.approx(
            exact(fit.model, ys, inputs).sum(), rel=10 * tolerance
        )
        assert fit.history[-1] > fit.history[0]
        assert fit.collapsed or np.all(np.diff(fit.history) > -1e-3)


@pytest.mark.filterwarnings("ignore:The states", "ignore:The data never shows")
@settings(max_examples=settings().max_examples // 5, phases=[Phase.generate])
@given(st.integers(0, 2**31 - 1))
def test_features_together(seed):
    check(list(FAMILIES)[(seed + 4) % len(FAMILIES)], seed)
