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


def pytest_addoption(parser):
    parser.addoption(
        "--optimise", action="store_true", help="let XLA optimise every program, as for users"
    )


def pytest_configure(config):
    if not config.getoption("optimise"):
        # In the environment, so that the tests' own subprocesses follow.
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"
        if jax.__version_info__ < (0, 11):
            flags = os.environ.get("XLA_FLAGS", "")
            os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false".strip()


@pytest.fixture(autouse=True)
def optimisation(request):
    """Most tests spend their time compiling, so only those that compute for long optimise."""
    wanted = request.config.getoption("optimise") or request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", not wanted)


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
