"""Fitting and decoding of chains and HMMs, from a table to a report."""

import numpy as np
from jaxtyping import PRNGKeyArray

import jaxhmm as jh
from jaxhmm import emissions, plot
from jaxhmm.cli.output import Report, first_sequence, per_row
from jaxhmm.cli.tables import Table

FAMILIES = {
    "normal": emissions.Normal,
    "multivariate-normal": emissions.MultivariateNormal,
    "categorical": emissions.Categorical,
    "poisson": emissions.Poisson,
    "negative-binomial": emissions.NegativeBinomial,
    "bernoulli": emissions.Bernoulli,
    "gamma": emissions.Gamma,
    "von-mises": emissions.VonMises,
}


def fit_hmm(
    table: Table, family: str, sizes: list[int], stationary: bool, key: PRNGKeyArray
) -> tuple[jh.HMM, list[str]]:
    """The fit of least BIC among those with `sizes` states."""
    if family not in FAMILIES:
        raise ValueError(f"The family is {family!r}, but an HMM takes: {', '.join(FAMILIES)}.")
    fits = jh.compare_states(table.sequences, FAMILIES[family], sizes, key, stationary=stationary)
    return fits.best.model, [str(fits)] * (len(sizes) > 1) + [str(fits.best)]


def decode_hmm(hmm: jh.HMM, table: Table) -> Report:
    """The Viterbi path and the smoothed probabilities."""
    y = table.sequences
    smoothed = hmm.smooth(y)
    scores = np.asarray(smoothed.log_likelihood, float)
    if np.isneginf(scores).any():
        raise ValueError(f"No path exists: sequence {scores.argmin() + 1} is impossible.")
    states, probs = hmm.viterbi(y).states, smoothed.probs
    decoded = np.asarray(states.values)
    shares = np.bincount(decoded, minlength=hmm.num_states) / len(decoded)
    report = Report(model=hmm)
    report.lines = [
        f"Log-likelihood {scores.sum():.3f}",
        "Share of the steps in each state: " + ", ".join(f"{share:.1%}" for share in shares),
    ]
    report.columns = {"state": per_row(table, states)}
    report.columns |= {f"p{k}": column for k, column in enumerate(per_row(table, probs).T)}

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
    laws = np.asarray(chain.stationary_distributions())
    report = Report(model=chain)
    report.lines = [
        f"Log-likelihood {np.sum(chain.log_likelihood(table.sequences)):.3f}",
        *(f"Stationary law: {np.array2string(law, precision=4, threshold=20)}" for law in laws[:5]),
        f"Period {chain.period()}, mixing time {chain.mixing_time():.0f}",
    ]
    transition = np.asarray(chain.transition)
    report.columns = {"from": names} | {
        f"to {n}": p for n, p in zip(names, transition.T, strict=True)
    }
    report.figure.set_size_inches(5.5, 5)
    plot.transitions(chain, names=names, ax=report.figure.subplots())
    return report
