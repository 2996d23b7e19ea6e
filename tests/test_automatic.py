"""The automatic model, and the answers that rest on it, against simulations with a known truth."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import gpcox
from gpcox import Counts, CoxProcess, Events, kernels, plots
from gpcox.model import progress

DAYS = pd.date_range("2023-01-02", periods=201)
DAY = np.arange(200) + 0.5


@pytest.fixture(scope="module")
def growing():
    """It doubles every 100 days, is highest on Wednesdays, and has noise of its own."""
    rng = np.random.default_rng(0)
    season = 0.4 * np.cos(2 * np.pi * (DAY - 2.5) / 7)
    mean = 100 * 2 ** (DAY / 100) * np.exp(season) * rng.gamma(100, 0.01, 200)
    return CoxProcess(Counts(rng.poisson(mean), DAYS)).fit()


def test_it_finds_what_is_there(growing):
    assert "a trend, a season of 1 week and noise" in " ".join(repr(growing).split())
    assert np.median(growing.parameters["dispersion"]) == pytest.approx(0.01, rel=0.4)


def test_the_trend_has_no_season_and_keeps_the_level(growing):
    truth = 100 * 2 ** (DAY[20:180] / 100) * np.i0(0.4)
    trend = growing.trend(DAYS[20:180] + pd.Timedelta("12h"))
    np.testing.assert_allclose(trend.median, truth, rtol=0.06)
    assert growing.growth_rate("2023-04-10", "60 days").median == pytest.approx(0.00693, rel=0.2)
    assert growing.doubling_time("2023-04-10", "60 days").median == pytest.approx(100, rel=0.25)
    assert growing.peak().median > DAYS[180]
    assert pd.Timestamp(growing.season_peak().median).day_name() == "Wednesday"
    assert plots.trend(growing).lines


def test_a_saved_automatic_fit_forecasts_the_same(growing, tmp_path):
    growing.save(tmp_path / "fit.nc")
    again = gpcox.load(tmp_path / "fit.nc")
    assert again.found == again.model.found == growing.found
    assert (again.forecast("9 days").counts.draws == growing.forecast("9 days").counts.draws).all()


def test_simple_data_and_a_given_kernel_get_nothing_added(coal, growing):
    assert coal.components == ("intercept", "gp")
    assert set(coal.free) == {"intercept", "scale", "lengthscale"}
    written = CoxProcess(growing.data, kernels.Matern32())
    assert not written.found and set(written.prior(1).free) == set(coal.free)
    stated = CoxProcess(growing.data, season=False, likelihood="poisson").prior(1)
    assert not [name for name in stated.free if name.startswith(("season", "dispersion"))]


def test_constant_rates_show_no_pattern(rng):
    means = 10 ** rng.uniform(-1, 5, 60)
    found = [CoxProcess(Counts(rng.poisson(mean, 200), DAYS)).found for mean in means]
    assert sum("season" in text or "a trend" in text for text in found) <= 5


def test_a_season_has_its_stated_variance_and_averages_zero():
    season = gpcox.Season("1 week", scale=0.5, smoothness=1.0, drift=0.0)
    prior = CoxProcess(Counts(np.ones(200), DAYS), False, season=season).prior(2000)
    values = prior.component("season", DAYS[:14] + pd.Timedelta("12h")).draws
    assert values.std() == pytest.approx(0.5, rel=0.05)
    np.testing.assert_allclose(values[:, :7], values[:, 7:], atol=1e-5)
    np.testing.assert_allclose(values[:, :7].sum(axis=1), 0, atol=1e-5)


def test_holidays_act_in_the_fit_and_in_the_forecast(rng):
    off = [*DAYS[5:200:23], pd.Timestamp("2023-07-23")]
    counts = Counts(rng.poisson(np.where(DAYS[:-1].isin(off), 100, 200)), DAYS)
    fit = CoxProcess(counts, holidays=off).fit(draws=200)
    assert fit.effect("holidays").percent().median == pytest.approx(-50, abs=5)
    np.testing.assert_allclose(fit.forecast("4 days").expected.median, [200, 200, 100, 200], 0.1)


def test_an_outlier_is_its_bins_own(rng):
    counts = rng.poisson(300, 200)
    counts[[50, 198]] = 1500
    fit = CoxProcess(Counts(counts, DAYS)).fit(draws=300)
    assert fit.expected_counts()[:, 50].mean() == pytest.approx(1500, rel=0.05)
    np.testing.assert_allclose(fit.forecast("3 days").counts.median, 300, rtol=0.05)


@pytest.mark.parametrize("last", [22, 40])
def test_an_alarm_is_the_tail_of_the_earlier_bins_prediction(last):
    model = CoxProcess(Counts([20] * 199 + [last], DAYS), False)
    (row,) = model.fit().alarms().itertuples()
    assert row.probability == pytest.approx(stats.poisson.sf(last - 1, 20), abs=0.015)
    assert row.alarm == (last == 40)


def test_an_update_is_the_fit_to_all_rows(rng):
    counts, heat = rng.poisson(20, 200), rng.normal(size=200)
    whole = CoxProcess(Counts(counts, DAYS), False, covariates={"heat": heat}).fit()
    early = CoxProcess(Counts(counts[:150], DAYS[:151]), False, covariates={"heat": heat[:150]})
    for new in (counts[150:], Counts(counts[150:], DAYS[150:])):
        updated = early.fit().update(new, {"heat": heat[150:]})
        np.testing.assert_allclose(updated.parameters["heat"], whole.parameters["heat"], atol=1e-6)
    times = np.sort(rng.uniform(0, 10, 300))
    first = CoxProcess(Events(times[times < 6], (0, 6)), False).fit()
    total = first.update(Events(times[times >= 6], (6, 10))).total()
    assert total.mean == pytest.approx(300, rel=0.02)


def test_the_table_by_group(rng):
    counts = rng.poisson([50 + 0 * DAY, 100 * np.exp((DAY - 100) / 200)])
    table = CoxProcess(Counts(counts, DAYS, groups=["a", "b"])).fit(draws=200).by_group()
    np.testing.assert_allclose(table["rate"], counts.mean(axis=1), rtol=0.01)
    assert table["growth_low"]["b"] < 1 / 200 < table["growth_high"]["b"]


def test_a_backtest_stands_beside_the_seasonal_naive_forecast(growing):
    table = gpcox.backtest(growing.model, "14 days", origins=2, draws=200)
    counts = growing.data.counts
    np.testing.assert_array_equal(table["naive"][:14], np.tile(counts[165:172], 2))
    errors = table.summary()["mean absolute error"]
    assert errors["gpcox"] < errors["seasonal naive"] and "seasonal naive" in repr(table)


def test_hot_spots_last(rng):
    x, y = np.indices((12, 12))
    mean = 1 + 17 * np.exp(-((x - 4) ** 2 + (y - 7) ** 2) / 4)
    edges = (np.arange(13.0), np.arange(13.0), np.arange(6.0))
    fit = CoxProcess(Counts(rng.poisson(mean[..., None], (12, 12, 5)), edges)).fit(draws=200)
    np.testing.assert_allclose(fit.forecast(3).expected.median[4, 7], 18, rtol=0.25)


def test_clumps_finer_than_a_bin_fail_the_check(rng):
    points = rng.uniform(0.01, 0.99, (150, 2))
    clumped = points.repeat(2, axis=0) + rng.normal(0, 0.001, (300, 2))
    for x, clumps in ((rng.random((300, 2)), False), (clumped, True)):
        check = CoxProcess(Events(x, [(0, 1), (0, 1)]), False).fit(draws=100).check()
        assert any("clump" in problem for problem in check.problems) == clumps
    assert plots.pairs(check).lines


def test_a_parameter_against_its_bound_is_reported(rng):
    counts = Counts(rng.poisson(50 * np.exp(2 * np.sin(DAY / 9))), DAYS)
    fit = CoxProcess(counts, kernels.Matern32(dist.Uniform(0.05, 0.3), 10.0)).fit(draws=200)
    assert "Pressed against a bound of its prior: scale" in fit.verdict


def test_a_long_fit_writes_lines_to_a_pipe(monkeypatch, capsys):
    model = CoxProcess(gpcox.datasets.coal_mining())
    monkeypatch.setattr(progress, "INTERVAL", 0)
    model.fit(draws=100, progress=False)
    assert not capsys.readouterr().err
    model.fit(draws=100)
    text = capsys.readouterr().err
    assert "approximating" in text and "exact step" in text and "\r" not in text


def test_the_ends_of_a_smooth_series_are_outliers_only_if_they_break_off(rng):
    weeks = pd.date_range("2020", periods=157, freq="7D")
    counts = rng.poisson(30_000 * np.exp(0.5 * np.sin(np.arange(156) / 8.3)))
    assert "outliers" not in CoxProcess(Counts(counts, weeks)).found
    for broken in (np.r_[counts[:-1], counts[-1] // 2], np.r_[rng.poisson(100, 155), 5]):
        assert "outliers" in CoxProcess(Counts(broken, weeks)).found


def test_a_long_gap_makes_no_pattern(rng):
    counts = np.where(np.arange(200) < 60, rng.poisson(100, (20, 200)), np.nan)
    assert sum("no clear" not in CoxProcess(Counts(row, DAYS)).found for row in counts) <= 3


def test_a_covariate_may_be_called_season_and_come_in_a_table(rng):
    counts = rng.negative_binomial(50, 50 / (50 + 300 * (1 + (np.arange(200) % 7 < 2))))
    model = CoxProcess(Counts(counts, DAYS), covariates=pd.DataFrame({"season": rng.random(200)}))
    assert {"season", "seasonal"} <= set(model.prior(1).components)


def test_new_events_without_a_window_continue_the_watch():
    model = CoxProcess(Events([1.0, 5, 9], (0, 10), groups=list("aba")), False)
    longer = model.extended(Events([14.0, 15], groups=list("bb"))).data
    assert longer.volume.sum() == pytest.approx(15) and longer.counts.sum(axis=1).tolist() == [2, 3]


def test_a_groups_outbreaks_are_no_trend(rng):
    bursts = np.exp([2 * np.sin(DAY / 2.3) * np.sin(DAY / 5.1), 0 * DAY])
    data = Counts(rng.poisson([[20], [200]] * bursts * (1 + (DAY % 7 < 2))), DAYS, groups="ab")
    fit = CoxProcess(data, season="1 week").fit(draws=100)
    for group, row in zip("ab", data.counts):
        np.testing.assert_allclose(fit.trend(group=group).median, row.mean(), rtol=0.15)
