import numpy as np
import numpyro.distributions as dist
import pytest
import shapely
from aftershocks import hawkes

import gpcox
from gpcox import Counts, CoxProcess, Events, Triggering
from gpcox.triggering import past

SQUARE = [(0, 10), (0, 10), (0, 400)]
FIXED = {"branching": 0.5, "decay_scale": 0.2, "decay_power": 1.5}


def cascade_on_a_map(rng, branching=0.5):
    """Gaussian offspring with an sd of 0.2, a mean lag of 0.5, and more of them for large marks."""
    x = rng.uniform(0, [10, 10, 400], (rng.poisson(400), 3))
    found, marks = [x], [rng.exponential(0.4, len(x))]
    while len(found[-1]):
        x = found[-1].repeat(rng.poisson(branching * 0.6 * np.exp(marks[-1])), axis=0)
        x += np.c_[rng.normal(0, 0.2, (len(x), 2)), rng.exponential(0.5, len(x))]
        found.append(x[((x > 0) & (x < [10, 10, 400])).all(axis=1)])
        marks.append(rng.exponential(0.4, len(found[-1])))
    return np.vstack(found), np.concatenate(marks), len(found[0])


@pytest.fixture(scope="module")
def series():
    events, background, share = hawkes(np.random.default_rng(1), 600, 0.5)
    model = CoxProcess(events, triggering=Triggering("exponential"))
    return model.fit(draws=300), background, share


@pytest.fixture(scope="module")
def on_a_map():
    x, marks, roots = cascade_on_a_map(np.random.default_rng(0))
    events = Events(x, SQUARE, marks=marks)
    model = CoxProcess(events, False, triggering=Triggering("exponential", "exponential"))
    return model.fit(draws=200), roots


def test_the_recursion_is_the_sum_over_pairs(rng):
    times, sizes, at = np.sort(rng.uniform(0, 50, 40)), rng.random((40, 2)), rng.uniform(-1, 60, 9)
    rates, lags = np.array([1e-3, 1.0, 300.0]), at[:, None] - times
    terms = np.exp(-abs(lags)[:, None] * rates[:, None]) * (lags > 0)[:, None]
    np.testing.assert_allclose(past.decayed(times, sizes, rates, at), terms @ sizes, atol=1e-9)


def test_the_rate_is_the_power_law_of_all_earlier_events(rng):
    """Those before the window and in its gap too."""
    times, window = rng.uniform(-20, 100, 150), [(0, 40), (50, 100)]
    events = Events(times, window, crop=True)
    fit = CoxProcess(events, False, intercept=0.0, triggering=Triggering(**FIXED)).prior(1)
    at = np.linspace(1, 99, 30)
    lags = at[:, None] - times

    def survival(t):
        return (1 + np.maximum(t - times, 0) / 0.2) ** -0.5

    inside = sum((survival(a) - survival(b)).sum() for a, b in window)
    exact = ((lags > 0) * 0.5 / 0.2 * (1 + abs(lags) / 0.2) ** -1.5).sum(axis=1)
    exact *= 0.5 * len(events) / inside
    np.testing.assert_allclose(fit.rate(at)[0] - 1, exact, rtol=0.03)
    np.testing.assert_allclose(fit.total().mean, 90 + 0.5 * len(events), rtol=1e-6)


def test_sampled_parents_stand_for_all(on_a_map, monkeypatch):
    cascade = on_a_map[0].cascade
    weights, exact = cascade.response.draws(0).weights(), cascade.features
    monkeypatch.setattr(past, "_PAIRS", 0)
    sampled = cascade.pasts[0].at(cascade.data.x)
    np.testing.assert_allclose(sampled @ weights + 0.01, exact @ weights + 0.01, rtol=0.02)


def test_the_truth_is_found(series):
    fit, background, share = series
    low, high = np.quantile(fit.parameters["branching"], [0.005, 0.995])
    assert low < share < high and high - low < 0.3
    assert 0.14 < np.median(fit.parameters["decay_scale"]) < 0.28
    x = np.linspace(0, 600, 30)
    lower, upper = fit.background.curve(x).interval(0.99)
    assert np.mean((lower < background(x)) & (background(x) < upper)) > 0.9
    assert not fit.problems


