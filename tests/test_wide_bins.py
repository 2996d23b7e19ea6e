"""Few regions with large counts, where the posterior is a thin, curved sheet."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import shapely
import simulate
from conftest import approximate
from scipy.spatial import KDTree

import gpcox
from gpcox import kernels as k
from gpcox.inference import shear


def regions(count, typical, seed=0):
    """Cases by region, from a risk of scale 0.5 and length scale 8."""
    rng = np.random.default_rng(seed)
    towns = rng.uniform(0, 64, (count, 2))
    cells = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(towns), ordered=True))
    owner = KDTree(towns).query(np.indices((128, 128)).reshape(2, -1).T / 2 + 0.25)[1]
    risk = np.exp(simulate.field((128, 128), 16, rng) / 2).ravel()
    people = typical * np.exp(rng.normal(size=count))
    cases = rng.poisson(people * np.bincount(owner, risk) / np.bincount(owner))
    shapes = shapely.intersection(cells, shapely.box(0, 0, 64, 64))
    return gpcox.Counts.in_regions(cases, shapes, exposure=people)


@pytest.mark.slow
def test_huge_counts_converge_on_the_truth():
    data = regions(60, 500_000)
    fit = gpcox.CoxProcess(data, True).fit(draws=400)
    assert fit.diagnostics.ok
    for name, truth in (("scale", 0.5), ("lengthscale", 8)):
        low, high = np.quantile(fit.parameters[name], [0.002, 0.998])
        assert low < truth < high < 4 * low
    # The prior hardly matters, so each expected count has the gamma posterior of a lone count.
    scores = (fit.expected_counts() - data.counts) / np.sqrt(data.counts)
    assert abs(scores.mean(axis=0)).max() < 0.25
    assert scores.std() == pytest.approx(1, abs=0.04)


@pytest.mark.slow
def test_sheared_chains_agree_with_straight_ones(monkeypatch):
    kernel = k.Matern32(dist.LogNormal(-0.5, 0.3), dist.LogNormal(2, 0.3))
    model, points = (
        gpcox.CoxProcess(regions(12, 150), kernel, grain=1),
        np.arange(4, 60).reshape(2, -1).T,
    )
    monkeypatch.setattr(shear, "helps", lambda *_: True)
    fits = [model.fit(method, draws=2400) for method in ("mgvi", "nuts")]  # NUTS never shears
    samples = [np.c_[np.log(fit.rate(points)), *fit.parameters.values()] for fit in fits]
    ours, plain = samples
    assert (abs(ours.mean(axis=0) - plain.mean(axis=0)) < 0.13 * plain.std(axis=0)).all()
    np.testing.assert_allclose(ours.std(axis=0), plain.std(axis=0), rtol=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": k.Matern12()},
        {"kernel": k.SquaredExponential(1.0, 60.0), "intercept": 7.0},  # more bins than free modes
        {"kernel": k.Matern32() + k.Linear(), "intercept": dist.Uniform(4.0, 9.0)},
    ],
)
def test_the_shear_knows_its_jacobian(options, x64, rng):
    counts = rng.poisson(5000 * np.exp(np.sin(np.arange(12) / 3))).astype(float)
    counts[4] = np.nan
    model = gpcox.CoxProcess(gpcox.Counts(counts, np.arange(13) * 4), grain=4, **options)
    fit = approximate(model, rng)
    problem, coordinates = fit.centre.problem, jax.device_put(shear.Shear.of(fit, rng))

    @jax.jit
    def terms(u, z):
        jacobian = jax.jacfwd(lambda z: coordinates.evaluate(problem, u, z)[1].latents)(z)
        excess, point, eta = coordinates.evaluate(problem, u, z)
        posterior = problem.energy(eta, point.t) + point.t @ point.t / 2
        posterior += (point.latents @ point.latents - u @ u - z @ z) / 2
        return posterior - excess, jacobian

    for side in (-2.0, 1.5):
        volume, jacobian = terms(
            np.full(len(fit.centre.t), side), rng.normal(size=problem.traits.size)
        )
        assert volume == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=0.01)


def test_a_narrow_bin_with_a_rate_of_its_own_gets_a_cell():
    deaths, ages = np.array([3100, 900, 2500, 9000, 41_000]), [0, 1, 5, 15, 25, 45]
    fit = gpcox.CoxProcess(gpcox.Counts(deaths, ages)).fit(draws=200)
    np.testing.assert_allclose(fit.expected_counts().mean(axis=0), deaths, rtol=0.02)


@pytest.mark.slow
def test_so_does_one_that_stands_out_only_within_its_group():
    deaths = np.array([[1000, 400, 1500, 6000], [1000, 3800, 2500, 2000]])
    data = gpcox.Counts(deaths, [0, 5, 15, 25, 45], groups="ab")
    fit = gpcox.CoxProcess(data, k.Matern32(1.0, 10.0), group_kernel=k.Matern32(1.0, 10.0)).fit()
    np.testing.assert_allclose(fit.expected_counts().mean(axis=0), deaths, rtol=0.03)


def test_the_rate_within_a_bin_has_its_tails():
    """Two cells that share a huge count lie on a curve, which quadrature can follow."""
    data, scale = gpcox.Counts([1e6], [0, 2]), 2.5
    fit = gpcox.CoxProcess(data, k.Matern12(scale, 0.2), intercept=13.0, grain=2).fit(draws=4000)
    gaps = np.linspace(-25, 25, 5001)
    cells = np.log(1e6) - np.logaddexp(0, [gaps, -gaps]) - 13
    covariance = k.Matern12(scale, 0.2)([0.5, 1.5])
    density = np.exp(-np.vecdot(cells, np.linalg.solve(covariance, cells), axis=0) / 2)
    exact = np.interp(0.975, density.cumsum() / density.sum(), gaps)
    drawn = np.diff(np.log(fit.rate([0.5, 1.5])))
    assert np.quantile(abs(drawn), 0.95) == pytest.approx(exact, rel=0.06)


def test_the_tails_land_on_the_sheet(x64, rng):
    counts = np.array([120, 900, np.nan, 4e4, 1e6, 3e5])
    kernel = k.Matern12(dist.LogNormal(0, 0.4), dist.LogNormal(0.7, 0.5))
    model = gpcox.CoxProcess(gpcox.Counts(counts, np.arange(7)), kernel, grain=4)
    fit = approximate(model, rng)
    coordinates, problem = shear.Shear.of(fit, rng), fit.centre.problem
    positions = zip(rng.normal(size=(500, 2)), rng.normal(size=(500, problem.traits.size)))
    expected = np.exp([coordinates.evaluate(problem, *q)[2] for q in positions])
    scores = np.nanmax(abs(expected - counts) / np.sqrt(counts), axis=1)
    assert (scores > 5).mean() < 0.005
