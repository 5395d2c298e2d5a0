"""The command line, from arguments to files."""

import copy
import importlib.util
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm import cli
from jaxhmm.cli.commands import execute
from jaxhmm.cli.config import check_experiment
from jaxhmm.cli.experiment import run_experiment

CONFIGS = Path(__file__).parents[2] / "configs"
FILES = ["figure.png", "model.npz", "results.csv", "summary.txt"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line, *more):
    """The table of results."""
    assert execute([*line.split(), *map(str, more), "--out", "out", "--overwrite"]) == 0
    assert sorted(path.name for path in Path("out").iterdir()) == FILES
    return pd.read_csv("out/results.csv")


def refusal(line, capsys):
    capsys.readouterr()
    assert execute(line.split()) != 0
    printed = capsys.readouterr().err
    assert printed.count("\n") == 1
    return printed


def test_demo():
    results = run("demo")
    assert "did not mix" not in Path("out/summary.txt").read_text("utf-8")
    assert np.mean(results["state"] == results["true_state"]) > 0.95
    assert (
        0.92 < np.mean(abs(results["mean"] - results["true_path"]) < 1.96 * results["std"]) < 0.98
    )


def test_regimes_config():
    results = run("run", CONFIGS / "regimes.toml")
    assert np.mean(results["state"] == results["truth0"]) > 0.95
    assert_allclose(jh.load("out/model.npz").emission.mean, [2, 8, 20], rtol=0.05)


def test_spikes_config():
    results = run("run", CONFIGS / "spikes.toml")
    assert "the chains mixed" in Path("out/summary.txt").read_text("utf-8")
    exact = jh.map_path(jh.load("out/model.npz"), results["y0"]).path
    assert_allclose(results["map0"], np.ravel(exact), atol=0.02)
    assert 0.9 < np.mean(abs(results["mean0"] - results["truth0"]) < 1.96 * results["std0"]) < 0.99


def test_weather_config():
    results = run("run", CONFIGS / "weather.toml")
    days = pd.read_csv(CONFIGS / "weather.csv")
    shares = pd.crosstab(days.groupby("station")["sky"].shift(), days["sky"], normalize="index")
    assert_allclose(results.set_index("from"), shares, atol=1e-6)


def test_fit_then_decode_keeps_the_order_of_the_rows():
    rng = np.random.default_rng(0)
    states = np.arange(4000) // 50 % 2
    data = pd.DataFrame({"state": ["=1+1", "b"] * 2000, "n": rng.normal(30 * states).round(2)})
    data.assign(n=data["n"].mask(data.index == 7)).to_csv("data.csv", index=False)
    fitted = run("fit data.csv --sequence state")
    assert fitted["state"].tolist() == states.tolist()
    assert fitted["state_2"][0] == "'=1+1" and np.isnan(fitted["n"][7])
    assert run("decode out/model.npz data.csv").equals(fitted)


def test_a_summary_gives_no_bound_where_there_is_none():
    jh.save(jh.StateSpaceModel(jh.dynamics.RandomWalk(0.1), jh.observations.Poisson()), "model.npz")
    pd.DataFrame({"count": [1, 0, 3, 2]}).to_csv("data.csv", index=False)
    run("decode model.npz data.csv")
    summary = Path("out/summary.txt").read_text("utf-8")
    assert "the tolerance was met" in summary and "at most" not in summary


def test_a_family_for_each_column(capsys):
    rng, states = np.random.default_rng(0), np.arange(120) // 20 % 2
    columns = {"count": rng.poisson(1 + 9 * states), "level": rng.normal(9.0 * states)}
    pd.DataFrame(columns).to_csv("data.csv", index=False)
    line = "fit data.csv --column count --column level --family poisson --family normal"
    assert run(line)["state"].tolist() == states.tolist()
    parts = jh.load("out/model.npz").emission.parts
    assert [type(part) for part in parts] == [jh.emissions.Poisson, jh.emissions.Normal]
    assert "one for each" in refusal(f"{line} --family gamma --out other", capsys)


def test_covariates_reach_the_fit_and_are_remembered(data_folder):
    path = data_folder / "nile.csv"
    pd.read_csv(path).eval("dam = year > 1898").to_csv("data.csv")
    fitted = run("fit data.csv --kind random-walk --column volume --input dam")
    # With the dam in the model the level stops moving, and the drop is a difference of means.
    means = fitted.groupby("dam")["volume"].mean()
    assert_allclose(jh.load("out/model.npz").observation.weights, means[1] - means[0], rtol=0.03)
    assert run("decode out/model.npz data.csv").equals(fitted)


