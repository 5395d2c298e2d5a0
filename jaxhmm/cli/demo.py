"""A tour of both kinds of model, on simulated data."""

import jax
import numpy as np

import jaxhmm as jh
from jaxhmm import dynamics, emissions, observations, plot
from jaxhmm.cli.output import Report

_STEPS, _SHOWN = 4000, 600


def run_demo(seed: int) -> Report:
    keys = jax.random.split(jax.random.key(seed), 4)
    report = Report()
    report.figure.set_size_inches(9, 5.5)
    top, bottom = report.figure.subplots(2)

    moves = [[0.97, 0.02, 0.01], [0.03, 0.94, 0.03], [0.02, 0.04, 0.94]]
    truth = jh.HMM([1, 0, 0], moves, emissions.Normal([0.0, 2.5, 5.0], [0.8, 1.0, 1.3]))
    states, y = map(np.asarray, truth.sample(keys[0], _STEPS))
    fit = jh.fit(y, emissions.Normal, num_states=3, key=keys[1])
    decoded = np.asarray(fit.model.viterbi(y).states)
    report.model = fit.model
    report.lines += [
        f"A hidden Markov model, from {_STEPS:,} steps simulated with means 0, 2.5 and 5",
        str(fit),
        f"The Viterbi path has the true state at {np.mean(decoded == states):.1%} of the steps.",
    ]
    plot.states(y[:_SHOWN], decoded[:_SHOWN], ax=top)
    top.set(title="Discrete states, fitted and decoded", ylabel="observation")

    model = jh.StateSpaceModel(dynamics.LinearGaussian(0.97, 0.06), observations.Poisson(0.0))
    x, spikes = model.sample(keys[2], _STEPS)
    windows = jh.Windows(length=500)
    found = jh.map_path(model, spikes, solver=jh.GradientDescent(), windows=windows)
    samples = jh.sample_paths(
        model, spikes, keys[3], 10_000, sampler=jh.ULA(), init=found.path, windows=windows
    )
    paths = x, spikes, found.path, samples.mean, samples.std
    x, spikes, mode, mean, std = (np.asarray(path)[:, 0] for path in paths)
    report.lines += [
        "",
        f"A hidden log firing rate, from {spikes.sum():,.0f} spikes, in {_STEPS // 500} windows",
        f"Gradient descent took {found.steps} steps: {found.reason}. "
        f"The MAP path is proved to be within {found.error_bound:.2g} of the exact one.",
        f"Its correlation with the true path is {np.corrcoef(mode, x)[0, 1]:.2f}.",
        f"ULA's 95% band covers the true path at {np.mean(abs(x - mean) < 1.96 * std):.1%} of the "
        "steps.",
    ]
    plot.path(mean[:_SHOWN], std[:_SHOWN], truth=x[:_SHOWN], label="ULA mean", ax=bottom)
    plot.path(mode[:_SHOWN], label="MAP path", ax=bottom)
    bottom.set(title="A continuous state, from spike counts", ylabel="log rate")

    report.columns = {"y": y, "true_state": states, "state": decoded}
    report.columns |= {"spikes": spikes, "true_path": x, "map": mode, "mean": mean, "std": std}
    return report
