"""Inputs on which tools of this kind are known to go wrong."""

import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gpcox
from gpcox import Counts, CoxProcess, Events
from gpcox import kernels as k

EDGES = np.arange(101.0)


def test_units_change_no_expected_count(rng):
    days = 18_000 + 100 * rng.beta(2, 4, 300)
    fits = [
        CoxProcess(Events(days * unit, (18_000 * unit, 18_100 * unit))).fit().expected_counts()
        for unit in (1, 86_400, 1e-3)
    ]
    np.testing.assert_allclose(fits[1].mean(0), fits[0].mean(0), rtol=0.01)
    np.testing.assert_allclose(fits[2].mean(0), fits[0].mean(0), rtol=0.01)


def test_northings_change_no_expected_count(rng):
    counts, edges = (
        rng.poisson(np.exp(np.sin(np.arange(12) / 1.5))[:, None], (12, 12)),
        np.arange(13.0),
    )
    plain, far = (
        CoxProcess(Counts(counts, e)).fit().expected_counts()
        for e in ((edges, edges), (5e5 + 30 * edges, 7e6 + 30 * edges))
    )
    assert np.sqrt(np.mean(((far.mean(0) - plain.mean(0)) / plain.std(0)) ** 2)) < 0.08


@pytest.mark.parametrize("case", ["zeros", "one", "huge", "spike"])
def test_extreme_counts_stay_finite_and_sensible(case):
    counts = {"zeros": 0.0, "one": 0.0, "huge": 1e9, "spike": 1.0}[case] * np.ones(50)
    counts[20] = {"one": 1, "spike": 1e6}.get(case, counts[20])
    model = CoxProcess(Counts(counts, EDGES[:51]))
    for seed in range(2):
        fit = model.fit(draws=100, seed=seed)
        expected, total = fit.expected_counts(), counts.sum()
        assert np.isfinite(expected).all() and fit.diagnostics.converged
        assert abs(np.median(expected.sum(axis=1)) - total) < 1 + 2 * np.sqrt(total)
        assert (abs(np.median(expected, axis=0) - counts) < 2 + 2 * np.sqrt(counts)).all()


def test_nothing_wraps_around():
    counts = np.full(100, 5.0)
    counts[:3] = 300
    fit = CoxProcess(Counts(counts, EDGES), k.Matern32(1.0, 5.0), intercept=1.5).fit()
    assert fit.expected_counts()[:, -3:].mean() == pytest.approx(5, rel=0.1)
    ahead = np.log(fit.rate(np.linspace(125, 900, 400)))
    assert abs(ahead.mean(axis=0) - 1.5).max() < 0.15
    assert abs(ahead.std(axis=0) - 1).max() < 0.12
    np.testing.assert_allclose(fit.rate([104.0, 5e4, 50.0])[:, 0], fit.rate([104.0])[:, 0])


def test_a_forecast_is_the_conditional_gp():
    kernel, x = (
        k.Matern32(1.0, 8.0),
        np.array([98.5, 99.5, 101.5, 105.5, 112.5, 130.5, 140.5, -6.5]),
    )
    prior = CoxProcess(Counts(np.ones(100), EDGES), kernel, intercept=0.0).prior(6000)
    np.testing.assert_allclose(np.cov(np.log(prior.rate(x)).T), kernel(x), atol=0.07)


def test_a_forecast_keeps_to_month_ends():
    ends = pd.date_range("2020-01-31", periods=17, freq="ME")
    frame = CoxProcess(Counts(np.ones(12), ends[:13])).prior(5).forecast("4 months").to_frame()
    assert list(frame["end"]) == list(ends[13:])


def test_edge_bins_are_flat(rng):
    mean = CoxProcess(Counts(rng.poisson(100, 100), EDGES)).fit().expected_counts().mean(axis=0)
    np.testing.assert_allclose(mean, 100, rtol=0.04)


def test_partly_covered_end_bins_are_weighted(rng):
    events = Events(rng.uniform(0.8, 19.3, 20_000), (0.8, 19.3))
    rate = CoxProcess(events.bin(EDGES[:21])).fit().rate([0.9, 10, 19.2]).mean(axis=0)
    np.testing.assert_allclose(rate, 20_000 / 18.5, rtol=0.05)


def test_zeros_lower_the_rate_and_gaps_widen_the_band(rng):
    counts, fits = rng.poisson(10 * np.exp(np.sin(EDGES[1:] / 5))).astype(float), []
    for fill in (0, np.nan):
        counts[40:60] = fill
        fits.append(CoxProcess(Counts(counts, EDGES)).fit().expected_counts())
    assert fits[0][:, 50].mean() < 0.5 < np.median(fits[1][:, 50])
    assert np.log(fits[1][:, 50]).std() > 2.5 * np.log(fits[1][:, 20]).std()


