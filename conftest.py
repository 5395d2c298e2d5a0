"""Settings and fixtures for the tests and the doctests."""

import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=10, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=300, **_COMMON)
settings.load_profile("quick")


_folders_seen = set()


@pytest.fixture(scope="module", autouse=True)
def fresh_programs(request):
    """Drops the compiled programs in each new folder: a process has room for only so many."""
    if request.path.parent not in _folders_seen and "tests" in request.path.parts:
        _folders_seen.add(request.path.parent)
        jax.clear_caches()


@pytest.fixture(params=["float32", "float64"])
def precision(request):
    """Runs the test in both precisions."""
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def data_folder():
    """The folder of real data sets, which the project may not redistribute."""
    if "JAXHMM_TEST_DATA" not in os.environ:
        pytest.skip("JAXHMM_TEST_DATA is not set")
    return Path(os.environ["JAXHMM_TEST_DATA"])


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles a program."""
    seen = []

    def record(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record)
    yield seen
    jax.monitoring.unregister_event_duration_listener(record)