def test_the_whole_rate_and_the_background_add_up(series):
    fit, count = series[0], len(series[0].events)
    assert fit.total().mean == pytest.approx(count, rel=0.02)
    assert fit.expected_counts().sum(axis=1).mean() == pytest.approx(fit.total().mean)
    assert fit.background_probability().sum() == pytest.approx(fit.background.total().mean, 0.03)
    gaps = np.diff(fit.events.x[:, 0], prepend=-9)
    assert (fit.background_probability()[gaps > 3] > 0.98).all()


def test_the_truth_is_found_on_a_map(on_a_map):
    fit, roots = on_a_map
    assert fit.background.total().mean == pytest.approx(roots, rel=0.08)
    assert fit.total().mean == pytest.approx(len(fit.events), rel=0.02)
    assert abs(fit.parameters["mark_productivity"].mean() - 1) < 0.25
    assert abs(fit.parameters["mark_spread"].mean()) < 0.2
    assert not fit.problems


def test_a_polygon_loses_the_offspring_that_its_box_would(on_a_map):
    own = on_a_map[0].cascade.pasts[0]
    corner = shapely.box(0, 0, 10, 10).difference(shapely.box(5, 5, 11, 11))
    parts = [[(0, 5), (0, 10), (0, 400)], [(5, 10), (0, 5), (0, 400)], (corner, (0, 400))]
    left, right, both = (own.inside(on_a_map[0].region(part)).mean(axis=0) for part in parts)
    np.testing.assert_allclose(both, left + right, atol=0.02)


def test_forecasts_follow_the_renewal_equation(rng):
    """After a burst, with an exponential decay, the mean count has a closed form."""
    times = np.r_[rng.uniform(0, 100, 100), rng.uniform(99, 100, 30)]
    triggering = Triggering("exponential", branching=0.5, decay_scale=2.0)
    fit = CoxProcess(Events(times, (0, 100)), False, intercept=0.0, triggering=triggering)
    fit, rate = fit.prior(2000), 1 / 2
    offspring = 0.5 * len(times) / -np.expm1(-rate * (100 - times)).sum()
    start, calm = 1 + offspring * rate * np.exp(-rate * (100 - times)).sum(), 1 / (1 - offspring)
    fading = rate * (1 - offspring)
    exact = 10 * calm + (start - calm) * -np.expm1(-10 * fading) / fading
    assert fit.forecast(10).total().mean == pytest.approx(exact, rel=0.04)


def test_a_critical_cascade_ends(rng):
    events = Events(100 * rng.random(300) ** 0.1, (0, 100))
    triggering = Triggering(branching=0.999, decay_scale=1.0)
    counts = CoxProcess(events, False, triggering=triggering).prior(20).forecast(100).total()
    assert 0 < counts.draws.min() <= counts.draws.max() < 1e7


def test_the_score_is_the_log_likelihood(rng):
    times = np.sort(rng.uniform(0, 150, 150))
    early, late = Events(times[times < 100], (0, 100)), Events(times[times >= 100], (100, 150))
    plain = CoxProcess(early, False, intercept=0.3).prior(1)
    assert plain.score(late) == pytest.approx(0.3 - 50 * np.exp(0.3) / len(late))

    fit = CoxProcess(early, False, intercept=0.0, triggering=Triggering(**FIXED)).prior(1)
    lags = late.x - times
    passed = [(1 - (1 + np.maximum(t - times, 0) / 0.2) ** -0.5).sum() for t in (100, 150)]
    size = 0.5 * len(early) / passed[0]
    rates = 1 + size * ((lags > 0) * 0.5 / 0.2 * (1 + abs(lags) / 0.2) ** -1.5).sum(axis=1)
    exact = (np.log(rates).sum() - 50 - size * (passed[1] - passed[0])) / len(late)
    assert fit.score(late) == pytest.approx(exact, abs=0.003)


def test_counts_act_through_their_lags(rng):
    counts = [0]
    for _ in range(400):
        counts.append(rng.poisson(3 + 0.7 * counts[-1]))
    data = Counts(counts, np.arange(402))
    fit = CoxProcess(data, False, triggering=Triggering("exponential")).fit(draws=300)
    assert abs(fit.parameters["branching"].mean() - 0.7) < 0.1 and not fit.problems
    truth = 3 + 0.7 * np.array(counts[:-1])
    assert np.median(abs(fit.expected_counts().mean(axis=0)[1:] / truth - 1)) < 0.05
    ahead = fit.forecast(30).counts.mean
    assert abs(ahead[0] - 3 - 0.7 * counts[-1]) < 1 and abs(ahead[15:].mean() - 10) < 1.2
    assert len(gpcox.backtest(fit.model, 3, origins=2, draws=100)) == 6
    assert not fit.alarms()["alarm"].any()


