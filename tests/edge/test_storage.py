"""Saved models."""

import contextlib
import json
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm import dynamics, emissions, observations, transitions
from jaxhmm.storage import load_metadata
from jaxhmm.storage.descriptions import built_in, describe

VERSION_1 = Path(__file__).parent / "version_1"
TRANSITION, SPREAD = [[0.9, 0.1], [0.0, 1.0]], [[1.0, 0.5], [0.5, 2.0]]
LOADING = [[1.0, 0.0], [0.5, 1.0], [0.0, 2.0]]


def hmm(emission, transition=TRANSITION):
    return jh.HMM([1, 0], transition, emission)


def state_space(observation, law=None):
    return jh.StateSpaceModel(law or dynamics.LinearGaussian(0.95, 0.1), observation)


# Between them these hold every built-in class whose arguments are all data.
MODELS = {
    "chain": lambda: jh.MarkovChain([0.25, 0.75], TRANSITION),
    "categorical": lambda: hmm(emissions.Categorical([[0.5, 0.5, 0], [0.1, 0.2, 0.7]])),
    "product": lambda: hmm(
        emissions.Product(
            [
                emissions.Normal([0.0, 4.0], 2.0, tied=True),
                emissions.Poisson([[1.0, 2.0], [3.0, 4.0]]),
                emissions.Bernoulli([0.2, 1.0]),
                emissions.Binomial([0.25, 0.5], trials=8),
                emissions.NegativeBinomial([2.0, 4.0], 3.0),
                emissions.Gamma([1.0, 4.0], 2.0, zero_probability=[0.1, 0.2]),
                emissions.VonMises([0.0, 3.0], 2.0),
            ]
        )
    ),
    "mixture": lambda: hmm(
        emissions.Mixture(TRANSITION, emissions.MultivariateNormal(np.eye(4, 2), SPREAD))
    ),
    "covariates": lambda: hmm(
        emissions.Regression([0.0, 1.0], [[0.5], [-0.5]], [1.0, 4.0]),
        transitions.Logistic([[0.9, 0.1], [0.2, 0.8]], [[0, 1.5], [-1, 0]], columns=[0]),
    ),
    "student": lambda: hmm(emissions.StudentT([0.0, 3.0], [1.0, 2.0], 4.0)),
    "rates": lambda: hmm(emissions.PoissonRegression([0.0, 1.0], [[0.5], [-0.5]])),
    "dense": lambda: state_space(
        observations.Poisson(-2.0, LOADING, weights=np.ones((3, 2))),
        dynamics.LinearGaussian([[0.8, 0.3], [0, 0.5]], SPREAD),
    ),
    "random_walk": lambda: state_space(observations.Normal(2.0), dynamics.RandomWalk(3.0)),
    "binomial": lambda: state_space(
        observations.Binomial([2, 2, 1]), dynamics.LinearGaussian(1.1, 0.1, 5.0, 1.0)
    ),
    "bernoulli": lambda: state_space(observations.Bernoulli(-3.0)),
    "heavy_tails": lambda: state_space(
        observations.NegativeBinomial(2.0),
        dynamics.Nonlinear(0.5, dynamics.StudentT(3, 0.1), dynamics.Gaussian(1.0, 2.0)),
    ),
    "spiking": lambda: state_space(observations.CoupledSpiking([0, 1], [3], offset=-2.0)),
}


