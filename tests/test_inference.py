from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import references
import simulate
import threadpoolctl
from conftest import ROOT, approximate
from scipy import optimize, stats

import gpcox
from gpcox import kernels as k
from gpcox.backend import cores
from gpcox.inference import preconditioner, settings
from gpcox.inference.gaussian import Solver, amplitude
from gpcox.inference.solver import Metric, conjugate_gradients
from gpcox.inference.table import Table
from gpcox.inference.whitening import Whitening


def reference(name):
    return references.read(ROOT / "tests" / "references", name)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):  # as in a fit, of which these tests call the parts
        yield


@pytest.fixture(params=[((20,), 1), ((20,), 2), ((6, 5), 1)])
def gaussian(request, x64, rng, monkeypatch):
    """A small fit with a block too small to be exact, and its dense metric."""
    shape, grain = request.param
    monkeypatch.setattr(preconditioner, "block_size", lambda *_: 12)
    data = gpcox.Counts(rng.poisson(5, shape), tuple(np.arange(n + 1.0) for n in shape))
    fit = approximate(gpcox.CoxProcess(data, k.Matern32(1.0), grain=grain, padding=3), rng)
    problem, _, scale, *_ = fit.centre
    jacobian = np.asarray(
        jax.jacfwd(lambda xi: fit.centre.problem.linearise(scale * xi)[0])(fit.centre.mean)
    )
    return fit, np.eye(problem.traits.size) + jacobian.T * fit.centre.weights @ jacobian


def test_metric_and_its_solves_against_dense_algebra(gaussian, rng):
    fit, dense = gaussian
    scale, x = fit.centre.scale, rng.normal(size=len(dense))
    metric = Metric.at(
        lambda xi: fit.centre.problem.linearise(scale * xi)[0],
        fit.centre.mean,
        np.sqrt(fit.centre.weights),
    )
    np.testing.assert_allclose(metric(x), dense @ x, atol=1e-10)
    solution, _ = conjugate_gradients(
        metric, jnp.asarray(x), jnp.ones(len(x)), lambda r: r, 1e-22, 200
    )
    np.testing.assert_allclose(solution, np.linalg.solve(dense, x), atol=1e-9)
    (solved,) = fit.solver.solve(fit.centre, [(x, 0.0, 0.0, (1e-22, 0))])
    np.testing.assert_allclose(solved.x, np.linalg.solve(dense, x), atol=1e-9)
    modes, root = fit.solver.preconditioner[:2]
    root = root.apply(np.eye(len(modes))).T
    np.testing.assert_allclose(root @ root.T, np.linalg.inv(dense[np.ix_(modes, modes)]), atol=1e-9)
    white = fit.residuals(rng, 4000).x @ np.linalg.cholesky(dense)
    np.testing.assert_allclose(white.T @ white / 4000, np.eye(len(dense)), atol=0.09)


def test_whitening_knows_its_jacobian(gaussian, rng):
    fit, _ = gaussian
    problem, whitening = fit.centre.problem, Whitening.of(fit)

    @jax.jit
    def error(u, z):
        excess, point, eta = whitening.evaluate(problem, u, z)
        jacobian = jax.jacfwd(lambda z: whitening.place(problem, u, z).latents)(z)
        posterior = problem.energy(eta, point.t) + point.t @ point.t / 2
        posterior += point.latents @ point.latents / 2 - jnp.linalg.slogdet(jacobian)[1]
        return posterior - excess - (u @ u + z @ z) / 2

    first, second = (
        error(np.array([u]), rng.normal(size=problem.traits.size)) for u in (-2.0, 1.5)
    )
    assert first == pytest.approx(float(second), abs=1e-8)


def series(shape, **options):
    counts = np.random.default_rng(0).poisson(6, (len(options.get("groups", [0])), *shape))
    edges = options.pop("edges", tuple(np.arange(n + 1.0) for n in shape))
    return gpcox.Counts(counts if "groups" in options else counts[0], edges, **options)


