import subprocess
import sys
import threading

import numpy as np
import pytest

import gpcox
from gpcox.backend import cores
from gpcox.model import batch

COUNTS = np.random.default_rng(0).poisson(3, (4, 30))

# No main guard, and a kernel with a parameter of its own that exists only in the script.
SCRIPT = """
import numpy as np, gpcox
from gpcox.model import batch
batch._WORKERS_ABOVE, batch.cores.CORES = 0, 2

class Own(gpcox.kernels.Stationary):
    power: float = 1.0

    def correlation(self, r):
        return (1 + r**2) ** -self.power

counts = np.random.default_rng(0).poisson(3, (3, 30))
options = {"kernel": Own(power=3.0), "covariates": {"wave": lambda x: np.sin(x / 3)}}
models = [gpcox.CoxProcess(gpcox.Counts(c, np.arange(31)), **options) for c in counts]
for seed, (fit, model) in enumerate(zip(gpcox.fit_many(models, seed=5), models), 5):
    assert fit.model is model
    np.testing.assert_allclose(fit.expected_counts(), model.fit(seed=seed).expected_counts())
"""


def models(**options):
    return [gpcox.CoxProcess(gpcox.Counts(row, np.arange(31)), **options) for row in COUNTS]


@pytest.fixture
def workers(monkeypatch):
    monkeypatch.setattr(batch, "_WORKERS_ABOVE", 0)
    monkeypatch.setattr(cores, "CORES", 2)


@pytest.mark.slow
def test_workers_give_what_a_loop_gives():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=240)


def test_a_workers_doubts_are_told_by_model(workers):
    with pytest.warns(RuntimeWarning, match="should not be trusted") as caught:
        gpcox.fit_many(models(), method="map", max_iterations=1)
    assert [str(w.message)[:7] for w in caught] == [f"Model {i}" for i in range(4)]


def test_a_model_that_cannot_travel_is_fitted_here(workers):
    lock = threading.Lock()
    held = models(covariates={"wave": lambda x: np.sin(x) + lock.locked()})
    np.testing.assert_array_equal(gpcox.fit_many(held)[3].latents, held[3].fit(seed=3).latents)


def test_no_models_give_no_fits():
    assert gpcox.fit_many([]) == []