def test_covariates_drive_an_emission():
    slopes = jh.emissions.Regression([0.0, 0.0], [[1.0], [-1.0]], [0.1, 0.1])
    jh.save(jh.HMM([0.5, 0.5], np.full((2, 2), 0.5), slopes), "model.npz")
    Path("data.csv").write_text("z,y\n2,2\n-2,2\n3,-3\n")
    assert run("decode model.npz data.csv --input z")["state"].tolist() == [0, 1, 1]


def test_labels_keep_their_codes_between_files(capsys):
    model = jh.HMM([0.5, 0.5], np.full((2, 2), 0.5), jh.emissions.Categorical(np.eye(2)))
    jh.save(model, "model.npz", metadata={"columns": ["sky"], "labels": ["dry", "$\\wet$"]})
    Path("data.csv").write_text("day,sky\n1,$\\wet$\n2,$\\wet$\n")
    assert run("decode model.npz data.csv")["state"].tolist() == [1, 1]
    Path("data.csv").write_text("day,sky\n1,dry\n2,fog\n")
    assert "line 3 has a label" in refusal("decode model.npz data.csv --out other", capsys)


def test_random_walk_on_the_nile(data_folder):
    results = run("fit --kind random-walk --column volume", data_folder / "nile.csv")
    assert_allclose(results["map0"].iloc[[0, 27, -1]], [1111.668, 999.585, 798.370], rtol=1e-3)


def test_nothing_is_overwritten_or_left_half_written(capsys, monkeypatch):
    Path("data.csv").write_text("sky\ndry\nwet\ndry\n")
    run("fit data.csv --kind chain")
    before = [Path("out", name).read_bytes() for name in FILES]
    Path("data.csv").write_text("sky\nfog\nwet\nfog\n")
    assert "--overwrite" in refusal("fit data.csv --kind chain --out out", capsys)

    def disk_is_full(*arguments, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr(Figure, "savefig", disk_is_full)
    assert "No space" in refusal("fit data.csv --kind chain --out out --overwrite", capsys)
    assert [path.read_bytes() for path in sorted(Path("out").iterdir())] == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit data.csv", "--out"),
        ("fit data.csv --out out --state 2", "--states"),
        ("fit absent.csv --out out", "absent.csv: No such file"),
        ("fit data.csv --out data.csv/out", "not a writable folder"),
        ("fit data.csv --out out --family poison", "poisson"),
        ("fit data.csv --out out --family poisson", "is -1"),
        ("fit data.csv --out out --kind chain --states 3", "states does not apply"),
        ("fit data.csv --out out --decimal x", "--decimal"),
        ("fit data.csv --out out --input dose", "no column 'dose'"),
        ("fit data.csv --out out --draws 10", "continuous state"),
        ("decode data.csv data.csv --out out", "not from jaxhmm.save"),
        ("run data.csv --out out", "line 1"),
    ],
)
def test_mistakes_take_one_line_and_write_nothing(line, message, capsys):
    Path("data.csv").write_text("n\n3\n-1\n4\n")
    assert message in refusal(line, capsys)
    assert not Path("out").exists()


@pytest.mark.parametrize("key", ["seed", "steps", "offset", "length", "solver", "covariance"])
def test_a_misspelt_key_is_named(key, capsys):
    text = (CONFIGS / "spikes.toml").read_text()
    Path("typo.toml").write_text(text.replace(f"{key} =", f"{key}x =", 1))
    assert f"{key}x is not" in refusal("run typo.toml --out out", capsys)


@given(seed=st.integers(0, 10**9))
def test_a_spoilt_config_is_a_value_error(seed, monkeypatch):
    def accepted(*arguments):
        raise ValueError("The config was accepted.")

    monkeypatch.setattr("jaxhmm.cli.experiment._fit", accepted)
    monkeypatch.setattr("jaxhmm.cli.experiment._simulate", accepted)
    rng = np.random.default_rng(seed)
    junk = [True, -1, 0, 0.5, np.nan, np.inf, 2**63, "", "x", [], [[]], ["x"], [1, [2]], {}]
    junk += [{"type": name} for name in ("HMM", "ULA", "emissions.Normal", 1)] + [{"file": "."}]
    junk += [{"own": "Network", "arrays": ["weight"]}]
    for name in 3 * ["regimes", "spikes", "weather"]:
        node = settings = tomllib.loads((CONFIGS / f"{name}.toml").read_text())
        while isinstance(node[key := str(rng.choice(list(node)))], dict) and rng.random() < 0.9:
            node = node[key]
        node[key] = copy.deepcopy(junk[rng.integers(len(junk))])
        with pytest.raises((ValueError, OSError)):
            run_experiment(check_experiment(settings), CONFIGS)


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match=r"install jaxhmm\[cli\]"):
        cli.main()
