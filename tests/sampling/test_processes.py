import socket
import subprocess
import sys

import numpy as np
import pytest

SETUP = """
import jax, numpy as np, jaxhmm as jh
model = jh.StateSpaceModel(jh.dynamics.LinearGaussian(0.8, 0.36), jh.observations.Bernoulli(-1.0))

def sample(y, init, **options):
    keep = jh.Draws(10, lambda path: path.sum())
    options |= {"sampler": jh.ULA(0.02), "init": init, "keep": keep, "windows": jh.Windows(30, 8)}
    return jh.sample_paths(model, y, jax.random.key(0), 40, **options)
"""
WORKER = f"""
import sys, jax
address, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_compilation_cache", False)
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address,
                           initialization_timeout=60, cluster_detection_method="deactivate")
{SETUP}
mesh = jax.make_mesh((jax.device_count(),), ("time",))
own = np.load(f"{{folder}}/y{{rank}}.npy")
y, init = (
    jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("time")), part)
    for part in (own, np.zeros(own.shape, np.float32))
)
samples = sample(y, init, mesh=mesh)
assert not samples.mean.is_fully_replicated
np.savez(f"{{folder}}/{{rank}}", mean=samples.mean.addressable_shards[0].data, draws=samples.draws)
"""


@pytest.mark.filterwarnings("ignore:.*did not mix")
def test_two_processes_agree_with_one(tmp_path):
    y = np.random.default_rng(0).random((200, 2)) < 0.3
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for rank, part in enumerate(np.split(y, 2)):
        np.save(tmp_path / f"y{rank}.npy", part)
    command = [sys.executable, "-c", WORKER, address]
    workers = [subprocess.Popen([*command, str(rank), tmp_path]) for rank in (0, 1)]
    try:
        assert [worker.wait(200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    exec(SETUP, names := {})
    alone = names["sample"](y, np.zeros(y.shape))
    with np.load(tmp_path / "0.npz") as first, np.load(tmp_path / "1.npz") as second:
        np.testing.assert_allclose(np.r_[first["mean"], second["mean"]], alone.mean, atol=1e-5)
        np.testing.assert_allclose(second["draws"], alone.draws, atol=1e-3)
