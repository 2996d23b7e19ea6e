import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from scipy import stats

import gpcox
from gpcox import kernels as k
from gpcox.inference.standardise import from_normal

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


def test_the_component_serves_twice_in_one_model():
    x, kernel = np.linspace(0, 1, 12), k.Matern52(dist.HalfNormal(1.0), 0.3)
    gp = gpcox.SpectralGP(kernel, x)
    draws = Predictive(lambda: gp("f") + gp("g"), num_samples=6000)(KEY)
    assert draws.keys() == {"f", "f_scale", "f_latent", "g", "g_scale", "g_latent"}
    both = np.cov(np.hstack([draws["f"], draws["g"]]).T)
    np.testing.assert_allclose(both, np.kron(np.eye(2), k.Matern52(1.0, 0.3)(x)), atol=0.12)


def test_mgvi_is_exact_for_a_linear_gaussian_model(rng, x64):
    design, y = rng.normal(size=(20, 4)), rng.normal(size=20)

    def model(design, y):
        b = numpyro.sample("b", dist.Normal(1.0, 2.0).expand([4]))
        numpyro.sample("y", dist.Normal(design @ b, 0.5), obs=y)

    covariance = np.linalg.inv(design.T @ design / 0.25 + np.eye(4) / 4)
    mean = covariance @ (design.T @ y / 0.25 + 1 / 4)
    mgvi = gpcox.MGVI(model)
    state, loss = mgvi.update(mgvi.init(KEY, design, y))
    np.testing.assert_allclose(mgvi.centre(state)["b"], mean, atol=1e-6)
    draws = mgvi.get_samples(KEY, state, 8000)["b"]
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.06 * covariance.max())
    result = mgvi.run(KEY, 10, design, -y, progress_bar=False)
    assert result.converged and np.isfinite(loss)
    np.testing.assert_allclose(
        mgvi.centre(result.state)["b"], 2 * covariance.sum(1) / 4 - mean, atol=1e-6
    )


@pytest.mark.parametrize(
    "law",
    [
        lambda b: dist.Poisson(jnp.exp(b)),
        lambda b: dist.NegativeBinomial2(jnp.exp(b), 3.0),
        lambda b: dist.Bernoulli(logits=b),
        lambda b: dist.Binomial(5, jax.nn.sigmoid(b)),
        lambda b: dist.Normal(0.0, jnp.exp(b)),
    ],
)
def test_mgvi_against_quadrature(law, x64):
    y, prior = law(0.7).sample(KEY, (300,)), dist.Gamma(2.0, 2.0)
    mgvi = gpcox.MGVI(lambda: numpyro.sample("y", law(numpyro.sample("b", prior)), obs=y))
    draws = mgvi.get_samples(KEY, mgvi.run(KEY, 20, progress_bar=False).state, 2000)["b"]
    grid = jnp.linspace(0.01, 2, 1000)
    weights = jax.nn.softmax(law(grid[:, None]).log_prob(y).sum(1) + prior.log_prob(grid))
    mean = weights @ grid
    sd = float(jnp.sqrt(weights @ (grid - mean) ** 2))
    assert draws.mean() == pytest.approx(float(mean), abs=0.2 * sd)
    assert draws.std() == pytest.approx(sd, rel=0.12)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dist.Beta(2.0, 5.0), stats.beta(2, 5)),
        (dist.StudentT(4.0, 100.0, 3.0), stats.t(4, 100, 3)),
        (dist.Gamma(3.0, 2.0), stats.gamma(3, scale=0.5)),
        (dist.HalfCauchy(2.0), stats.halfcauchy(scale=2)),
        (dist.Uniform(1.0, 3.0), stats.uniform(1, 2)),
        (dist.LogNormal(1.0, 0.5), stats.lognorm(0.5, scale=np.e)),
    ],
)
def test_priors_map_to_standard_normals(ours, theirs, x64):
    z = jnp.linspace(-4, 4, 8)
    exact = theirs.ppf(stats.norm.cdf(z))
    np.testing.assert_allclose(from_normal(ours, z), exact, rtol=1e-6)
    slope = jax.grad(lambda z: from_normal(ours, z).sum())(z)
    np.testing.assert_allclose(slope, stats.norm.pdf(z) / theirs.pdf(exact), rtol=1e-5)
    assert np.isfinite(from_normal(ours, jnp.array([-12.0, 12.0]))).all()


@pytest.mark.parametrize(
    "site",
    [
        lambda: numpyro.sample("odd", dist.Poisson(1.0)),
        lambda: numpyro.sample("odd", dist.Dirichlet(np.ones(3))),
        lambda: numpyro.sample("odd", dist.Laplace(), obs=1.0),
        lambda: numpyro.factor("odd", 1.0),
        lambda: numpyro.param("odd", 1.0),
        lambda: numpyro.sample("odd", dist.Beta(jnp.exp(numpyro.sample("a", dist.Normal())), 2.0)),
    ],
)
def test_mgvi_refuses_by_site_name(site):
    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal())), obs=0.0)
        site()

    with pytest.raises(ValueError, match="'odd'"):
        gpcox.MGVI(handlers.seed(model, 0)).init(KEY)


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
