import os
import sys
from pathlib import Path

# With a worker on every core, their own threads would only spin against each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import matplotlib
import numpy as np
import pytest

import gpcox
from gpcox.backend import cores
from gpcox.inference import nested

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "benchmarks"))
matplotlib.use("agg")
if "PYTEST_XDIST_WORKER" in os.environ:
    cores.CORES = 1


def approximate(model, rng):
    """The Gaussian on a model's first layout."""
    with np.errstate(all="ignore"):
        return nested.approximate(model._first.layout.model, nested.Start(model._first.t), rng, 50)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The command line keeps compiled code per user. Tests must not fill that cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def coal():
    return gpcox.CoxProcess(gpcox.datasets.coal_mining()).fit()


@pytest.fixture
def compilations():
    """A list that grows by one with every XLA compilation."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
