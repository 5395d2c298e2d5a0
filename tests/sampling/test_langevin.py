import jax
import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm import dynamics, observations
from jaxhmm.runtime.checkpoint import Checkpoint
from tests.statespace.quick import quick_jit

# Most runs here are short, and are wanted for their iterates.
pytestmark = pytest.mark.filterwarnings("ignore:.*did not mix")

KEY = jax.random.key(0)
STEPS, COPIES = 120, 64
# Its errors decay by this factor a step.
MODEL = jh.StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Normal(1.0))
RATE = 0.626789
# Every column has the same data, so the columns are independent copies of one chain.
Y = np.tile(np.random.default_rng(0).normal(size=(STEPS, 1)), COPIES)
START = np.zeros_like(Y)


def prior_precision(a=0.9, variance=0.19):
    innovations = np.eye(STEPS) - a * np.eye(STEPS, k=-1)
    innovations[0, 0] = np.sqrt(1 - a**2)
    return innovations.T @ innovations / variance


def run(sampler, num_steps, y=Y, **options):
    options = {"burn_in": 0, "init": START, "windows": None} | options
    return jh.sample_paths(MODEL, y, KEY, num_steps, sampler=sampler, **options)


@pytest.mark.parametrize("variant", ["plain", "leimkuhler_matthews", "precondition"])
def test_stationary_law_on_a_normal_target(variant):
    hessian, h = prior_precision() + np.eye(STEPS), 0.8 if variant == "precondition" else 0.07
    covariance = {
        "plain": np.linalg.inv(hessian - h * hessian @ hessian / 2),
        "leimkuhler_matthews": np.linalg.inv(hessian),
        "precondition": np.linalg.inv(hessian - h * hessian / 2),
    }[variant]
    sampler = jh.ULA(h, **({} if variant == "plain" else {variant: True}))
    samples = run(sampler, 4000, burn_in=200, keep=jh.Draws(every=100))
    np.testing.assert_allclose(samples.mean.mean(1), np.linalg.solve(hessian, Y[:, 0]), atol=0.02)
    np.testing.assert_allclose((samples.std**2).mean(1), np.diag(covariance), rtol=0.04)
    centred = samples.draws - np.asarray(samples.mean)
    lagged = np.mean(centred[:, 1:] * centred[:, :-1])
    np.testing.assert_allclose(lagged, np.diag(covariance, 1).mean(), rtol=0.04)
    assert samples.converged
    assert samples.acceptance == 1


def test_effective_size_of_a_known_autoregression():
    # Without dynamics each entry is an AR(1) with coefficient 1 - 2h.
    model = jh.StateSpaceModel(dynamics.LinearGaussian(0.0, 1.0), observations.Normal(1.0))
    options = {"init": START, "windows": None, "num_chains": 2}
    samples = jh.sample_paths(model, Y, KEY, 2500, sampler=jh.ULA(0.2), **options)
    np.testing.assert_allclose(np.median(samples.effective_size), 5000 * 0.4 / 1.6, rtol=0.05)
    with pytest.warns(RuntimeWarning, match="400 draws with step_size=0.001 did not mix") as caught:
        slow = jh.sample_paths(model, Y, KEY, 400, sampler=jh.ULA(1e-3), keep=jh.Draws(), **options)
    assert caught[0].filename == __file__
    assert np.median(slow.effective_size) < 10
    assert not slow.converged
    halves = slow.draws.reshape(4, 200, STEPS, COPIES).astype(float)
    within, between = halves.var(1, ddof=1).mean(0), halves.mean(1).var(0, ddof=1)
    np.testing.assert_allclose(slow.r_hat, np.sqrt(199 / 200 + between / within), rtol=1e-3)
    np.testing.assert_allclose(slow.mean, halves.mean((0, 1)), atol=1e-5)
    np.testing.assert_allclose(slow.std, halves.std((0, 1), ddof=1), atol=1e-5)
    np.testing.assert_array_equal(slow.draws[:, -1], slow.last)


def test_without_exchange_the_error_falls_at_the_predicted_rate():
    whole, errors = run(jh.ULA(0.04), 600, keep=jh.Draws(250)), []
    for overlap in (4, 14):
        windows = jh.Windows(length=30, overlap=overlap, exchange=False)
        cut = run(jh.ULA(0.04), 600, windows=windows, keep=jh.Draws(250))
        interior = np.asarray(cut.last - whole.last)[30:90]
        errors.append(np.sqrt(np.mean(interior**2)))
        assert 0.5 < cut.window_error / np.abs(interior).max() < 2
        np.testing.assert_allclose(cut.draws, whole.draws, atol=3 * cut.window_error)
    np.testing.assert_allclose((errors[1] / errors[0]) ** 0.1, RATE, rtol=0.03)


