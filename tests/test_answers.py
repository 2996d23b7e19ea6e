"""Answers agree with each other and with the truth, with groups, gaps and exposure."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import shapely
import sweep

import gpcox
from gpcox import Counts, CoxProcess, Events
from gpcox import kernels as k

EDGES = np.arange(41.0)


def test_a_group_that_drops_out_changes_no_ratio():
    counts, people = np.array([[1000.0], [9000.0]]) * np.ones(40), np.full((2, 40), 1000.0)
    counts[1, 20:] = people[1, 20:] = np.nan
    fit = CoxProcess(Counts(counts, EDGES, exposure=people, groups="ab"), False).fit()
    np.testing.assert_allclose(fit.ratio((0, 20), (20, 40)).draws, 1)
    for window in (None, (0, 20), (25, 30), (35, 60)):
        np.testing.assert_allclose(fit.mean_rate(window).draws, fit.rate([30.0])[:, 0])
    line = gpcox.plots.rate(fit).lines[0].get_ydata()
    np.testing.assert_allclose(line, fit.mean_rate().median, rtol=1e-3)


def test_a_total_over_a_gap_asks_for_its_exposure():
    counts, people = np.full(40, 500.0), np.full(40, 100.0)
    counts[10:20] = people[10:20] = np.nan
    fit = CoxProcess(Counts(counts, EDGES, exposure=people), False).fit()
    with pytest.raises(ValueError, match="exposure is missing in 10 bins"):
        fit.total((0, 40))
    assert fit.total().mean == pytest.approx(15_000, rel=0.002)
    assert fit.total((20, 40)).mean == pytest.approx(10_000, rel=0.002)
    for exposure in (100, np.full(40, 100)):
        assert fit.total((0, 40), exposure=exposure).mean == pytest.approx(20_000, rel=0.002)
    assert fit.to_frame()["expected"].isna().sum() == 10


@pytest.mark.parametrize("days", [1826, 30_000])
@pytest.mark.parametrize("season", [7, None])
def test_fast_variation_is_evidence(days, season, rng):
    data = Counts(
        rng.poisson(5 * np.exp(np.sin(2 * np.pi * np.arange(days) / 7))), np.arange(days + 1)
    )
    assert CoxProcess(data, False, season=season).prior(1).evidence().p_value == 0.001


def test_a_daily_rhythm_of_events_is_evidence(rng):
    times = rng.integers(2000, size=1500) + rng.beta(2, 2, 1500)
    assert (
        CoxProcess(Events(times, (0, 2000)), False, season=1).prior(1).evidence().p_value == 0.001
    )


def test_simulated_events_have_their_likelihoods_variance():
    options = {"intercept": np.log(50), "likelihood": "negative-binomial", "dispersion": 1.0}
    model = CoxProcess(Events([1.0], (0, 2000)), False, bins=2000, **options)
    counts = model.simulate(0)[0].bin(2000).counts
    assert counts.mean() == pytest.approx(50, rel=0.08)
    assert counts.var() == pytest.approx(2550, rel=0.2)
    later = model.prior(1).simulate_events((2000, 4000)).bin(2000).counts
    assert later.var() == pytest.approx(2550, rel=0.2)


def test_a_kernels_parameter_called_dispersion_leaves_the_likelihood_alone():
    class Own(k.Stationary):
        dispersion: float = 1.0

        def correlation(self, r):
            return (1 + r**2) ** -(2 + self.dispersion)

    prior = CoxProcess(Counts(np.ones(40), EDGES), Own(1e-6, 3.0), intercept=np.log(50)).prior(200)
    assert prior.predictive_counts().var() == pytest.approx(50, rel=0.1)


@pytest.mark.parametrize("origin", [None, -4.0])
def test_a_brownian_term_goes_back_before_the_window(origin):
    x = np.array([-30.0, -9.0, -2.0, 5.5])
    prior = CoxProcess(Counts(np.ones(40), EDGES), k.Brownian(0.3, origin), intercept=0.0).prior(
        4000
    )
    exact = k.Brownian(0.3, origin or 0.0)(x)
    covariance = np.cov(np.log(prior.rate(x[[0, 1, 3]])).T)
    np.testing.assert_allclose(
        covariance, exact[np.ix_([0, 1, 3], [0, 1, 3])], atol=0.05, rtol=0.08
    )


def test_a_folded_prior_has_its_median():
    folded = dist.FoldedDistribution(dist.Normal())
    prior = CoxProcess(Counts(np.ones(40), EDGES), k.Matern32(folded, 3.0)).prior(4000)
    assert np.median(prior.parameters["scale"]) == pytest.approx(0.674, abs=0.04)


def test_both_humps_of_a_prior_get_their_draws():
    humps = dist.MixtureSameFamily(
        dist.Categorical(np.array([0.3, 0.7])), dist.Normal(np.array([-3.0, 3.0]), 0.2)
    )
    options = {"covariates": {"c": 1e-6 * (EDGES[1:] % 2)}, "coefficients": {"c": humps}}
    draws = CoxProcess(Counts(np.ones(40), EDGES), False, **options).fit().parameters["c"]
    assert (draws < 0).mean() == pytest.approx(0.3, abs=0.06)
    assert (abs(draws) - 3).std() == pytest.approx(0.2, rel=0.15)


def test_the_mode_does_not_depend_on_the_seed():
    model = CoxProcess(gpcox.datasets.coal_mining())
    assert len({model.fit("map", seed=s).parameters["lengthscale"][0] for s in range(5)}) == 1


def test_the_mode_is_found_for_uncentred_years(rng):
    edges = np.linspace(1900, 2020, 2501)
    data = Counts(rng.poisson(5 * np.exp(0.01 * (edges[1:] - 1960))), edges)
    options = {"covariates": {"year": edges[1:]}, "intercept": dist.Normal(0, 50), "grain": 2}
    fit = CoxProcess(data, k.Matern32(0.02, 5.0), **options).fit("map")
    assert fit.diagnostics.converged and fit.parameters["year"] == pytest.approx(0.01, abs=0.001)


def test_scores_of_correlated_bins_are_compared_between_blocks(rng):
    x = np.arange(160)
    data = Counts(rng.poisson(8 * np.exp(np.sin(x / 9))), np.arange(161))
    models = {"gp": CoxProcess(data, k.Matern32(1.0, 12.0)), "flat": CoxProcess(data, False)}
    tables = [gpcox.cross_validate(model, 4, draws=200) for model in models.values()]
    np.testing.assert_array_equal(tables[0]["fold"], x // 40)
    gaps = (tables[0]["log_score"] - tables[1]["log_score"]).groupby(x // 40).sum()
    assert gpcox.compare(models, 4, draws=200)["se"].max() == pytest.approx(2 * gaps.std())
    noise = CoxProcess(Counts(rng.poisson(8, 160), np.arange(161)), False)
    assert (np.diff(gpcox.cross_validate(noise, 4)["fold"]) != 0).mean() > 0.5


def test_estimates_combine_draw_by_draw(coal):
    early, late, curve = coal.total((None, "1900")), coal.total(("1900", None)), coal.curve()
    np.testing.assert_allclose((early + late).draws, coal.total().draws)
    np.testing.assert_allclose(
        (100 * (1 - late / early)).draws, 100 - 100 * late.draws / early.draws
    )
    np.testing.assert_allclose((-early + np.float64(2) * early).draws, early.draws)
    relative = curve / coal.mean_rate()
    assert relative.draws.mean() == pytest.approx(1, abs=0.01) and "time" in relative.to_frame()
    assert (early - late).unit == "events" and (early / late).unit == ""
    assert (coal.peak() - "1851").unit == "years" and 0 < (coal.peak() - "1851").median < 40
    with pytest.raises(ValueError, match="same number of draws"):
        early - coal.model.prior(5).total()


def test_a_forecasts_total_is_the_sum_of_its_counts(coal):
    future = coal.forecast("1970-01-01")
    np.testing.assert_array_equal(future.total().draws, future.counts.draws.sum(axis=1))
    np.testing.assert_array_equal(
        future.total(("1968", None)).draws, future.counts.draws[:, -2:].sum(1)
    )


def test_totals_maps_and_relative_risks_reach_beyond_the_survey(rng):
    plots = shapely.union_all(
        [shapely.box(i, j, i + 1, j + 1) for i in (1, 4, 7) for j in (1, 4, 7)]
    )
    park, groups = shapely.box(0, 0, 10, 10), ["a"] * 8000 + ["b"] * 4000
    fit = CoxProcess(
        Events(rng.uniform(0, 10, (12_000, 2)), plots, crop=True, groups=groups), False
    ).fit()
    assert fit.total(park).mean == pytest.approx(fit.total().mean * 100 / 9)
    assert fit.total([(None, None)] * 2).mean == pytest.approx(fit.total().mean)
    assert fit.relative_risk("a", "b", [[9.5, 9.5]]).mean == pytest.approx(2, rel=0.15)
    shown = gpcox.plots.relative_risk_map(fit, "a", "b", window=park)
    assert shown.get_xlim() == (0, 10) and not np.ma.is_masked(shown.collections[0].get_array())
    regions = Counts.in_regions([5] * 9, list(plots.geoms), exposure=[2] * 9)
    with pytest.raises(ValueError, match="exposure is not known"):
        CoxProcess(regions, False).fit().total(park)


def test_a_covariate_that_is_a_function_of_time_goes_on_in_a_forecast():
    days = pd.date_range("2024-01-01", periods=29)
    weekend = {"weekend": lambda t: pd.DatetimeIndex(t).dayofweek > 4}
    options = {"covariates": weekend, "coefficients": {"weekend": np.log(2)}, "intercept": 0.0}
    prior = CoxProcess(Counts(np.ones(28), days), False, **options).prior(1)
    np.testing.assert_allclose(prior.forecast("7 days").expected.mean, [1, 1, 1, 1, 1, 2, 2])
    never = prior.forecast("7 days", covariates={"weekend": lambda t: np.zeros(len(t))})
    np.testing.assert_allclose(never.expected.mean, 1)


@pytest.mark.parametrize("seed", range(3))
def test_a_few_cases_of_the_sweep(seed):
    assert sweep.case(seed)["cover"] > 0.6


def test_a_doubling_time_of_unclear_direction_has_no_upper_end():
    fit = CoxProcess(Counts(np.full(40, 50), np.arange(41)), True).fit(draws=200)
    ends = abs(np.array(fit.doubling_time().interval()))
    assert ends.max() == np.inf and 10 < ends.min() < 1000