def test_the_users_precision_changes_nothing(rng):
    model = CoxProcess(Counts(rng.poisson(3, 100), EDGES))
    single = model.fit().expected_counts()
    assert not jax.config.jax_enable_x64
    with jax.enable_x64(True):
        np.testing.assert_array_equal(model.fit().expected_counts(), single)


def test_importing_changes_no_setting_and_loads_little():
    code = """
import jax, logging, sys
state = lambda: (dict(jax.config.values), logging.root.level, list(logging.root.handlers))
import numpyro
before = state()
import gpcox
gpcox.CoxProcess, gpcox.Counts, gpcox.Events, gpcox.load, gpcox.plots
plain = "pandas" in sys.modules
[getattr(gpcox, name) for name in gpcox.__all__]
assert all(state()[0][key] == value for key, value in before[0].items())
assert state()[1:] == before[1:]
assert not {"arviz", "matplotlib.pyplot"} & sys.modules.keys()
assert not plain
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_fit_cut_short_says_so(rng):
    with pytest.warns(RuntimeWarning, match="Did not converge"):
        fit = CoxProcess(Counts(rng.poisson(3, 100), EDGES)).fit(max_iterations=1, draws=50)
    assert not fit.diagnostics.ok and not fit.diagnostics.converged


def test_very_few_events():
    fit = CoxProcess(Events([2.12, 2.13, 2.15], (0, 10))).fit()
    assert 1 < fit.total().median < 6
    assert "prior dominates" in str(fit.diagnostics)


def test_the_fit_enlarges_its_grid_or_says_that_it_could_not(rng):
    bursts = (rng.uniform(1, 99, (12, 1)) + 0.08 * rng.normal(size=(12, 40))).ravel()
    fit = CoxProcess(Events(bursts, (0, 100))).fit(draws=100)
    assert fit.grid.spacing[0] < np.median(fit.parameters["lengthscale"]) / 2
    data = Counts(rng.poisson(np.exp(EDGES[1:] / 20)), EDGES)
    assert CoxProcess(data).fit(draws=100).diagnostics.facts["wrap_error"] < 0.01
    with pytest.warns(RuntimeWarning, match="padding is too short"):
        CoxProcess(data, k.Matern32(1.0, 60.0), padding=10).fit(draws=100)


def test_short_observing_intervals(rng):
    starts = np.arange(0, 100, 0.01)
    events = Events(
        rng.choice(starts, 3000) + rng.uniform(0, 0.003, 3000), np.c_[starts, starts + 0.003]
    )
    fit = CoxProcess(events).fit()
    assert fit.data.effort.sum() == pytest.approx(30)
    assert fit.mean_rate().mean == pytest.approx(100, rel=0.01)
    np.testing.assert_allclose(fit.rate([5, 50, 95]).mean(axis=0), 100, rtol=0.08)


def test_halving_the_cells_moves_no_estimate(rng):
    raster = xr.DataArray(rng.normal(size=700), {"x": (np.arange(700) + 0.5) / 7})
    pixels = rng.choice(
        700, 1500, p=np.exp(0.5 * raster.values) / np.exp(0.5 * raster.values).sum()
    )
    events = Events((pixels + rng.random(1500)) / 7, (0, 100))
    options = {"kernel": k.Matern32(0.3, 20.0), "covariates": {"c": raster}}
    default = CoxProcess(events, **options).fit()
    grain = 2 * default.grid.shape[0] // default.data.counts.size
    coarse, fine = (
        default.parameters["c"],
        CoxProcess(events, grain=grain, **options).fit().parameters["c"],
    )
    assert abs(coarse.mean() - fine.mean()) < 0.2 * fine.std()
    assert abs(fine.mean() - 0.5) < 3 * fine.std()


@pytest.mark.parametrize("bad", [np.nan, -3.4e38])
def test_no_data_values_are_named(bad):
    values = np.arange(100.0)
    values[17] = bad
    for covariate in (values, xr.DataArray(values, {"x": EDGES[1:] - 0.5})):
        with pytest.raises(ValueError, match=r"'c'.* row \(?17"):
            CoxProcess(Counts(np.ones(100), EDGES), covariates={"c": covariate})


@pytest.mark.parametrize("dated", [True, False])
def test_dates_without_a_time_make_no_daily_spikes(dated, rng):
    days = rng.integers(0, 40, 4000)
    points = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D") if dated else days
    fit = CoxProcess(Events(points), grain=24).fit(draws=200)
    np.testing.assert_allclose(fit.curve().mean, 100, rtol=0.1)


def test_comparison_does_not_depend_on_the_grid(rng):
    data = Counts(rng.poisson(3 * np.exp(np.sin(EDGES[1:] / 4))), EDGES)

    def table(grain):
        kernels = {"flexible": k.Matern32(1.0, 6.0), "stiff": k.Matern32(0.1, 6.0)}
        models = {name: CoxProcess(data, kernel, grain=grain) for name, kernel in kernels.items()}
        return gpcox.compare(models, folds=3)

    coarse, fine = table(1), table(3)
    assert list(coarse.index) == list(fine.index) == ["flexible", "stiff"]
    np.testing.assert_allclose(coarse["log_score"], fine["log_score"], atol=1.5)
    with pytest.raises(ValueError, match="different data"):
        gpcox.compare({"a": CoxProcess(data), "b": CoxProcess(Counts(data.counts + 1, EDGES))})


def test_oversized_jobs_are_refused():
    data = Counts(np.ones(100), EDGES)
    with pytest.raises(ValueError, match="over the limit"):
        CoxProcess(data, grain=10**9)
    with pytest.raises(ValueError, match="over the limit"):
        CoxProcess(data, padding=1e12)
    with pytest.raises(ValueError, match="fewer draws"):
        CoxProcess(data).fit(draws=10**7)


def test_a_window_that_ends_on_a_date_includes_it():
    events = Events(
        pd.date_range("2020-01-01", "2020-01-14").repeat(100), ("2020-01-01", "2020-01-14")
    )
    data = events.bin()
    np.testing.assert_allclose(data.counts / data.effort, 100)


def test_quarters_and_durations_keep_their_units():
    quarters = Events(pd.period_range("2015", periods=12, freq="Q").repeat(500))
    assert quarters.spread().bin("1 month").counts.min() > 120
    assert Events(pd.to_timedelta([1.5, 10.25], "D"), unit="day").points.tolist() == [1.5, 10.25]


def test_narrow_bins_are_resolved(rng):
    edges = np.r_[0, np.geomspace(0.5, 300, 12)]
    counts = rng.poisson(150 * np.diff(np.log(edges + 0.5)))
    expected = CoxProcess(Counts(counts, edges), k.Matern12(2.0, 50.0)).fit("map").expected_counts()
    assert abs((expected[0] - counts) / np.sqrt(counts)).max() < 3


def test_a_season_within_a_bin_is_integrated():
    data = Counts(np.full(10, 500), 7 * np.arange(11))
    prior = CoxProcess(data, k.Periodic(1.0, 1.0, 7.0)).prior(20)
    integral = 7 * prior.rate(np.linspace(0, 7, 200, endpoint=False)).mean(axis=1)
    np.testing.assert_allclose(prior.expected_counts()[:, 0], integral, rtol=0.05)


def test_missing_bins_bias_no_mean_rate_or_forecast():
    counts = np.array([[100.0] * 10, [1.0] * 2 + [np.nan] * 8])
    fit = CoxProcess(Counts(counts, EDGES[:11], groups=["a", "b"]), False).prior(5)
    np.testing.assert_allclose(fit.mean_rate().draws, fit.rate([5.0])[:, 0])
    data = Counts([5, 5, np.nan], EDGES[:4], exposure=[10, 20, np.nan])
    fit = CoxProcess(
        data, False, intercept=0.0, covariates={"c": [0, 1, 0]}, coefficients={"c": 1.0}
    ).prior(1)
    assert fit.forecast(1, covariates={"c": 0}).expected.mean == pytest.approx([20])
    assert fit.total(covariates={"c": 0}).mean == pytest.approx(30)
    with pytest.raises(ValueError, match="no covariate 'C'"):
        fit.rate([1.0], covariates={"C": 0})


def test_a_dated_raster_holds_from_each_date_on():
    months = pd.date_range("2020", periods=13, freq="MS")
    raster = xr.DataArray(np.arange(12.0) % 2, {"time": months[:-1]})
    options = {"covariates": {"c": raster}, "coefficients": {"c": 1.0}, "intercept": 0.0}
    rates = CoxProcess(Counts(np.ones(12), months), False, **options).prior(1).rates()([0])
    np.testing.assert_allclose(rates[0], np.exp(raster))


@pytest.mark.parametrize(("usual", "wild"), [(1, 1e6), (30, 3000)])
def test_one_wild_count_moves_neither_the_rate_nor_the_forecast(usual, wild, rng):
    counts = np.insert(rng.poisson(usual, 49), 20, wild)
    fit = CoxProcess(Counts(counts, EDGES[:51])).fit(draws=100)
    np.testing.assert_allclose(
        np.median(fit.rate([20.5, 55]), axis=0), np.delete(counts, 20).mean(), rtol=0.25
    )


def test_a_few_ties_by_rounding_are_no_clumps(rng):
    seconds = rng.integers(40_000, size=4000).astype("m8[s]")
    assert CoxProcess(Events(np.datetime64("2020") + seconds)).fit(draws=100).check().ok
