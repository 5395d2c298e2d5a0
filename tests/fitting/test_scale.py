"""Fits across devices and processes, over data in chunks, and from a checkpoint."""

import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import jaxhmm as jh
from jaxhmm import emissions
from jaxhmm.runtime.checkpoint import Checkpoint
from jaxhmm.runtime.tuning import tuned

OPTIONS = {"max_steps": 4, "tol": 0}


def assert_same(fit, other):
    np.testing.assert_allclose(fit.history, other.history, 2e-6)
    np.testing.assert_allclose(fit.model.transition, other.model.transition, atol=1e-5)
    np.testing.assert_allclose(fit.model.emission.mean, other.model.emission.mean, atol=1e-4)
    assert fit.num_observations == other.num_observations


@pytest.fixture(scope="module")
def noisy(three_levels):
    """Data in which the states are uncertain, so that the messages across a cut matter."""
    return np.float32(three_levels[1] + np.random.default_rng(1).normal(0, 6, 120))


def test_a_mesh_that_does_not_divide_the_data(start, noisy):
    y, mesh = [noisy[:7], noisy[7:118]], jax.sharding.Mesh(jax.devices()[:3], ("time",))
    assert_same(jh.fit_em(start, y, mesh=mesh, **OPTIONS), jh.fit_em(start, y, **OPTIONS))


def test_a_memory_map_is_read_in_chunks(start, noisy, tmp_path):
    noisy = np.tile(noisy, 3)
    whole = jh.fit_em(start, noisy, **OPTIONS)
    np.save(tmp_path / "y.npy", noisy)
    with tuned(chunk_numbers=512, thread_steps=128, cores=1):
        assert_same(jh.fit_em(start, np.load(tmp_path / "y.npy", mmap_mode="r"), **OPTIONS), whole)


def test_gradients_refuse_data_beyond_memory(start):
    with pytest.raises(ValueError, match="GB of memory"):
        jh.fit_gradient(start, np.broadcast_to(np.float32(0), (2 * 10**9 * 100,)))


@pytest.mark.parametrize("method", ["fit", "fit_em", "fit_gradient"])
def test_an_interrupted_fit_resumes_to_the_same_result(
    method, start, noisy, key, tmp_path, monkeypatch, capsys
):
    adam = optax.adam(0.05)
    run = {
        "fit": lambda y, **more: jh.fit(y, emissions.Normal, 3, key, **more),
        "fit_em": lambda y, **more: jh.fit_em(start, y, 600, 0, **more),
        "fit_gradient": lambda y, **more: jh.fit_gradient(
            start, y, adam, max_steps=600, tol=0, **more
        ),
    }[method]
    save, saves = Checkpoint.save, []

    def save_and_die(self, state, force):
        save(self, state, force=True)
        saves.append(state)
        if len(saves) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_and_die)
    alone = run(noisy, checkpoint=None)
    with pytest.raises(KeyboardInterrupt):
        run(noisy, checkpoint=tmp_path / "state")
    resumed = run(noisy, checkpoint=tmp_path / "state", progress=True)
    assert method == "fit" or len(saves) == 3
    assert "%|" in capsys.readouterr().err
    np.testing.assert_array_equal(resumed.history, alone.history)
    np.testing.assert_array_equal(resumed.model.emission.mean, alone.model.emission.mean)
    with pytest.raises(ValueError, match="not from a run with this model"):
        run(noisy + 1, checkpoint=tmp_path / "state")


WORKER = """
import sys, jax, numpy as np
address, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_compilation_cache", False)
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address,
                           initialization_timeout=60, cluster_detection_method="deactivate")
import jaxhmm as jh
mesh = jax.make_mesh((jax.device_count(),), ("time",))
rows = jax.NamedSharding(mesh, jax.P("time"))
y = jax.make_array_from_process_local_data(rows, np.load(f"{folder}/y{rank}.npy"))
start = jh.HMM(np.ones(3) / 3, 0.7 * np.eye(3) + 0.1, jh.emissions.Normal([1.0, 8, 22], 2.0))
np.save(f"{folder}/history{rank}.npy", jh.fit_em(start, y, 4, 0, mesh=mesh).history)
states = start.viterbi(y, mesh=mesh).states
np.save(f"{folder}/states{rank}.npy", states.addressable_shards[0].data)
"""


def test_two_processes_agree_with_one(start, noisy, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for rank, part in enumerate(np.split(noisy, 2)):
        np.save(tmp_path / f"y{rank}.npy", part[:, None])
    children = [
        subprocess.Popen([sys.executable, "-c", WORKER, address, rank, tmp_path]) for rank in "01"
    ]
    try:
        assert [child.wait(200) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
    for rank in "01":
        history = np.load(tmp_path / f"history{rank}.npy")
        np.testing.assert_allclose(history, jh.fit_em(start, noisy, **OPTIONS).history, 2e-6)
    states = np.concatenate([np.load(tmp_path / f"states{rank}.npy") for rank in "01"])
    np.testing.assert_array_equal(states, start.viterbi(noisy).states)
