"""Fitting and decoding of state-space models, from a table to a report."""

import functools

import numpy as np
from jaxtyping import PRNGKeyArray
from scipy import special

import jaxhmm as jh
from jaxhmm import dynamics, observations, plot
from jaxhmm.cli.output import Report, first_sequence
from jaxhmm.cli.tables import Table

FAMILIES = ("normal", "poisson", "negative-binomial", "bernoulli")


def starting_model(table: Table, family: str, random_walk: bool) -> jh.StateSpaceModel:
    """A model on the scale of the data, with one state for each column."""
    if family not in FAMILIES:
        choices = ", ".join(FAMILIES)
        raise ValueError(f"The family is {family!r}, but a continuous state takes: {choices}.")
    values = np.stack(list(table.data.values()), 1)
    mean, spread = np.nanmean(values, 0), np.full(values.shape[1], 0.7)
    weights = np.zeros((len(mean), len(table.covariates))) if table.covariates else None
    if family == "normal":
        spread *= np.where(np.nanstd(values, 0) > 0, np.nanstd(values, 0), 1)
        build, level = functools.partial(observations.Normal, spread), mean
    elif family == "bernoulli":
        build, level = observations.Bernoulli, special.logit(mean.clip(1e-6, 1 - 1e-6))
    else:
        dispersed = functools.partial(observations.NegativeBinomial, np.full_like(mean, 5))
        build = observations.Poisson if family == "poisson" else dispersed
        level = np.log(mean.clip(1e-6))
    # A random walk finds its own level, which would leave an offset undetermined.
    observation = build(offset=None if random_walk else level, weights=weights)
    if random_walk:
        return jh.StateSpaceModel(dynamics.RandomWalk(0.05 * spread**2), observation)
    autoregression = dynamics.LinearGaussian(np.full_like(mean, 0.8), 0.36 * spread**2)
    return jh.StateSpaceModel(autoregression, observation)


def decode_path(
    model: jh.StateSpaceModel, table: Table, key: PRNGKeyArray, solving: dict, sampling: dict | None
) -> Report:
    """The MAP path, and with `sampling` the posterior's mean and standard deviation."""
    y, inputs = table.y, table.inputs
    mode = jh.map_path(model, y, inputs=inputs, **solving)
    report, paths = Report(model=model), {"map": mode.path}
    report.lines = [f"MAP path: after {mode.steps} steps, {mode.reason}."]
    if np.isfinite(mode.error_bound):
        report.lines[0] += f" Its distance from the exact path is at most {mode.error_bound:.2g}."
    report.figure.set_size_inches(9, 5)
    top, bottom = report.figure.subplots(2, sharex=True)
    plot.path(first_sequence(y), label="data", ax=top).set_xlabel("")
    top.set_ylabel(table.names[0], parse_math=False)
    if sampling is not None:
        samples = jh.sample_paths(model, y, key, inputs=inputs, **sampling)
        paths |= {"mean": samples.mean, "std": samples.std}
        report.lines += [f"Sampling: {samples.reason}."]
        if samples.effective_size is not None:
            size = np.median(np.asarray(samples.effective_size.values))
            report.lines[-1] += f" Median effective sample size {size:.0f}."
        band = first_sequence(samples.mean), first_sequence(samples.std)
        plot.path(*band, label="posterior mean", ax=bottom)
    plot.path(first_sequence(mode.path), label="MAP path", ax=bottom)
    for name, path in paths.items():
        report.columns |= {f"{name}{k}": column for k, column in enumerate(table.per_row(path).T)}
    return report
