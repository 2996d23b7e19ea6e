import os
import socket
import subprocess
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide

import gpcox
from gpcox import kernels as k

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def process():
    counts = np.random.default_rng(0).poisson(4 * np.exp(np.sin(np.arange(40) / 4))).astype(float)
    counts[7] = np.nan
    kernel = k.Matern32(dist.LogNormal(0, 0.3), dist.LogNormal(2, 0.3))
    model = gpcox.CoxProcess(gpcox.Counts(counts, np.arange(41)), kernel)
    return model, model.fit().expected_counts()


def distance(draws, exact):
    return np.sqrt(
        np.mean(((np.mean(draws, axis=0) - exact.mean(axis=0)) / exact.std(axis=0)) ** 2)
    )


@pytest.mark.parametrize("whitened", [False, True])
@pytest.mark.slow
def test_a_process_runs_under_nuts(process, whitened):
    model, exact = process
    mcmc = MCMC(
        NUTS(model.whitened() if whitened else model),
        num_warmup=200,
        num_samples=500,
        progress_bar=False,
    )
    mcmc.run(KEY)
    assert distance(mcmc.get_samples()["expected"], exact) < 0.15
    assert mcmc.get_samples()["scale"].shape == (500,)


@pytest.mark.slow
def test_a_process_runs_under_svi_and_predictive(process):
    model, exact = process
    guide = autoguide.AutoNormal(model, init_loc_fn=numpyro.infer.init_to_median)
    result = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO(4)).run(
        KEY, 2000, progress_bar=False
    )
    draws = Predictive(model, guide=guide, params=result.params, num_samples=300)(KEY)
    assert distance(draws["expected"], exact) < 0.6
    assert float(draws["counts"].mean()) == pytest.approx(float(draws["expected"].mean()), rel=0.03)
    assert (Predictive(model, num_samples=50)(KEY)["counts"].std(axis=0) > 0).all()


SHARDED = """
import sys, jax, numpy as np
out, count, *cluster = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", int(count))
if cluster:
    address = f"127.0.0.1:{cluster[0]}"
    jax.distributed.initialize(address, 2, int(cluster[1]), coordinator_bind_address=address)
import gpcox.model.graph
gpcox.model.graph.Model.tolerates_float32 = lambda *_: False  # rounding would part the chains
counts = np.random.default_rng(0).poisson(3, (3, 30))
models = [gpcox.CoxProcess(gpcox.Counts(c, np.arange(31)), grain=1, padding=60) for c in counts]
fits = [models[0].fit(draws=64), *gpcox.fit_many(models[1:], draws=64)]
np.save(out, [fit.expected_counts() for fit in fits])
"""


@pytest.mark.slow
def test_several_devices_and_processes_agree_with_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    plain = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
    runs = {"one": [1], "four": [4], "first": [1, port, 0], "second": [1, port, 1]}
    for names in (["one", "four"], ["first", "second"]):
        commands = [
            [sys.executable, "-c", SHARDED, tmp_path / n, *map(str, runs[n])] for n in names
        ]
        processes = [subprocess.Popen(command, env=plain) for command in commands]
        try:
            assert [process.wait(240) for process in processes] == [0, 0]
        finally:
            for process in processes:
                process.kill()
    for name in runs:
        np.testing.assert_allclose(
            np.load(tmp_path / f"{name}.npy"), np.load(tmp_path / "one.npy"), rtol=1e-4
        )