def test_tied_times_are_no_cascade(rng):
    days = np.datetime64("2020-01-01") + rng.integers(200, size=600)
    fit = CoxProcess(Events(days), False, triggering=Triggering()).fit(draws=200)
    assert np.median(fit.parameters["branching"]) < 0.15


@pytest.mark.parametrize("name", ["series", "on_a_map"])
def test_saving_loses_nothing(name, request, tmp_path):
    fit = request.getfixturevalue(name)[0]
    fit.save(tmp_path / "fit.nc")
    again = gpcox.load(tmp_path / "fit.nc")
    np.testing.assert_allclose(again.total().draws, fit.total().draws)
    np.testing.assert_allclose(again.background_probability(), fit.background_probability())
    np.testing.assert_array_equal(again.forecast(5).total().draws, fit.forecast(5).total().draws)
    assert "branching" in again.model.prior(1).free


def test_other_features_work_with_it(series, on_a_map):
    for fit in (series[0], on_a_map[0]):
        fit.plot()
        assert np.isfinite(fit.to_frame()["rate"]).all()
        assert "branching" in fit.to_arviz().posterior
        assert len(fit.simulate_events()) == pytest.approx(len(fit.events), rel=0.4)
    fit = series[0]
    table = gpcox.backtest(fit.model, 30, origins=2, draws=100)
    assert table["observed"].between(table["low"], table["high"]).mean() > 0.7
    assert len(fit.alarms(2)) == 2
    later = fit.update(Events([601.0, 601.1], (600, 605)), draws=100)
    assert abs(later.parameters["branching"].mean() - fit.parameters["branching"].mean()) < 0.05


def test_it_is_added_only_where_it_is_clear(rng):
    for branching in (0.0, 0.5):
        found = [CoxProcess(hawkes(rng, 800, branching)[0]).found for _ in range(4)]
        assert ["trigger" in text for text in found] == [branching > 0] * 4
    events = hawkes(rng, 800, 0.5)[0]
    assert "trigger" not in CoxProcess(events, triggering=False).found


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decay": "linear"}, "must be among"),
        ({"branching": 1.2}, "a share under 1"),
        ({"spread_scale": dist.LogNormal()}, "has no part"),
    ],
)
def test_mistakes_are_named(options, message, rng):
    with pytest.raises(ValueError, match=message):
        CoxProcess(Events(rng.random(30)), triggering=Triggering(**options))


def test_events_at_one_instant_count_as_triggered(rng):
    times = rng.uniform(0, 400, 400)
    fit = CoxProcess(Events(np.r_[times, times[:40]], (0, 400)), False, triggering=Triggering())
    fit = fit.fit(draws=200)
    second = np.diff(fit.events.x[:, 0], prepend=-1) == 0
    assert fit.background_probability()[second].mean() < fit.background_probability().mean() - 0.05


def test_aftershocks_go_on_fading_though_the_data_lack_the_main_shock(rng):
    """By Omori's law, 80 / (t + 0.05), from day 0.01."""
    times = 0.06 * np.exp(rng.exponential(1 / 80, 700).cumsum()) - 0.05
    fit = CoxProcess(Events(times[times < 3], (0.01, 3))).fit(draws=100)
    low, high = fit.forecast(15).total().interval(0.95)
    assert "fading burst" in fit.found and low < 80 * np.log(18.05 / 3.05) < high < 10 * low


def test_partly_watched_bins_and_wide_steps_change_nothing(rng):
    counts = [0]
    for _ in range(299):
        counts.append(rng.poisson(40 + 0.6 * counts[-1]))
    live = np.where(np.arange(300) % 10 == 3, 0.5, 1)
    data = Counts(rng.binomial(counts, live), np.arange(301), exposure=live)
    fit = CoxProcess(data, False, triggering=Triggering("exponential")).fit(draws=300)
    assert abs(fit.parameters["branching"].mean() - 0.6) < 0.12
    assert fit.forecast(20, step=20).total().mean == pytest.approx(
        fit.forecast(20).total().mean, 0.02
    )
    assert not fit.forecast(3, exposure=[1, 0, 0]).counts.draws[:, 1:].any()
