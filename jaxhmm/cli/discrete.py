"""Fitting and decoding of chains and HMMs, from a table to a report."""

import numpy as np
from jaxtyping import PRNGKeyArray

import jaxhmm as jh
from jaxhmm import emissions, plot
from jaxhmm.cli.output import Report, first_sequence
from jaxhmm.cli.tables import Table
from jaxhmm.runtime.executor import in_background

FAMILIES = {
    "normal": emissions.Normal,
    "multivariate-normal": emissions.MultivariateNormal,
    "categorical": emissions.Categorical,
    "poisson": emissions.Poisson,
    "negative-binomial": emissions.NegativeBinomial,
    "bernoulli": emissions.Bernoulli,
    "gamma": emissions.Gamma,
    "von-mises": emissions.VonMises,
    "student-t": emissions.StudentT,
    "regression": emissions.Regression,
    "poisson-regression": emissions.PoissonRegression,
}


def fit_hmm(
    table: Table, names: list[str], sizes: list[int], stationary: bool, key: PRNGKeyArray
) -> tuple[jh.HMM, list[str]]:
    """The fit of least BIC among those with `sizes` states."""
    for name in names:
        if name not in FAMILIES:
            raise ValueError(f"The family is {name!r}, but an HMM takes: {', '.join(FAMILIES)}.")
    if len(names) not in (1, len(table.names)):
        raise ValueError(
            f"There are {len(names)} families for the columns {', '.join(table.names)}. Give one "
            "for them all, or one for each."
        )
    family = FAMILIES[names[0]] if len(names) == 1 else [FAMILIES[name] for name in names]
    options = {"inputs": table.inputs, "stationary": stationary}
    fits = jh.compare_states(table.y, family, sizes, key, **options)
    return fits.best.model, [str(fits)] * (len(sizes) > 1) + [str(fits.best)]


def decode_hmm(hmm: jh.HMM, table: Table) -> Report:
    """The Viterbi path and the smoothed probabilities."""
    y, inputs = table.y, table.inputs
    best = in_background(lambda: hmm.viterbi(y, inputs=inputs))  # The two compile side by side.
    smoothed = hmm.smooth(y, inputs=inputs)
    scores = np.asarray(smoothed.log_likelihood, float)
    if np.isneginf(scores).any():
        raise ValueError(f"No path exists: sequence {scores.argmin() + 1} is impossible.")
    states, probs = best().states, smoothed.probs
    decoded = np.asarray(states.values)
    shares = np.bincount(decoded, minlength=hmm.num_states) / len(decoded)
    report = Report(model=hmm)
    report.lines = [
        f"Log-likelihood {scores.sum():.3f}",
        "Share of the steps in each state: " + ", ".join(f"{share:.1%}" for share in shares),
    ]
    report.columns = {"state": table.per_row(states)}
    report.columns |= {f"p{k}": column for k, column in enumerate(table.per_row(probs).T)}

    report.figure.set_size_inches(9, 5)
    top, bottom = report.figure.subplots(2, sharex=True)
    plot.states(first_sequence(y), states[0], ax=top).set_xlabel("")
    top.set_ylabel(table.names[0], parse_math=False)
    if table.labels is not None and len(table.labels) <= 20:
        top.set_yticks(range(len(table.labels)), map(str, table.labels.names), parse_math=False)
    plot.state_probabilities(probs[0], ax=bottom)
    return report


def describe_chain(chain: jh.MarkovChain, table: Table) -> Report:
    """The transition matrix as a table, and the chain's long-run behaviour."""
    names = list(map(str, table.labels.names if table.labels else range(chain.num_states)))
    if len(names) != chain.num_states:
        raise ValueError(f"The model has {len(names)} labels for its {chain.num_states} states.")
    laws = np.asarray(chain.stationary_distributions())
    report = Report(model=chain)
    report.lines = [
        f"Log-likelihood {np.sum(chain.log_likelihood(table.y)):.3f}",
        *(f"Stationary law: {np.array2string(law, precision=4, threshold=20)}" for law in laws[:5]),
        f"Period {chain.period()}, mixing time {chain.mixing_time():.0f}",
    ]
    transition = np.asarray(chain.transition)
    report.columns = {"from": names}
    report.columns |= {f"to {name}": part for name, part in zip(names, transition.T, strict=True)}
    report.figure.set_size_inches(5.5, 5)
    plot.transitions(chain, names=names, ax=report.figure.subplots())
    return report
