"""Each kind of data and of model term, against the truth that made the data."""

import arviz as az
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import shapely
import xarray as xr
from scipy import optimize

import gpcox
from gpcox import Counts, CoxProcess, Events
from gpcox import kernels as k


def covers(draws, truth, sds=3.5):
    return bool((abs(draws.mean(axis=0) - truth) < sds * draws.std(axis=0)).all())


def test_covariates_and_exposure_give_poisson_regression(rng):
    edges = np.cumsum(rng.uniform(0.5, 3, 81))
    x, exposure = 1000 + 50 * rng.normal(size=80), rng.uniform(10, 30, 80)
    effort = exposure * np.diff(edges)
    counts = rng.poisson(effort * np.exp(0.01 * (x - 1000)))
    design = np.column_stack([np.ones(80), x - 1000])
    best = optimize.root(lambda b: design.T @ (counts - effort * np.exp(design @ b)), [0, 0.01]).x
    errors = np.sqrt(np.diag(np.linalg.inv(design.T * counts @ design)))
    fit = CoxProcess(Counts(counts, edges, exposure=exposure), False, covariates={"x": x}).fit()
    assert fit.parameters["x"].mean() == pytest.approx(best[1], abs=0.15 * errors[1])
    assert fit.parameters["x"].std() == pytest.approx(errors[1], rel=0.1)
    assert covers(fit.parameters["intercept"], best[0] - 1000 * best[1], 0.2)
    np.testing.assert_allclose(
        fit.total((edges[3], edges[9])).draws, fit.expected_counts()[:, 3:9].sum(1)
    )
    with pytest.raises(ValueError, match="not known outside"):
        fit.forecast(4)
    ahead = fit.forecast(4, step=2, exposure=[1, 2], covariates={"x": [1000, 1100]}).expected.mean
    np.testing.assert_allclose(ahead, [2, 4 * np.e], rtol=0.1)


def test_rasters_and_functions_agree(rng):
    centres = np.arange(0.125, 10, 0.25)
    raster = xr.DataArray(
        np.add.outer(-centres[::-1], centres) / 5, {"y": centres[::-1], "x": centres}
    )
    points = rng.uniform(0, 10, (20_000, 2))
    events = Events(
        points[rng.random(20_000) < np.exp((points[:, 0] - points[:, 1]) / 10 - 1)], [(0, 10)] * 2
    )
    slopes = [
        CoxProcess(events, False, covariates={"c": c}).fit().parameters["c"]
        for c in (raster, lambda x, y: (x - y) / 5)
    ]
    assert covers(slopes[0], 0.5) and covers(slopes[0], slopes[1].mean(), 0.3)


def test_live_time_scales_the_rate():
    edges = pd.date_range("2020-01-01", periods=11, freq="D")
    data = Counts(np.full(10, 600), edges, live_time=pd.Timedelta("6h"), unit="hour")
    assert CoxProcess(data, False).fit().rate(["2020-01-05"]).mean() == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize("drift", [False, True])
def test_a_season_is_recovered_and_continues(drift, rng):
    edges = pd.date_range("2015-01-05", periods=271, freq="7D")
    season = 0.8 * np.sin(2 * np.pi * (7 * np.arange(322) + 3.5) / 365.2425)
    counts = rng.poisson(30 * np.exp(season[:270]))
    fit = CoxProcess(Counts(counts, edges), season="1 year", drift=drift).fit(draws=300)
    found = fit.component("season", edges[:-1] + pd.Timedelta("84h")).mean
    np.testing.assert_allclose(found - found.mean(), season[:270] - season[:270].mean(), atol=0.15)
    ahead = fit.forecast("52 weeks")
    np.testing.assert_allclose(ahead.expected.median, 30 * np.exp(season[270:]), rtol=0.2)
    assert ahead.to_frame()["start"][0] == edges[-1]


def test_a_daily_season_follows_the_local_clock(rng):
    days = pd.date_range("2021-03-01", "2021-04-30")
    local = days.repeat(20) + pd.to_timedelta(rng.normal(12, 1.5, 20 * len(days)), "h")
    fit = CoxProcess(Events(local, timezone="Europe/Paris"), False, season="1 day").fit(draws=200)
    for day in ("2021-03-10", "2021-04-20", "2021-12-01"):
        rate = fit.curve(pd.date_range(day, periods=96, freq="15min")).mean
        assert np.average(np.arange(96) / 4, weights=rate) == pytest.approx(12, abs=0.25)


def test_a_sum_separates_slow_from_fast(rng):
    x = np.arange(300) + 0.5
    slow, fast = np.sin(x / 60), 0.5 * np.sin(x / 2)
    kernel = k.Matern52(1.0, 80.0, name="slow") + k.SquaredExponential(0.5, 3.0, name="fast")
    fit = CoxProcess(Counts(rng.poisson(50 * np.exp(slow + fast)), np.arange(301)), kernel).fit()
    assert np.corrcoef(fit.component("fast", x).mean, fast)[0, 1] > 0.95
    total = sum(fit.component(name, x).draws for name in fit.components)
    np.testing.assert_allclose(total, np.log(fit.rate(x)))