SLOW = k.Matern52(lengthscale=dist.LogNormal(3.5, 0.1))
MODELS = {
    "blocks of cells": lambda: gpcox.CoxProcess(series((7, 5)), grain=(2, 3)),
    "interpolation": lambda: gpcox.CoxProcess(series((61, 50)), SLOW),
    "uneven bins, skewed priors": lambda: gpcox.CoxProcess(
        series((20,), edges=np.arange(21) ** 1.5),
        k.Matern32(dist.HalfCauchy(1.0)) + k.Linear() + k.Brownian(),
        intercept=dist.Uniform(-1.0, 0.5),
        covariates={"cells": np.sin, "bins": np.arange(20.0) % 3},
        coefficients={"bins": dist.StudentT(3.0)},
    ),
    "seasons, dispersion": lambda: gpcox.CoxProcess(
        series((90,)), season=[10, 17.3], likelihood="negative-binomial"
    ),
    "groups": lambda: gpcox.CoxProcess(series((9, 8), groups=["a", "b"]), k.Matern32().on(1)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_the_chains_force_against_autodiff_in_numpy_and_compiled(name, x64, rng, monkeypatch):
    fit = approximate(MODELS[name](), rng)
    problem, whitening, table = fit.centre.problem, Whitening.of(fit), Table.of(fit)
    u, z = rng.normal(size=(2, len(fit.centre.t))), rng.normal(size=(2, problem.traits.size))
    t = whitening.parameters(u)
    missed = abs(table.amplitude(t) - amplitude(problem, t)) / amplitude(problem, t).max()
    assert missed.max() < 0.03
    known = jax.tree.map(jnp.asarray, table)
    monkeypatch.setattr(type(problem), "amplitude", lambda _, t, __: known.amplitude(t))
    exact = jax.jit(jax.grad(lambda q: whitening.evaluate(problem, *q)[0].sum()))((u, z))
    compiled = jax.jit(Whitening.force)(whitening, problem, u, z, table)
    for ours, *others in zip(whitening.force(problem, u, z, table), exact, compiled):
        np.testing.assert_allclose(ours, others[0], atol=0.01)  # a prior's slope is a difference
        np.testing.assert_allclose(ours, others[1], atol=1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_push_and_pull_are_the_jacobian_and_its_transpose(name, x64, rng):
    problem, t = start_of(MODELS[name]())
    point, change = problem.amplitude(t, problem.spectra(t)) * rng.normal(
        size=(2, problem.traits.size)
    )
    weights, tangent = rng.normal(size=problem.traits.bins), problem.linearise(point)[1]
    above, below = (problem.linearise(point + h * change)[0] for h in (1e-5, -1e-5))
    pushed = tangent.apply(change)
    np.testing.assert_allclose(pushed, (above - below) / 2e-5, atol=1e-6)
    assert tangent.transpose(weights) @ change == pytest.approx(weights @ pushed)


def start_of(model):
    return model._first.layout.model, model._first.t


@pytest.mark.parametrize("shape", [(300,), (24, 20)])
def test_packets_shorten_the_solves_and_know_their_diagonal(shape, x64, rng, monkeypatch):
    monkeypatch.setattr(preconditioner, "block_size", lambda *_: 16)
    model = references.model(simulate.problem(shape, 4, 20))
    fit = approximate(model, rng)
    matrix = fit.solver.preconditioner(np.eye(fit.centre.problem.traits.size))
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-12)
    assert np.linalg.eigvalsh(matrix).min() > 0
    # Waves of opposite frequency err in opposite ways, so only sums over modes are exact.
    weights = fit.centre.scale
    assert np.diag(matrix) @ weights == pytest.approx(
        fit.solver.preconditioner.own_diagonal() @ weights
    )
    banded = fit.residuals(np.random.default_rng(1), 1)
    monkeypatch.setattr(type(fit.centre.jacobian), "packets", lambda *_: None)
    plain = fit._replace(solver=Solver.at(fit.centre)).residuals(np.random.default_rng(1), 1)
    assert np.std(banded.x - plain.x) < 0.1 * np.std(plain.x)
    assert banded.iterations < 0.6 * plain.iterations


@pytest.mark.parametrize("flaw", ["none", "bent"])
def test_compiled_chains_meet_a_reference_even_with_a_bad_table(flaw, monkeypatch, compilations):
    def bent(fit, make=Table.of):
        table = make(fit)
        return table._replace(rows=0.3 * table.rows)

    if flaw == "bent":
        monkeypatch.setattr(Table, "of", bent)
    else:
        monkeypatch.setattr(settings, "COMPILE_ABOVE", 0)
    fit = references.model(reference("coal")).fit()
    measures = references.measures(reference("coal"), fit.expected_counts(), fit.parameters)
    assert references.passes(measures) and compilations
    assert fit.diagnostics.facts["exact_steps"] < 40


def test_a_fit_gives_the_same_draws_on_any_number_of_cores(monkeypatch):
    model, draws = gpcox.CoxProcess(series((70, 60))), []
    for count in (1, 3):
        monkeypatch.setattr(cores, "CORES", count)
        draws.append(model.fit(draws=40).latents)
    np.testing.assert_array_equal(*draws)


def test_overlapping_fits_leave_the_blas_threads_as_they_found_them():
    before, model = threadpoolctl.threadpool_info(), gpcox.CoxProcess(series((20,)))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda draws: model.fit(draws=draws), (300, 3000)))
    assert threadpoolctl.threadpool_info() == before


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("name", ["coal_tutorial", "coal", "sparse", "dense"])
def test_default_fit_meets_the_references(name, seed):
    fit = references.model(reference(name)).fit(seed=seed)
    measures = references.measures(reference(name), fit.expected_counts(), fit.parameters)
    assert references.passes(measures), measures
    assert fit.diagnostics.ok
    assert ("exact_steps" in fit.diagnostics.facts) == (name != "dense")


