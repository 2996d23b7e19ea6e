"""Each term and observation model, against closed forms, simulation and long runs of NUTS."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pieces
import pytest
import references
import shapely
import xarray as xr
from numpyro import handlers
from scipy import special, stats

import gpcox
from gpcox import Counts, CoxProcess, Events, plots
from gpcox import kernels as k
from gpcox.observation import likelihoods

EDGES = np.arange(61.0)
X = EDGES[:-1] + 0.5


def covers(estimate, truth, level=0.998):
    low, high = estimate.interval(level)
    return bool(np.all((low <= truth) & (truth <= high)))


@pytest.mark.parametrize("name", pieces.PIECES)
@pytest.mark.slow
def test_each_piece_meets_long_nuts(name):
    measures = pieces.measures(name)
    assert references.passes(measures), measures


@pytest.mark.parametrize("name", pieces.PIECES)
def test_the_engine_numpyro_and_the_answers_evaluate_one_model(name, x64, tmp_path):
    model = pieces.build(name)
    model.prior(1).save(tmp_path / "prior.nc")
    draw, graph = gpcox.load(tmp_path / "prior.nc").background, model._prior_layout.model
    rng = np.random.default_rng(0)
    t, latents = (rng.standard_normal(n) for n in (len(graph.priors), graph.traits.size))
    scale, expected = graph.amplitude(t, graph.spectra(t)), draw.collect(draw.expected())[0]
    eta, jacobian = graph.linearise(scale * latents)
    seen = model.data.effort > 0
    offset = model._specification.offset(graph.values(t))
    np.testing.assert_allclose(np.exp(eta[: seen.size] + offset)[seen.ravel()], expected[seen])
    sites = {key: values[0] for key, values in draw.parameters.items()}
    sites |= {
        f"{key}_{i}": x for key, row in sites.items() if np.ndim(row) for i, x in enumerate(row)
    }
    sites["intercept_centred"] = draw.parts[0][0, 0] - offset
    fields = [part[0] for b, part in zip(draw.blocks, draw.parts) if not hasattr(b.basis, "names")]
    sites |= {"latent" + f"_{i + 1}" * (i > 0): part for i, part in enumerate(fields)}
    trace = handlers.trace(handlers.substitute(model, sites)).get_trace()
    np.testing.assert_allclose(
        trace.get("expected_background", trace.get("expected"))["value"], expected
    )
    if not draw.sources[0].observers:  # as if the data's bins were new ones
        again = draw.collect(draw.rates(draw.data.replace()))[0] * draw.data.effort
        np.testing.assert_allclose(again, expected)
    change, weights = 1e-6 * scale * rng.normal(size=len(scale)), rng.normal(size=len(eta))
    above, below = (graph.linearise(scale * latents + s * change)[0] for s in (1, -1))
    np.testing.assert_allclose(jacobian.apply(change), (above - below) / 2, atol=1e-10)
    assert jacobian.transpose(weights) @ change == pytest.approx(weights @ jacobian.apply(change))


@pytest.mark.parametrize("method", ["nuts", "joint-mgvi", "map"])
@pytest.mark.slow
def test_every_method_takes_the_new_pieces_at_once(method, rng):
    classes = np.arange(60) % 2
    counts = rng.poisson(30 * 2.0**classes * (1 + 2 * (X > 25)) + 10).astype(object)
    counts[counts < 35] = "<35"
    terms = {"f": gpcox.Factor(classes), "s": gpcox.Step((20, 30))}
    model = CoxProcess(
        Counts(counts, EDGES), False, covariates=terms, observation=gpcox.Background(10)
    )
    fit = model.fit(method, draws=400)
    assert fit.effect("f", at=1, reference=0).median == pytest.approx(2, rel=0.08)
    assert fit.effect("s").median == pytest.approx(3, rel=0.08)
    assert fit.when("s").median == pytest.approx(25, abs=0.5)


def test_labels_are_a_factor_without_asking(rng):
    kinds = pd.Series(rng.choice(["wood", "bog", "heath"], 60))
    rates = kinds.map({"bog": 50, "heath": 100, "wood": 400})
    data = Counts(rng.poisson(rates), EDGES)
    for given in (kinds, kinds.astype("category"), kinds.tolist()):
        fit = CoxProcess(data, False, covariates={"kind": given}).fit()
        assert covers(fit.effect("kind", at=["heath", "wood"], reference="bog"), [2, 8])
    np.testing.assert_allclose(fit.effect("kind").draws.prod(axis=1), 1)
    assert fit.effect("kind").to_frame()["kind"].tolist() == ["bog", "heath", "wood"]
    assert covers(fit.total(covariates={"kind": "bog"}) - fit.total(), 3000 - rates.sum())
    assert [t.get_text() for t in plots.effect(fit, "kind").get_yticklabels()] == [
        "bog",
        "heath",
        "wood",
    ]
    with pytest.raises(ValueError, match="no level 'fen'"):
        fit.effect("kind", at="fen")


def test_many_levels_are_shrunk_together(rng):
    classes = np.arange(60) % 30
    data = Counts(rng.poisson(10 * rng.lognormal(0, 0.1, 30)[classes]), EDGES)
    fit = CoxProcess(data, False, covariates={"f": gpcox.Factor(classes)}).fit()
    raw = np.log(np.bincount(classes, data.counts))
    assert np.log(fit.effect("f").median).std() < 0.5 * raw.std()


def test_a_smooth_finds_its_curve(rng):
    z = rng.uniform(1000, 2000, 60)
    data = Counts(rng.poisson(200 * np.exp(-(((z - 1600) / 400) ** 2))), EDGES)
    fit = CoxProcess(data, False, covariates={"z": gpcox.Smooth(z)}).fit()
    assert fit.effect("z", at=[1500, 1900]).draws.shape == (1000, 2)
    assert covers(fit.effect("z", at=[1200, 1900], reference=1600), np.exp([-1, -(0.75**2)]))
    x, median = plots.effect(fit, "z").lines[0].get_data()
    assert x[median.argmax()] == pytest.approx(1600, abs=60)


def test_a_coefficient_varies_over_time(rng):
    z = rng.normal(size=60)
    data = Counts(rng.poisson(300 * np.exp(z * (X / 60 - 0.5))), EDGES)
    fit = CoxProcess(data, False, covariates={"z": gpcox.Varying(z)}).fit()
    assert covers(fit.effect("z", at=[6, 30, 54]), np.exp([-0.4, 0, 0.4]))
    assert np.ptp(plots.effect(fit, "z").lines[0].get_ydata()) > 0.7


def test_a_step_at_an_unknown_time_against_quadrature():
    data = gpcox.datasets.coal_mining().bin("1 year")
    fit = CoxProcess(data, False, covariates={"change": gpcox.Step()}).fit(draws=2000)
    (start, end), cuts = data.window.bounds[0], data.cuts[0]
    times = np.linspace(start + 0.05 * (end - start), end - 0.05 * (end - start), 1001)
    share = np.clip((cuts[1:] - times[:, None]) / np.diff(cuts), 0, 1)
    sizes, levels = np.linspace(-2.2, -0.3, 60), np.linspace(0.6, 1.6, 60)
    mean = data.effort * (1 + share * np.expm1(sizes)[:, None, None])
    density = (np.log(mean) @ data.counts - sizes[:, None] ** 2 / 12.5)[..., None]
    density = density + 191 * levels - mean.sum(-1)[..., None] * np.exp(levels)
    weights = special.softmax(density - (levels - np.log(191.5 / (end - start))) ** 2 / 8)
    drawn = np.interp(fit.when("change").draws, times, weights.sum((0, 2)).cumsum())
    assert stats.kstest(drawn, "uniform").statistic < 0.06
    assert fit.parameters["change"].mean() == pytest.approx(weights.sum((1, 2)) @ sizes, abs=0.02)
    assert "time of change: 1890" in repr(fit.when("change"))
    assert plots.when(fit, "change").get_ylim()[1] > 0.15


def test_two_times_that_a_step_could_have_are_both_drawn():
    data = Counts(np.repeat([8, 16, 8], 20), EDGES)
    times = CoxProcess(data, False, covariates={"s": gpcox.Step()}).fit().when("s").draws
    assert (times < 30).mean() == pytest.approx(0.5, abs=0.1)


def test_a_term_for_one_group_leaves_the_others_alone(rng):
    data = Counts(rng.poisson(200 * np.array([1 + 0 * X, 1 + (X > 30)])), EDGES, groups="ab")
    fit = CoxProcess(data, False, covariates={"law": gpcox.Step(30, only="b")}).fit()
    np.testing.assert_allclose(fit.ratio((30, None), (None, 30), "a").draws, 1)
    np.testing.assert_allclose(
        fit.ratio((30, None), (None, 30), "b").draws, fit.effect("law").draws
    )
    assert covers(fit.effect("law"), 2)
    with pytest.raises(ValueError, match="no data set or group 'c'"):
        CoxProcess(data, covariates={"law": gpcox.Step(30, only="c")})


def test_data_sets_in_other_units_share_one_rate_at_their_own_levels(rng):
    years = pd.date_range("2000", periods=11, freq="YS")
    dates = years[6] + pd.to_timedelta(730 * rng.random(4000), "D")
    data = {
        "census": Counts(rng.poisson(100, 10), years),
        "calls": Events(dates, tuple(years[[6, 8]])),
    }
    fit = CoxProcess(data, False, covariates={"fee": gpcox.Step("2007", only="calls")}).fit()
    assert covers(fit.mean_rate(), 100) and covers(fit.of("calls").mean_rate(), 2000)
    assert covers(fit.effect("calls_level"), 20) and covers(fit.effect("fee"), 1)
    assert fit.of("calls").to_frame()["observed"].sum() == 4000 and fit.of("calls").unit == fit.unit
    assert fit.model.simulate()[0].keys() == {"census", "calls"}


BOXES = [shapely.box(i, j, i + 10, j + 10) for i in range(0, 50, 10) for j in range(0, 50, 10)]


def test_small_regions_are_resolved(rng):
    districts = [shapely.box(i, j, i + 1, j + 1) for i in (24, 25) for j in (24, 25)]
    counties = [box - shapely.union_all(districts) for box in BOXES]
    counts = np.r_[rng.poisson(100, 25), 49, 91, 97, 177]
    data = Counts.in_regions(counts, counties + districts, exposure=np.ones(29))
    expected = CoxProcess(data, k.Matern32(0.5, 1.5)).fit("map").expected_counts()[0]
    assert (abs(expected - counts) < 1.5 * np.sqrt(counts))[-4:].all()


@pytest.mark.slow
def test_short_watches_are_resolved(rng):
    starts = np.array([1000.0, 4000, 7000])
    hours = np.r_[rng.random(300), 1 + rng.random(30)]
    events = Events((starts[:, None] + hours).ravel(), np.c_[starts, starts + 2])
    first, second = (np.c_[starts + shift, starts + shift + 1] for shift in (0, 1))
    assert 7 < CoxProcess(events).fit("map").ratio(first, second).median < 12


def test_effort_is_integrated_and_may_be_zero(rng):
    side = np.arange(50) + 0.5
    people = xr.DataArray(
        rng.lognormal(5, 1.5, (50, 50)) * (rng.random((50, 50)) < 0.5), {"x": side, "y": side}
    )
    totals = people.values.reshape(5, 10, 5, 10).sum((1, 3)).ravel()
    data = Counts.in_regions(rng.poisson(0.002 * totals), BOXES, exposure=people)
    np.testing.assert_allclose(data.effort, totals)
    fit = CoxProcess(data, False).fit()
    assert covers(fit.mean_rate(), 0.002)
    corner = fit.total(shapely.box(0, 0, 3.5, 2)) / fit.mean_rate()
    np.testing.assert_allclose(corner.draws, people[:3, :2].sum() + people[3, :2].sum() / 2)
    events = fit.simulate_events()
    assert (people.values[tuple(events.points.astype(int).T)] > 0).all()
    again = CoxProcess(Events(events.points, [(0, 50)] * 2, exposure=people), False).fit()
    assert covers(again.mean_rate(), 0.002)
    np.testing.assert_allclose(
        again.total([(0, 50)] * 2, exposure=1).draws, 2500 * again.mean_rate().draws
    )
    with pytest.raises(ValueError, match=r"row 0.*cannot occur"):
        Events(np.argwhere(people.values == 0) + 0.5, exposure=people)


def test_the_same_raster_gives_the_same_total(rng):
    side = np.arange(100) / 10 + 0.05
    raster = xr.DataArray(rng.normal(size=(100, 100)), {"x": side, "y": side})
    events = Events(rng.uniform(0, 10, (500, 2)), shapely.Point(5, 5).buffer(4.5), crop=True)
    fit = CoxProcess(
        events, False, covariates={"c": raster}, coefficients={"c": 1.0}, grain=2
    ).fit()
    for window in (None, [(None, None)] * 2):
        np.testing.assert_allclose(
            fit.total(window, covariates={"c": raster}).draws, fit.total().draws
        )


def test_expected_counts_give_a_relative_risk_whatever_the_periods(rng):
    expected = rng.uniform(50, 200, (25, 3))
    data = Counts.in_regions(rng.poisson(expected), BOXES, times=[0, 5, 7, 19], expected=expected)
    fit = CoxProcess(data, False).fit()
    assert fit.unit == "relative risk" and covers(fit.mean_rate(), 1)
    np.testing.assert_allclose(fit.expected_counts()[0], expected * fit.mean_rate().draws[0])


def test_a_regions_own_effect_is_in_its_row_and_lasts(rng):
    risks = rng.lognormal(0, 0.5, 25)[:, None]
    data = Counts.in_regions(
        rng.poisson(100 * risks * np.ones(3)), BOXES, times=[0, 1, 2, 3], expected=100
    )
    fit = CoxProcess(data, False, covariates={"own": gpcox.RegionEffect()}).fit()
    np.testing.assert_allclose(fit.to_frame()["rate"][::3], data.counts.mean(1) / 100, atol=0.04)
    np.testing.assert_allclose(
        fit.forecast(1).expected.draws[..., 0], fit.expected_counts()[..., 0]
    )
    shown = plots.effect(fit, "own").collections[0].get_array()
    assert shown.max() == pytest.approx(fit.effect("own").median.max(), rel=0.02)


def test_overlapping_plots_count_their_shared_ground_twice():
    pair = [shapely.box(0, 0, 2, 1), shapely.box(1, 0, 3, 1)]
    fit = CoxProcess(Counts.in_regions([2000, 2000], pair, overlap=True), False).fit()
    assert fit.total().mean == pytest.approx(4000, rel=0.005)
    assert fit.total(shapely.box(0, 0, 3, 1)).mean == pytest.approx(3000, rel=0.005)


@pytest.mark.parametrize(
    ("form", "chance"),
    [
        ("half-normal", lambda d: np.exp(-(d**2) / 0.32)),
        ("hazard-rate", lambda d: -np.expm1(-((d / 0.4) ** -3.0))),
        ("exponential", lambda d: np.exp(-d / 0.4)),
    ],
)
@pytest.mark.slow
def test_detection_recovers_the_density(form, chance, rng):
    points = rng.uniform((0, -1), (10, 1), (4000, 2))
    points = points[rng.random(4000) < chance(abs(points[:, 1]))]
    data = Counts.on_transects(
        points, abs(points[:, 1]), [shapely.LineString([(0, 0), (10, 0)])], width=1
    )
    fit = CoxProcess(data, False, observation=gpcox.Detection(form)).fit(draws=300)
    assert covers(fit.mean_rate(), 200) and fit.mean_rate().sd < 20
    assert covers(gpcox.Estimate(fit.parameters["detection_scale"], ""), 0.4)
    assert fit.expected_counts().sum(axis=1).mean() == pytest.approx(len(points), rel=0.01)


def test_a_background_is_taken_off(rng):
    background = 300 * rng.lognormal(0, 0.4, 60)
    data = Counts(rng.poisson(100 + background), EDGES)
    for observer in (
        gpcox.Background(background),
        gpcox.Background(counts=rng.poisson(9 * background), ratio=1 / 9),
    ):
        fit = CoxProcess(data, False, observation=observer).fit()
        assert covers(fit.mean_rate(), 100) and fit.mean_rate().sd < 4 and fit.check().ok


@pytest.mark.parametrize("known", [True, False])
def test_a_nowcast_holds_the_final_counts(known, rng):
    final = rng.poisson(200, 60)
    happened = X.repeat(final)
    reported = happened + rng.binomial(3, 0.5, len(happened))
    delay = (
        gpcox.Delay([1 / 8, 4 / 8, 7 / 8])
        if known
        else gpcox.Delay(reports=np.c_[happened, reported])
    )
    data = Counts(np.histogram(happened[reported < 60], EDGES)[0], EDGES)
    nowcast = CoxProcess(data, False, observation=delay).fit(draws=400).nowcast()
    assert covers(nowcast.counts, final) and (nowcast.counts.sd[:-3] == 0).all()
    assert covers(nowcast.total((57, None)), final[57:].sum()) and nowcast.counts.sd[-1] < 16


def test_new_likelihoods_match_scipy_and_their_own_derivatives(x64):
    counts, eta = np.array([0.0, 1, 0, 1]), np.log([0.3, 2, 9, 0.01])
    poisson, ranges = stats.poisson(np.exp(eta)), np.array([[0, 0, 4], [2, 2, 3]])
    between = [
        poisson.cdf(4)[0],
        poisson.pmf(1)[1],
        (poisson.cdf(3) - poisson.cdf(1))[2],
        poisson.pmf(1)[3],
    ]
    for likelihood, exact in (
        (likelihoods.Presence(), np.where(counts, poisson.sf(0), poisson.pmf(0))),
        (likelihoods.ZeroInflated(0.2), 0.8 * poisson.pmf(counts) + 0.2 * (counts == 0)),
        (likelihoods.Censored.of(likelihoods.Poisson(), ranges), between),
    ):
        np.testing.assert_allclose(likelihood.log_density(counts, eta), np.log(exact))
        slope = jax.grad(lambda e, own=likelihood: own.log_density(counts, e).sum())(eta)
        np.testing.assert_allclose(likelihood.score(counts, eta), slope, atol=1e-10)


def test_censored_counts_tell_what_missing_ones_would_not(rng):
    counts = [n if n >= 5 else "<5" for n in rng.poisson(3, 600)]
    fit = CoxProcess(Counts(counts, np.arange(601)), False).fit()
    assert covers(fit.mean_rate(), 3) and fit.check().ok
    rising = [n if n >= 5 else "<5" for n in rng.poisson(np.linspace(0.5, 5, 200))]
    assert CoxProcess(Counts(rising, np.arange(201))).fit("map").evidence().p_value < 0.01
    with pytest.raises(ValueError, match=r"row 1 is 'few'"):
        Counts([1, "few"], [0, 1, 2])


class Harmonics(gpcox.Term):
    def columns(self, t):
        return {"sin": np.sin(t / 3), "cos": np.cos(t / 3)}


class Geometric(gpcox.Likelihood):
    def log_density(self, counts, eta):
        return counts * eta - (counts + 1) * jax.nn.softplus(eta)

    def sample(self, rng, mean):
        return rng.geometric(1 / (1 + mean)) - 1


class Thinned(gpcox.Observer):
    share: float

    def unknowns(self):
        return {"share": self.share}

    def seen(self, eta, unknowns):
        return eta + jax.numpy.log(unknowns["share"])


def test_a_users_own_pieces_match_their_built_in_twins(rng, tmp_path):
    counts = rng.geometric(1 / (1 + 20 * np.exp(np.sin(X / 3)))) - 1
    own = {"likelihood": Geometric(), "observation": Thinned(dist.LogNormal(np.log(0.5), 1e-3))}
    ours = CoxProcess(Counts(counts, EDGES), False, covariates={"h": Harmonics()}, **own).fit()
    waves = {"h_sin": lambda t: np.sin(t / 3), "h_cos": lambda t: np.cos(t / 3)}
    twin = {"covariates": waves, "likelihood": "negative-binomial", "dispersion": 1.0}
    theirs = CoxProcess(Counts(counts, EDGES, exposure=0.5), False, **twin).fit()
    for name, values in theirs.parameters.items():
        if name != "dispersion":
            assert ours.parameters[name].mean() == pytest.approx(
                values.mean(), abs=0.2 * values.std()
            )
            assert ours.parameters[name].std() == pytest.approx(values.std(), rel=0.12)
    ours.save(tmp_path / "own.nc")
    np.testing.assert_array_equal(
        gpcox.load(tmp_path / "own.nc").predictive_counts(), ours.predictive_counts()
    )
    assert ours.check().ok and ours.forecast(3).counts.draws.shape == (1000, 3)


def test_totals_add_up_where_a_window_cuts_a_bin_with_a_varying_coefficient(rng, tmp_path):
    z = rng.normal(0, 2, len(X))
    data = Counts(rng.poisson(20 * np.exp(0.4 * z * np.sin(X / 3))), EDGES)
    CoxProcess(data, False, covariates={"z": gpcox.Varying(z)}, grain=4).fit("map").save(
        tmp_path / "fit.nc"
    )
    fit, cut = gpcox.load(tmp_path / "fit.nc"), X[9]
    halves = fit.total((None, cut)) + fit.total((cut, None))
    np.testing.assert_allclose(halves.draws, fit.total().draws, rtol=1e-7)
