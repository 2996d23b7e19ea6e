import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import references
import simulate
from conftest import ROOT
from scipy import optimize, stats

import gpcox
from gpcox import kernels as k
from gpcox.inference import nested, preconditioner
from gpcox.inference.solver import Metric, conjugate_gradients
from gpcox.inference.whitening import Whitening


def reference(name):
    return references.read(ROOT / "tests" / "references", name)


@pytest.fixture(params=[((20,), 1), ((20,), 2), ((6, 5), 1)])
def gaussian(request, x64, rng, monkeypatch):
    """A small fit with a block too small to be exact, and its dense metric."""
    shape, grain = request.param
    monkeypatch.setattr(preconditioner, "block_size", lambda problem: 12)
    data = gpcox.Counts(rng.poisson(5, shape), tuple(np.arange(n + 1.0) for n in shape))
    problem = gpcox.CoxProcess(data, k.Matern32(1.0), grain=grain, padding=3)._layout.model
    fit = nested.approximate(problem, np.zeros(1), rng, 50, lambda text: None)
    scale = fit.local.amplitude
    jacobian = np.asarray(jax.jacfwd(lambda xi: fit.problem.log_expected(scale * xi))(fit.mean))
    return fit, np.eye(problem.size) + jacobian.T * fit.local.weights @ jacobian


def test_metric_and_its_solves_against_dense_algebra(gaussian, rng):
    fit, dense = gaussian
    scale, x = fit.local.amplitude, rng.normal(size=len(dense))
    metric = Metric.at(
        lambda xi: fit.problem.log_expected(scale * xi), fit.mean, np.sqrt(fit.local.weights)
    )
    np.testing.assert_allclose(metric(x), dense @ x, atol=1e-10)
    solution, _ = conjugate_gradients(
        metric, jnp.asarray(x), jnp.ones(len(x)), lambda r: r, 1e-22, 200
    )
    np.testing.assert_allclose(solution, np.linalg.solve(dense, x), atol=1e-9)
    (solved,) = fit.solve([(x, 0.0, 0.0, (1e-22, 0))])
    np.testing.assert_allclose(solved.x, np.linalg.solve(dense, x), atol=1e-9)
    modes, root = fit.preconditioner[:2]
    np.testing.assert_allclose(root @ root.T, np.linalg.inv(dense[np.ix_(modes, modes)]), atol=1e-9)
    white = fit.residuals(rng, 4000) @ np.linalg.cholesky(dense)
    np.testing.assert_allclose(white.T @ white / 4000, np.eye(len(dense)), atol=0.09)


def test_whitening_knows_its_jacobian(gaussian, rng):
    fit, _ = gaussian
    whitening, z = Whitening.of(fit), jnp.asarray(rng.normal(size=fit.problem.size))

    @jax.jit
    def error(u):
        jacobian = jax.jacfwd(lambda z: whitening.place(fit.problem, u, z)[0].latents)(z)
        return jnp.linalg.slogdet(jacobian)[1] - whitening.place(fit.problem, u, z)[2]

    assert error(jnp.array([-2.0])) == pytest.approx(float(error(jnp.array([1.5]))), abs=1e-8)


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("name", ["coal_tutorial", "coal", "sparse", "dense"])
def test_default_fit_meets_the_references(name, seed):
    fit = references.model(reference(name)).fit(seed=seed)
    measures = references.measures(reference(name), fit.expected_counts(), fit.parameters)
    assert references.passes(measures), measures
    assert fit.diagnostics.ok
    assert ("exact_steps" in fit.diagnostics.facts) == (name != "dense")


def test_nuts_meets_a_reference_with_real_chains():
    import arviz as az

    fit = references.model(reference("coal")).fit("nuts")
    assert references.passes(
        references.measures(reference("coal"), fit.expected_counts(), fit.parameters)
    )
    data = fit.to_arviz()
    assert data["sample_stats"]["diverging"].shape == (4, 250)
    summary = az.summary(data, var_names=["scale", "lengthscale"]).astype(float)
    assert summary["r_hat"].max() < 1.05 and summary["ess_bulk"].min() > 150


def test_map_is_the_mode_of_the_field_at_the_fitted_kernel():
    model = references.model(reference("coal"))
    fit, exact = model.fit("map"), reference("coal")["posterior"]
    scale, length = (fit.parameters[name][0] for name in ("scale", "lengthscale"))
    assert (
        abs(np.log(length) - exact["log_lengthscale"]["mean"])
        < 0.5 * exact["log_lengthscale"]["sd"]
    )
    root = np.linalg.cholesky(
        k.Matern32(scale, length)(fit.grid.centres(0)) + 1.0 + 1e-10 * np.eye(333)
    )
    level, counts = reference("coal")["priors"]["intercept"]["loc"], model.data.counts

    def expected(xi):
        return np.exp(level + root @ xi).reshape(111, 3) / 3

    def gradient(xi):
        cells = expected(xi)
        return xi + root.T @ (cells * (1 - counts / cells.sum(axis=1))[:, None]).ravel()

    best = optimize.root(gradient, np.zeros(333)).x
    np.testing.assert_allclose(fit.expected_counts()[0], expected(best).sum(axis=1), rtol=2e-3)


@pytest.mark.parametrize("prior", [dist.Uniform(-1.0, 0.5), dist.StudentT(3.0, 0.0, 0.3)])
def test_an_intercept_with_any_prior_against_quadrature(prior):
    fit = gpcox.CoxProcess(gpcox.Counts([3, 2, 4], np.arange(4)), False, intercept=prior).fit(
        draws=4000
    )
    grid = (
        np.linspace(-0.999, 0.499, 2000)
        if type(prior) is dist.Uniform
        else np.linspace(-4, 4, 2000)
    )
    weights = np.exp(np.asarray(prior.log_prob(grid)) + 9 * grid - 3 * np.exp(grid))
    mean = np.average(grid, weights=weights)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
    assert fit.parameters["intercept"].mean() == pytest.approx(mean, abs=0.1 * sd)
    assert fit.parameters["intercept"].std() == pytest.approx(sd, rel=0.1)


def test_a_large_grid_recovers_its_parameters():
    fit = references.model(simulate.problem((256, 256), 15, 2)).fit(draws=100)
    for name, truth in (("scale", 1), ("lengthscale", 15)):
        draws = fit.parameters[name]
        assert abs(draws.mean() - truth) < 3 * draws.std() < 0.25 * truth


def test_a_seed_reproduces_a_fit_and_new_data_compile_nothing(rng, compilations):
    def fit(counts, seed):
        return (
            gpcox.CoxProcess(gpcox.Counts(counts, np.arange(101))).fit(seed=seed).expected_counts()
        )

    first, second = rng.poisson(2 + np.sin(np.arange(100) / 7), (2, 100))
    expected = fit(first, 1)
    compilations.clear()
    np.testing.assert_array_equal(fit(first, 1), expected)
    assert not np.array_equal(fit(first, 2), expected)
    models = [gpcox.CoxProcess(gpcox.Counts(c, np.arange(101))) for c in (second, first, second)]
    models[0].fit()
    assert not compilations
    np.testing.assert_allclose(gpcox.fit_many(models)[1].expected_counts(), expected)


def test_intervals_are_calibrated():
    import calibration

    ranks = calibration.ranks("sparse 1-D", 60, draws=200)
    for name, values in ranks.items():
        assert stats.kstest(values, "uniform").pvalue > 0.002, name
