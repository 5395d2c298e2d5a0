"""The command line, each time in a fresh process: start-up and compilation are included."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxhmm as jh
from benchmarks.harness import Row

GROUP, ROWS = "The command line", 1_000_000
OURS = "from jaxhmm.cli import main; main()"
# The same table of results, without the figure.
THEIRS = """
import numpy as np, pandas as pd
from hmmlearn.hmm import GaussianHMM
table, hmm = pd.read_csv("data.csv"), GaussianHMM(3, implementation="scaling")
hmm.startprob_, hmm.transmat_ = np.full(3, 1 / 3), 0.97 * np.eye(3) + 0.01
hmm.means_, hmm.covars_ = np.array([[0.0], [3], [6]]), np.ones((3, 1))
table["state"] = hmm.predict(table[["y"]])
table[["p0", "p1", "p2"]] = hmm.predict_proba(table[["y"]])
table.to_csv("theirs.csv", index=False, float_format="%.7g")
"""


def run(peers):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        first, again = (_seconds(folder, OURS, "--help") for _ in range(2))
        yield Row(GROUP, "--help", again, first, note="the first call writes Python's bytecode")
        yield _decode(folder, peers)
        yield Row(GROUP, "demo", _seconds(folder, OURS, "demo --out demo"))


def _decode(folder, peers):
    emission = jh.emissions.Normal([0.0, 3.0, 6.0], 1.0)
    jh.save(jh.HMM(np.full(3, 1 / 3), 0.97 * np.eye(3) + 0.01, emission), folder / "model.npz")
    y = np.random.default_rng(0).normal(3 * (np.arange(ROWS) // 70 % 3))
    lines = (f"{step},{value:.4f}\n" for step, value in enumerate(y.tolist()))
    (folder / "data.csv").write_text("step,y\n" + "".join(lines))
    seconds = _seconds(folder, OURS, "decode model.npz data.csv --column y --out ours")
    row = Row(GROUP, f"decode, {ROWS:,} rows", seconds)
    if peers:
        _seconds(folder, "import pandas, hmmlearn.hmm")
        row.peers["pandas and hmmlearn"] = _seconds(folder, THEIRS)
        files = (folder / "ours" / "results.csv", folder / "theirs.csv")
        ours, theirs = (np.loadtxt(file, delimiter=",", skiprows=1) for file in files)
        np.testing.assert_allclose(ours[:, 3:], theirs[:, 3:], atol=1e-4)
        assert np.mean(ours[:, 2] != theirs[:, 2]) < 1e-4
    return row


def _seconds(folder, program, arguments=""):
    # The package is found wherever this process found it.
    source = f"import sys; sys.path.insert(0, {str(Path(jh.__file__).parents[1])!r})\n{program}"
    # Bytecode is kept between runs, as after `pip install`, but XLA's programs are not.
    unwanted = ("PYTHONDONTWRITEBYTECODE", "JAX_COMPILATION_CACHE_DIR")
    settings = {name: value for name, value in os.environ.items() if name not in unwanted}
    settings["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    command, start = [sys.executable, "-c", source, *arguments.split()], time.perf_counter()
    subprocess.run(command, cwd=folder, env=settings, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start
