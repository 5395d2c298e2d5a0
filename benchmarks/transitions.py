"""Semi-Markov chains beside R's mhsmm, and continuous time beside R's msm.

The peers run if `Rscript` is on the path, with those packages. The heart transplants are read from
the folder that `JAXHMM_TEST_DATA` names.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxhmm as jh
from benchmarks.harness import Row, measure
from jaxhmm import emissions, transitions

STEPS, LONGEST = 100_000, 120
EMBEDDED = np.array([[0, 0.7, 0.3], [0.5, 0, 0.5], [0.4, 0.6, 0]])
MEANS = np.array([10.0, 30.0, 60.0])
REVERSIBLE = np.array([[0, 0.25, 0, 0.25], [0.166, 0, 0.166, 0.166], [0, 0.25, 0, 0.25], [0] * 4])
PROGRESSIVE = np.array([[0, 0.148, 0, 0.0171], [0, 0, 0.202, 0.081], [0, 0, 0, 0.126], [0] * 4])
ERRORS = np.array([[0.9, 0.1, 0, 0], [0.1, 0.8, 0.1, 0], [0, 0.1, 0.9, 0], [0, 0, 0, 1]])
PANELS = ["exact deaths", "exact deaths, by sex", "misclassified"]
# R's least time of three.
TIMED = "timed <- function(f) min(replicate(3, system.time(f())[[3]]))"


def run(peers):
    peers = peers and shutil.which("Rscript") is not None
    yield from durations(peers)
    if "JAXHMM_TEST_DATA" in os.environ:
        yield from panels(peers)


def in_r(script):
    """The numbers that the script prints."""
    command = ["Rscript", "-e", f"options(digits = 12, warn = -1); {TIMED}; {script}"]
    return list(map(float, subprocess.check_output(command, text=True).split()))


def r_matrix(rows):
    return f"matrix(c({', '.join(map(str, np.ravel(rows)))}), {len(rows)}, byrow = TRUE)"


def durations(peers):
    normal = emissions.Normal([0.0, 2.0, 4.0], 1.0)
    poisson = transitions.SemiMarkov(EMBEDDED, emissions.Poisson(MEANS))
    free = poisson.replace(durations=emissions.Categorical(poisson.stay_probabilities(LONGEST)))
    y = np.asarray(jh.HMM(np.ones(3) / 3, poisson, normal).sample(jax.random.key(0), STEPS)[1])
    laws = {
        "Poisson": (
            poisson,
            f"lambda = c{tuple(MEANS.tolist())}, shift = rep(1, 3), type = 'poisson'",
        ),
        "free": (
            free,
            f"d = outer(0:{LONGEST - 1}, c{tuple(MEANS.tolist())}, dpois), type = 'nonparametric'",
        ),
    }
    for name, (stays, sojourn) in laws.items():
        hmm, theirs = jh.HMM(np.ones(3) / 3, stays, normal), [None] * 3
        if peers:
            with tempfile.NamedTemporaryFile() as file:
                np.savetxt(file.name, y)
                value, *theirs = in_r(
                    f"suppressMessages(library(mhsmm)); y <- scan('{file.name}', quiet = TRUE); "
                    f"m <- hsmmspec(rep(1 / 3, 3), {r_matrix(EMBEDDED)}, list(mu = c(0, 2, 4), "
                    f"sigma = rep(1, 3)), list({sojourn}), dnorm.hsmm, mstep = mstep.norm); "
                    f"em <- function(n) hsmmfit(y, m, maxit = n, M = {LONGEST}); f <- em(1); "
                    "cat(f$loglik[1], timed(function() em(1)), timed(function() em(2)), "
                    "timed(function() predict(f, y)))"
                )
            np.testing.assert_allclose(hmm.log_likelihood(y), value, rtol=1e-5)
        few, many = (measure(lambda n=n, m=hmm: jh.fit_em(m, y, n, 0), 3)[1:] for n in (2, 12))
        group = f"Semi-Markov: {STEPS:,} steps, 3 states, stays up to {LONGEST}"
        peer = {"mhsmm": theirs[1] - theirs[0]} if peers else {}
        yield Row(group, f"a further EM step, {name} stays", (many[0] - few[0]) / 10, few[1], peer)
        times = measure(lambda m=hmm: m.viterbi(y))[1:]
        yield Row(group, f"Viterbi, {name} stays", *times, {"mhsmm": theirs[2]} if peers else {})


def panel_fit(case):
    visits = pd.read_csv(Path(os.environ["JAXHMM_TEST_DATA"]) / "cav.csv")
    patients, by_sex = visits.assign(state=visits.state - 1).groupby("PTNUM"), "sex" in case
    rates, seen = (PROGRESSIVE, ERRORS) if case == "misclassified" else (REVERSIBLE, np.eye(4))
    chain = transitions.ContinuousTime(rates, np.zeros((4, 4)) if by_sex else None, exact=3)
    start, inputs = jh.HMM([1, 0, 0, 0], chain, emissions.Categorical(seen)), patients.sex
    return lambda: jh.fit_em(
        start, patients.state, times=patients.years, inputs=inputs if by_sex else None
    )


def panels(peers):
    for case in PANELS:
        call, theirs = panel_fit(case), [None] * 2
        fit, seconds, _ = measure(call, 1)
        with_intervals = measure(lambda call=call: call().intervals(), 1)[1]
        command = [sys.executable, "-m", __name__, case]
        first = min(float(subprocess.check_output(command)) for _ in range(3))
        if peers:
            more = {"exact deaths": "", "exact deaths, by sex": ", covariates = ~sex"}
            more = more.get(case, f", ematrix = {r_matrix(ERRORS)}")
            rates = r_matrix(PROGRESSIVE if case == "misclassified" else REVERSIBLE)
            value, *theirs = in_r(
                "library(msm); f <- function(errors) msm(state ~ years, PTNUM, cav, "
                f"qmatrix = {rates}, deathexact = 4, hessian = errors{more}); "
                "cat(f(FALSE)$minus2loglik, timed(function() f(FALSE)), timed(function() f(TRUE)))"
            )
            np.testing.assert_allclose(-2 * fit.log_likelihood, value, atol=1e-3)
        group, peer = (
            "Continuous time: 2,846 visits after heart transplants",
            [{"msm": x} if peers else {} for x in theirs],
        )
        yield Row(group, case, seconds, first, peer[0])
        yield Row(group, f"{case}, with intervals", with_intervals, None, peer[1])


if __name__ == "__main__":
    call, start = panel_fit(sys.argv[1]), time.perf_counter()
    call()
    print(time.perf_counter() - start)
