"""A tour of both kinds of model, on simulated data."""

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

import jaxhmm as jh
from jaxhmm import dynamics, emissions, observations, plot
from jaxhmm.cli.output import Report
from jaxhmm.runtime.executor import in_background

_STEPS, _SHOWN = 4000, 600


def run_demo(seed: int) -> Report:
    keys = jax.random.split(jax.random.key(seed), 4)
    # Nearly all of the time is compilation, which two cores can share.
    second_half = in_background(lambda: _firing_rate(keys[2], keys[3]))
    report = _regimes(keys[0], keys[1])
    lines, columns = second_half()
    report.lines += ["", *lines]
    report.columns |= columns

    shown = {name: np.asarray(column[:_SHOWN]) for name, column in report.columns.items()}
    report.figure.set_size_inches(9, 5.5)
    top, bottom = report.figure.subplots(2)
    plot.states(shown["y"], shown["state"], ax=top)
    top.set(title="Discrete states, fitted and decoded", ylabel="observation")
    plot.path(shown["mean"], shown["std"], truth=shown["true_path"], label="ULA mean", ax=bottom)
    plot.path(shown["map"], label="MAP path", ax=bottom)
    bottom.set(title="A continuous state, from spike counts", ylabel="log rate")
    return report


def _regimes(data_key: PRNGKeyArray, fit_key: PRNGKeyArray) -> Report:
    transition = [[0.97, 0.02, 0.01], [0.03, 0.94, 0.03], [0.02, 0.04, 0.94]]
    truth = jh.HMM([1, 0, 0], transition, emissions.Normal([0.0, 2.5, 5.0], [0.8, 1.0, 1.3]))
    states, y = map(np.asarray, truth.sample(data_key, _STEPS))
    fit = jh.fit(y, emissions.Normal, num_states=3, key=fit_key)
    decoded = np.asarray(fit.model.viterbi(y).states)
    lines = [
        f"A hidden Markov model, from {_STEPS:,} steps simulated with means 0, 2.5 and 5",
        str(fit),
        f"The Viterbi path has the true state at {np.mean(decoded == states):.1%} of the steps.",
    ]
    return Report(lines, {"y": y, "true_state": states, "state": decoded}, model=fit.model)


def _firing_rate(data_key: PRNGKeyArray, sample_key: PRNGKeyArray) -> tuple[list[str], dict]:
    model = jh.StateSpaceModel(dynamics.LinearGaussian(0.97, 0.06), observations.Poisson(0.0))
    x, spikes = model.sample(data_key, _STEPS)
    windows, sampler = jh.Windows(length=500), jh.ULA(0.01, leimkuhler_matthews=True)
    result = jh.map_path(model, spikes, solver=jh.GradientDescent(), windows=windows)
    samples = jh.sample_paths(
        model, spikes, sample_key, 10_000, sampler=sampler, init=result.path, windows=windows
    )
    paths = x, spikes, result.path, samples.mean, samples.std
    x, spikes, mode, mean, std = (np.asarray(path)[:, 0] for path in paths)
    covered = np.mean(abs(x - mean) < 1.96 * std)
    lines = [
        f"A hidden log firing rate, from {spikes.sum():,.0f} spikes, in {_STEPS // 500} windows",
        f"Gradient descent took {result.steps} steps: {result.reason}. "
        f"The MAP path is proved to be within {result.error_bound:.2g} of the exact one.",
        f"Its correlation with the true path is {np.corrcoef(mode, x)[0, 1]:.2f}.",
        f"ULA's 95% band covers the true path at {covered:.1%} of the steps.",
    ]
    return lines, {"spikes": spikes, "true_path": x, "map": mode, "mean": mean, "std": std}