def test_linear_and_brownian_terms_extrapolate():
    kernel, x = k.Brownian(0.3, 0.0) + k.Linear(0.02, 0.0), np.array([3.25, 9.75, 15.0, 40.0])
    prior = CoxProcess(Counts(np.ones(20), np.arange(21) / 2), kernel, intercept=0.0).prior(3000)
    np.testing.assert_allclose(np.cov(np.log(prior.rate(x)).T), kernel(x), rtol=0.15)


@pytest.mark.parametrize("method", ["mgvi", "nuts", "joint-mgvi", "map"])
@pytest.mark.slow
def test_every_method_takes_every_feature_at_once(method, rng):
    x, level = rng.normal(size=60), np.array([[20.0], [60.0]])
    mean = level * np.exp(0.4 * x + 0.5 * np.sin(2 * np.pi * (np.arange(60) + 0.5) / 12))
    counts = rng.negative_binomial(10, 10 / (10 + mean)).astype(float)
    counts[0, 5:9] = np.nan
    data = Counts(counts, pd.date_range("2010", periods=61, freq="MS"), groups=["a", "b"])
    model = CoxProcess(
        data,
        k.Matern32(0.1, "3 years"),
        covariates={"x": x},
        season="1 year",
        likelihood="negative-binomial",
        group_kernel=k.Matern32(0.1, "3 years"),
    )
    fit = model.fit(method, draws=200)
    assert fit.parameters["x"].mean() == pytest.approx(0.4, abs=0.1)
    assert np.median(fit.parameters["dispersion"]) == pytest.approx(0.1, abs=0.05)
    assert fit.mean_rate(group="b").mean / fit.mean_rate(group="a").mean == pytest.approx(
        3, rel=0.25
    )
    assert fit.to_arviz()["log_likelihood"]["counts"].shape[-1] == 116
    assert fit.plot(group="a").get_ylabel() == "events per day"


def test_trials_and_groups_of_events(rng):
    times = np.r_[rng.uniform(0, 2, 400), 2 * rng.beta(4, 4, 800)]
    labels = {"groups": ["flat"] * 400 + ["bump"] * 800, "trials": np.arange(1200) % 10}
    fit = CoxProcess(Events(times, (0, 2), **labels)).fit(draws=300)
    assert covers(fit.rate([0.3, 1.0], "flat"), 20) and covers(fit.rate([1.0], "bump"), 87.5)
    np.testing.assert_allclose(fit.rate([1.0]), fit.rate([1.0], "flat") + fit.rate([1.0], "bump"))
    assert covers(fit.total((0, 2)).draws, 1200, 1)
    assert np.isfinite(az.loo(fit.to_arviz(), pointwise=True).pareto_k).all()


def test_regions_give_a_risk_per_head(rng):
    regions = [shapely.box(i, j, i + 1, j + 1).buffer(-0.02) for i in range(6) for j in range(4)]
    people, east = rng.integers(5000, 50_000, 24), np.repeat(np.arange(6) + 0.5, 4)
    data = Counts.in_regions(
        rng.poisson(people * 0.001 * np.exp(east / 4)), regions, exposure=people
    )
    fit = CoxProcess(data, k.Matern52(dist.LogNormal(-0.5, 0.3), 4.0)).fit(draws=300)
    assert covers(fit.rate([[1, 2], [5, 2]]), 0.001 * np.exp(np.array([1, 5]) / 4))
    np.testing.assert_allclose(fit.total(regions[7]).draws, fit.expected_counts()[:, 7], rtol=1e-6)
    assert fit.to_frame()["region"].tolist() == list(range(24))


def test_space_and_time_in_a_polygon(rng):
    disc, xy = shapely.Point(0, 0).buffer(1), rng.uniform(-0.7, 0.7, (3000, 2)) / 0.7
    days = 360 * rng.beta(1.5, 1, 3000)
    table = pd.DataFrame(
        {"x": xy[:, 0], "y": xy[:, 1], "when": pd.Timestamp("2020") + pd.to_timedelta(days, "D")}
    )
    events = Events(table, (disc, ("2020-01-01", "2020-12-26")), crop=True)
    fit = CoxProcess(events, k.Matern32(0.5, (1.0, 1.0, "150 days")), bins=(8, 8, 12), grain=1).fit(
        draws=200
    )
    assert covers(fit.total().draws, len(events), 1)
    late, early = (None, None, ("2020-06-29", None)), (None, None, (None, "2020-06-29"))
    assert covers(fit.ratio(late, early).draws, 2**1.5 - 1)
    assert covers(fit.total(disc & shapely.box(0, -2, 2, 2)).draws, len(events) / 2)
    assert fit.forecast("60 days").counts.draws.shape == (200, 8, 8, 2)
    assert CoxProcess(events, True).prior(2).parameters["lengthscale"].shape == (2, 3)
    assert len(gpcox.plots.rate(fit).lines[0].get_xdata()) == 12


def test_backtest_covers_and_scores(rng):
    data = Counts(rng.poisson(20, 100), np.arange(101))
    table = gpcox.backtest(CoxProcess(data, k.Matern32(0.1, 10.0), grain=1), 10, origins=5)
    assert table["start"].tolist() == list(range(50, 100))
    assert table["observed"].between(table["low"], table["high"]).mean() > 0.8
    assert table["log_score"].mean() == pytest.approx(
        -0.5 * np.log(2 * np.pi * np.e * 20), abs=0.25
    )