@pytest.mark.slow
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


def test_a_prior_keeps_its_pull_however_far_the_data_drag_it():
    data = gpcox.Counts(np.full(40, 100), np.arange(41))
    fit = gpcox.CoxProcess(data, False, intercept=dist.Exponential(200.0)).fit()
    assert fit.parameters["intercept"].mean() == pytest.approx(np.log(3800 / 40), abs=0.004)


def test_a_kernel_in_jax_keeps_double_precision_on_every_core(rng, monkeypatch):
    class Own(k.Stationary):
        def correlation(self, r):
            return jnp.exp(-(r**2) / 2)

    monkeypatch.setattr(cores, "CORES", 2)
    data = gpcox.Counts(rng.poisson(1e6 * np.exp(np.sin(np.arange(2000) / 5))), np.arange(2001))
    own, built_in = (
        np.log(gpcox.CoxProcess(data, kind(1.0, 7.0)).fit(draws=200).expected_counts()).std(axis=0)
        for kind in (Own, k.SquaredExponential)
    )
    assert np.median(own / built_in) == pytest.approx(1, abs=0.03)


def test_a_rate_that_is_fixed_has_no_monte_carlo_error():
    options = {"intercept": np.log(6), "likelihood": "negative-binomial"}
    assert gpcox.CoxProcess(series((50,)), False, **options).fit().diagnostics.ok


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


def test_a_seed_reproduces_a_fit_that_compiles_nothing(rng, compilations):
    def fit(counts, seed):
        return (
            gpcox.CoxProcess(gpcox.Counts(counts, np.arange(101))).fit(seed=seed).expected_counts()
        )

    first, second = rng.poisson(2 + np.sin(np.arange(100) / 7), (2, 100))
    expected = fit(first, 1)
    np.testing.assert_array_equal(fit(first, 1), expected)
    assert not np.array_equal(fit(first, 2), expected)
    models = [gpcox.CoxProcess(gpcox.Counts(c, np.arange(101))) for c in (second, first, second)]
    models[0].fit()
    assert not compilations
    np.testing.assert_allclose(gpcox.fit_many(models)[1].expected_counts(), expected)


def test_intervals_are_calibrated():
    """Half the width would cover 59% at the level of 90%, which is seven standard errors short."""
    import calibration

    ranks = calibration.ranks("sparse 1-D", 60, draws=200)
    for name, values in ranks.items():
        assert calibration.passes(values), name
        assert not calibration.passes(stats.norm.cdf(2 * stats.norm.ppf(values))), name


@pytest.mark.parametrize("padding", [None, 220])
def test_bands_where_events_are_densest_against_dense_algebra(padding):
    """Neither interpolation nor single precision may show, over four decades of a smooth rate."""
    rng, x, kernel = np.random.default_rng(1), np.arange(3000) + 0.5, k.Matern52(2.0, 100.0)
    rate = 20 * np.exp(2 * simulate.field(x.shape, 100, rng, 2.5))
    data = gpcox.Counts(rng.poisson(rate), np.arange(3001))
    fit = gpcox.CoxProcess(data, kernel, intercept=np.log(20), grain=1, padding=padding).fit()
    expected, top, prior = fit.expected_counts(), np.argsort(rate)[-300:], kernel(x)
    gain = np.linalg.solve(prior + np.diag(1 / expected.mean(axis=0)), prior[:, top])
    exact = np.sqrt(np.diag(prior)[top] - (prior[:, top] * gain).sum(axis=0))
    assert np.mean(np.log(expected[:, top]).std(axis=0) / exact) == pytest.approx(1, abs=0.04)