@pytest.mark.parametrize(
    ("sampler", "options"),
    [
        (jh.ULA(0.04), {"windows": jh.Windows(7, 3), "mesh": 3}),
        (jh.ULA(0.04, leimkuhler_matthews=True), {"windows": jh.Windows(17, 5), "memory": 3e5}),
        (jh.ULA(0.8, precondition=True), {"windows": jh.Windows(50)}),
    ],
)
def test_with_exchange_windows_change_nothing(sampler, options, unoptimised):
    if "mesh" in options:
        options = options | {"mesh": jax.sharding.Mesh(jax.devices()[: options["mesh"]], "time")}
    whole, cut = run(sampler, 50, burn_in=7), run(sampler, 50, burn_in=7, **options)
    for name in ("last", "mean", "std", "r_hat"):
        np.testing.assert_allclose(getattr(cut, name), getattr(whole, name), atol=2e-5)
    assert cut.window_error == 0


@pytest.mark.parametrize("num_steps", [100, 5000])
def test_a_diverging_step_is_named(num_steps):
    with pytest.raises(ValueError, match=r"diverged with step_size=0\.11"):
        run(jh.ULA(0.11), num_steps)


@pytest.mark.parametrize("step", [1e-8, 1e-20])
def test_a_freezing_step_is_named(step):
    with pytest.warns(RuntimeWarning, match=f"hardly moved with step_size={step:g}"):
        samples = run(jh.ULA(step), 500, init=START + 1)
    assert not samples.converged
    assert np.all(np.isfinite(samples.std))


def test_resuming_gives_the_unbroken_run(compilations):
    whole, first = run(jh.ULA(0.04), 100, burn_in=5), run(jh.ULA(0.04), 30, burn_in=5)
    compilations.clear()
    rest = run(None, 70, init=first)
    assert not compilations
    for name in ("last", "mean", "std", "r_hat"):
        np.testing.assert_allclose(getattr(rest, name), getattr(whole, name), atol=1e-5)


def test_files_and_a_checkpoint_survive_a_kill(tmp_path, monkeypatch, unoptimised):
    sampler = jh.ULA(0.04, leimkuhler_matthews=True)
    options = {"windows": jh.Windows(17, 5), "memory": 3e5, "keep": jh.Draws(20, np.sum)}
    alone = run(sampler, 60, **options)
    options |= {"out": tmp_path / "out", "checkpoint": tmp_path / "state"}
    save = Checkpoint.save

    def save_and_die(file, state, force):
        save(file, state, force)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", save_and_die)
        run(sampler, 60, **options)
    resumed = run(sampler, 60, **options)
    assert isinstance(resumed.mean, np.memmap)
    np.testing.assert_array_equal(resumed.draws, alone.draws)
    with pytest.raises(ValueError, match="not from a run"):
        run(sampler, 61, **options)
    with pytest.raises(ValueError, match="new or empty folder"):
        run(sampler, 60, out=tmp_path / "out")
    np.testing.assert_array_equal(np.load(tmp_path / "out" / "std.npy"), alone.std)


def test_under_jit_and_vmap():
    def summary(key):
        options = {"burn_in": 3, "init": START, "keep": jh.Draws(8, lambda x: x[5])}
        samples = jh.sample_paths(MODEL, Y, key, 20, sampler=jh.ULA(0.04), **options)
        return samples.mean, samples.last, samples.draws

    keys = jax.random.split(KEY, 2)
    for mapped, plain in zip(quick_jit(jax.vmap(summary))(keys), summary(keys[1]), strict=True):
        np.testing.assert_allclose(mapped[1], plain, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_steps": 0}, "num_steps is 0"),
        ({"burn_in": 0.5}, "burn_in is 0.5"),
        ({"num_chains": 0}, "num_chains is 0"),
        ({"sampler": "ula"}, "sampler must be"),
        ({"sampler": jh.ULA([0.1, 0.1]), "init": START}, "step_size has shape"),
        ({"init": START[1:]}, "init must have a row"),
        ({"keep": 10}, "keep must be"),
        ({"key": 0}, "key must be"),
        ({"keep": jh.Draws(), "num_steps": 10**9}, r"1,000,000,000 draws would take .*every="),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        jh.sample_paths(MODEL, Y, **{"key": KEY} | options)