# These have been added since the files of version 1 were written.
LATER = {
    "amounts": lambda: hmm(
        emissions.Product(
            [
                emissions.Beta([0.2, 0.5], 4.0),
                emissions.LogNormal([0.0, 1.0], 0.5),
                emissions.Weibull([1.0, 2.0], 3.0),
                emissions.Multinomial(TRANSITION, trials=5),
                emissions.Binomial([0.25, 0.5], trials_from=0),
            ]
        )
    ),
    "stays": lambda: jh.HMM(
        "stationary",
        transitions.SemiMarkov([[0, 1], [1, 0]], emissions.NegativeBinomial([2.0, 5.0], 3.0)),
        emissions.Poisson([1.0, 4.0]),
    ),
    "rates": lambda: jh.HMM(
        [1, 0],
        transitions.ContinuousTime([[0, 0.5], [0, 0]], [[0, 1.0], [0, 0]], 1, "years", [1], [2000]),
        emissions.Categorical(np.eye(2)),
    ),
    "components": lambda: jh.StateSpaceModel(
        dynamics.Level(0.0)
        + dynamics.Trend()
        + dynamics.Season(7, 2.0, "week")
        + dynamics.Autoregression([0.5, 0.2]),
        observations.Poisson(),
    ),
    "singular": lambda: jh.StateSpaceModel(
        dynamics.LinearGaussian(0.5, np.outer([1, 0, 0.3], [1, 0, 0.3])), observations.Normal(1.0)
    ),
    "glm": lambda: jh.HMM(
        transitions.LogisticInitial([0.25, 0.75], [0, 1.0], columns=[1]),
        TRANSITION,
        emissions.GLM(emissions.Poisson([1.0, 4.0]), [[0.5], [-0.5]], exposure=1, origin=[2000]),
        names=(["counts"], ["year", "days"]),
    ),
    "stationary": lambda: jh.HMM(
        "stationary",
        transitions.Logistic([[0.9, 0.1], [0.2, 0.8]], [[0, 1.5], [-1, 0]]),
        emissions.GLM(emissions.Categorical(TRANSITION), np.array(SPREAD)[..., None]),
    ),
}


class Holder(eqx.Module):
    """A part of the user's own, which is saved by its leaves."""

    models: list


def assert_same(model, other, rtol=3e-7):
    assert jax.tree.structure(model) == jax.tree.structure(other)
    for ours, theirs in zip(jax.tree.leaves(model), jax.tree.leaves(other), strict=True):
        assert ours.dtype == theirs.dtype
        assert_allclose(ours, theirs, rtol=rtol, atol=rtol)


