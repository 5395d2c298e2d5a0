import socket
import subprocess
import sys
import time
import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from jaxhmm.runtime.files import atomic_write
from tests.statespace.dense import Reference, rms

SPIKES = Reference("Bernoulli", 0.8, 0.36, offset=-1.0)
Y = np.random.default_rng(0).random((200, 2)) < 0.3
PREAMBLE = """
import sys, jax, numpy as np, jaxhmm as jh
from jaxhmm import dynamics, observations
model = jh.StateSpaceModel(dynamics.LinearGaussian(0.8, 0.36), observations.Bernoulli(-1.0))
"""


def launch(script, *arguments):
    return subprocess.Popen([sys.executable, "-c", script, *map(str, arguments)])


def test_files_on_both_sides_are_never_held_whole(tmp_path):
    np.save(tmp_path / "y.npy", np.tile(Y, (100, 40)))
    y = np.load(tmp_path / "y.npy", mmap_mode="r")
    out = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, y.shape)
    options = {"out": out, "memory": 3e6, "windows": jh.Windows(400, 40)}
    jh.map_path(SPIKES.model(), y, **options)
    tracemalloc.start()
    result = jh.map_path(SPIKES.model(), y, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.converged and result.path is out and peak < out.nbytes / 3
    periodic = SPIKES.solve(np.tile(Y, (3, 1)))[0][200:400]
    assert rms(np.load(tmp_path / "x.npy")[200:-200] - np.tile(periodic, (98, 40))) < 1e-4


def test_what_cannot_fit_is_refused_at_once():
    y = np.broadcast_to(False, (10**7, 10**5))
    with pytest.raises(ValueError, match=r"GB of memory.*Windows"):
        jh.map_path(SPIKES.model(), y, windows=None)
    with pytest.raises(ValueError, match=r"GB of memory.*out="):
        jh.map_path(SPIKES.model(), y, windows=jh.Windows(16, 4))


def test_a_killed_run_resumes_to_the_same_path(tmp_path, capsys):
    file = tmp_path / "run"
    np.save(tmp_path / "y.npy", Y)
    # The step limit is no part of a run's identity, so this one cannot end before it is killed.
    script = "jh.map_path(model, np.load(sys.argv[1]), 0, solver=jh.Accelerated(1e-6, 0.5),"
    script += "windows=jh.Windows(50, 6), max_steps=10**9, checkpoint=sys.argv[2])"
    child = launch(PREAMBLE + script, tmp_path / "y.npy", file)
    try:
        while not file.exists() and child.poll() is None:
            time.sleep(0.005)
    finally:
        child.kill()
        child.wait()

    def run(y=Y, **options):
        solver, windows = jh.Accelerated(1e-6, 0.5), jh.Windows(50, 6)
        with pytest.warns(RuntimeWarning, match="max_steps"):
            return jh.map_path(SPIKES.model(), y, 0, solver=solver, windows=windows, **options)

    reached = int(run(max_steps=1, checkpoint=file).steps)
    resumed = run(max_steps=reached + 500, checkpoint=file, progress=True)
    assert reached > 1 and "MAP path" in capsys.readouterr().err
    assert_array_equal(resumed.path, run(max_steps=reached + 500).path)
    with pytest.raises(ValueError, match="not from a run with this model"):
        jh.map_path(SPIKES.model(), ~Y, checkpoint=file)


def test_two_processes_agree_with_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    start = """
import sys, jax
address, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_compilation_cache", False)
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address,
                           initialization_timeout=60, cluster_detection_method="deactivate")
"""
    solve = """
mesh = jax.make_mesh((jax.device_count(),), ("time",))
rows = jax.NamedSharding(mesh, jax.P("time"))
y = jax.make_array_from_process_local_data(rows, np.load(f"{folder}/y{rank}.npy"))
result = jh.map_path(model, y, windows=jh.Windows(30, 8), mesh=mesh)
assert result.converged and not result.path.is_fully_replicated
np.save(f"{folder}/x{rank}.npy", result.path.addressable_shards[0].data)
"""
    for rank, part in enumerate(np.split(Y, 2)):
        np.save(tmp_path / f"y{rank}.npy", part)
    children = [launch(start + PREAMBLE + solve, address, rank, tmp_path) for rank in (0, 1)]
    try:
        assert [child.wait(200) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
    joined = np.concatenate([np.load(tmp_path / f"x{rank}.npy") for rank in (0, 1)])
    alone = jh.map_path(SPIKES.model(), Y, windows=jh.Windows(30, 8))
    assert_allclose(joined, alone.path, atol=1e-5)


def test_devices_exchange_only_their_edges():
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    mesh = jax.make_mesh((4,), ("time",))

    def path(y):
        return jh.map_path(SPIKES.model(), y, windows=jh.Windows(50, 8), mesh=mesh).path

    y = jax.device_put(Y, jax.NamedSharding(mesh, jax.P("time")))
    lines = jax.jit(path).lower(y).as_text().splitlines()
    permutes = [line for line in lines if "collective_permute" in line]
    # Each device holds 50 rows, of which its neighbours see 9 while they solve.
    assert any("tensor<9x2xf32>" in line for line in permutes)
    assert not any(
        "tensor<50x" in line for line in permutes + [x for x in lines if "all_gather" in x]
    )


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (file := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(file) as draft:
        draft.write(b"new")
        raise KeyboardInterrupt
    assert file.read_bytes() == b"old" and list(tmp_path.iterdir()) == [file]