def rewritten(source, target, change):
    """A copy of a saved model with another header."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        header = json.loads(old.read("header.json"))
        change(header)
        for name in old.namelist():
            new.writestr(name, json.dumps(header) if name == "header.json" else old.read(name))
    return target


@pytest.mark.parametrize("name", MODELS)
def test_version_1_files_load_and_models_survive_a_round_trip(name, tmp_path):
    model = MODELS[name]()
    assert_same(jh.load(VERSION_1 / f"{name}.npz"), model)
    jh.save(model, tmp_path / "model")
    assert_same(jh.load(tmp_path / "model"), model)


@pytest.mark.parametrize("name", LATER)
def test_later_parts_survive_a_round_trip(name, tmp_path):
    jh.save(LATER[name](), tmp_path / "model")
    assert_same(jh.load(tmp_path / "model"), LATER[name](), rtol=1e-6)


def test_built_in_parts_inside_the_users_own_load_from_version_1():
    holder = Holder([make() for make in MODELS.values()])
    like = jax.tree.map(lambda x: 2 * x if np.ndim(x) else x, holder)
    loaded = jh.load(VERSION_1 / "holder.npz", like=like)
    for name, array in jh.unconstrained(holder).items():
        assert_allclose(jh.unconstrained(loaded)[name], array, rtol=1e-5, atol=1e-6)


def test_every_built_in_class_is_saved_somewhere():
    headers = b"".join(np.load(path)["header.json"] for path in VERSION_1.iterdir()).decode()
    headers += json.dumps([describe(make(), "model", {}) for make in LATER.values()])
    absent = {name for name in built_in() if f'"{name}"' not in headers}
    assert absent == {"dynamics.Density", "observations.Custom"}


def test_float64_keeps_its_digits_and_the_file_is_plain_numpy(float64, tmp_path):
    model = hmm(emissions.Normal([1e8 + np.pi, 0.0], np.e))
    jh.save(model, tmp_path / "model.npz", metadata={"columns": ["é"]})
    assert_same(jh.load(tmp_path / "model.npz"), model, rtol=1e-15)
    assert load_metadata(tmp_path / "model.npz") == {"columns": ["é"]}
    with np.load(tmp_path / "model.npz") as arrays:
        assert_allclose(arrays["model.emission.scale"], np.e)


def test_probabilities_below_float32_survive(tmp_path):
    jh.save(jh.MarkovChain([1, 0], [[1, 1e-60], [0, 1]]), tmp_path / "model")
    assert_allclose(jh.load(tmp_path / "model").log_likelihood([0, 1]), np.log(1e-60), rtol=1e-6)


def test_own_parts_load_against_a_template(tmp_path):
    def model(seed, width=3):
        network = eqx.nn.MLP(2, 2, width, 1, key=jax.random.key(seed))
        noise = dynamics.Density(jax.scipy.stats.logistic.logpdf, scale=1.0 + seed)
        law = dynamics.Nonlinear(network, noise, dynamics.Gaussian([1.0, 2.0 + seed]))
        return state_space(observations.Custom(squared_error), law)

    def squared_error(x, y):
        return -jnp.sum((x - y) ** 2)

    jh.save(model(0), tmp_path / "model")
    assert_same(jh.load(tmp_path / "model", like=model(1)), model(0))
    with pytest.raises(ValueError, match=r"model.dynamics.transition is your own MLP.*like="):
        jh.load(tmp_path / "model")
    with pytest.raises(ValueError, match="like does not match"):
        jh.load(tmp_path / "model", like=model(1, width=2))


def test_a_failed_save_leaves_the_old_file(tmp_path):
    jh.save(MODELS["chain"](), tmp_path / "model")
    broken = jax.tree.map(lambda leaf: np.nan * leaf, hmm(emissions.Normal([0.0, 1.0], 1.0)))
    with pytest.raises(ValueError, match="not a valid"):
        jh.save(broken, tmp_path / "model")
    with pytest.raises(ValueError, match=r"fit\.model"):
        jh.save({"a": 1}, tmp_path / "model")
    for metadata in ([1, 2], {"a": np.zeros(2)}):
        with pytest.raises(ValueError, match="metadata must be"):
            jh.save(MODELS["chain"](), tmp_path / "model", metadata=metadata)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert_same(jh.load(tmp_path / "model"), MODELS["chain"]())


def test_foreign_and_newer_files(tmp_path):
    source, path = VERSION_1 / "chain.npz", tmp_path / "file.npz"
    np.savez(path, weights=np.array([{}]))
    with pytest.raises(ValueError, match=r"not from jaxhmm\.save"):
        jh.load(path)
    path.write_bytes(source.read_bytes()[:-30])
    with pytest.raises(ValueError, match="cut short"):
        jh.load(path)
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        jh.load(rewritten(source, path, lambda header: header.update(version=2)))
    with pytest.raises(ValueError, match=r"model.type is 'os.getcwd'"):
        jh.load(rewritten(source, path, lambda header: header["model"].update(type="os.getcwd")))


@given(seed=st.integers(0, 10**9))
def test_a_damaged_file_is_refused_or_unharmed(seed, tmp_path):
    rng, whole = np.random.default_rng(seed), (VERSION_1 / "categorical.npz").read_bytes()
    for _ in range(20):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(len(whole))] = rng.integers(256)
        (tmp_path / "model").write_bytes(damaged.tobytes())
        with contextlib.suppress(ValueError):
            assert_same(jh.load(tmp_path / "model"), MODELS["categorical"]())


@given(seed=st.integers(0, 10**9))
@example(seed=408)  # A column number too large for an integer.
def test_any_header_gives_a_model_or_a_value_error(seed, tmp_path):
    rng = np.random.default_rng(seed)
    junk = [None, True, -1, 1e400, 10**30, "", [], [[]], [1, [2]], {}, {"array": "model.initial"}]
    junk += [{"type": name} for name in built_in()] + [{"own": "NoneType", "arrays": []}]

    def spoil(node):
        key = rng.choice(list(node)) if isinstance(node, dict) else rng.integers(len(node))
        if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.6:
            spoil(node[key])
        else:
            node[key] = junk[rng.integers(len(junk))]

    for name in MODELS:
        path = rewritten(VERSION_1 / f"{name}.npz", tmp_path / "model", lambda h: spoil(h["model"]))
        try:
            assert isinstance(jh.load(path), eqx.Module)
        except ValueError as error:
            assert str(error).startswith(f"Cannot load {path}")
