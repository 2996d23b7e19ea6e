import os
import subprocess
import sys
import tracemalloc

import arviz as az
import h5py
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from conftest import ROOT
from matplotlib.dates import num2date
from scipy import stats

import gpcox
from gpcox import Counts, CoxProcess, Events, plots
from gpcox import kernels as k

EDGES = np.arange(101.0)


@pytest.fixture(scope="module")
def hill():
    """Events of rate 3000 times the Beta(3, 2) density, which peaks at 2/3."""
    return CoxProcess(Events(np.random.default_rng(1).beta(3, 2, 3000), (0, 1))).fit()


@pytest.fixture(scope="module")
def disc():
    points = np.random.default_rng(1).normal(size=(400, 2)) / 2
    events = Events(points, shapely.Point(0, 0).buffer(1), crop=True)
    return CoxProcess(events, k.Matern32(1.0, 0.7), bins=12, grain=1).fit(draws=200)


def test_answers_hold_the_truth(hill):
    law = stats.beta(3, 2)
    for estimate, truth in (
        (hill.total((0.2, 0.5)), 3000 * (law.cdf(0.5) - law.cdf(0.2))),
        (
            hill.total([(0.1, 0.2), (0.8, 0.9)]),
            3000 * np.diff(law.cdf([0.1, 0.2, 0.8, 0.9]))[::2].sum(),
        ),
        (hill.ratio((0.5, None), (None, 0.5)), law.sf(0.5) / law.cdf(0.5)),
        (hill.peak(), 2 / 3),
        (hill.slope([0.3], over=0.2), 3000 * (law.pdf(0.4) - law.pdf(0.2)) / 0.2),
    ):
        low, high = estimate.interval(0.998)
        assert low < truth < high and high - low < 0.8 * truth, estimate
    assert hill.slope([0.25, 0.95]).probability(0).round(1).tolist() == [1, 0]
    assert hill.exceedance(3000, [0.1, 0.6])["probability"].tolist() == [0, 1]
    np.testing.assert_allclose(hill.total((0, 1)).draws, hill.total().draws)


def test_a_simultaneous_band_holds_whole_curves(hill):
    curve = hill.curve()
    held = [
        ((curve.draws >= b[0]) & (curve.draws <= b[1])).all(axis=1).mean()
        for b in (curve.interval(0.9, s) for s in (False, True))
    ]
    assert held[0] < 0.5 and held[1] == pytest.approx(0.9, abs=0.01)


def test_simulated_events_follow_their_draw(hill, coal):
    events = hill.simulate_events(draw=3)
    assert abs(len(events) - hill.total().draws[3]) < 200
    assert stats.kstest(events.points, stats.beta(3, 2).cdf).statistic < 0.05
    future = coal.simulate_events(("1970-01-01", "2070-01-01"))
    assert future.points.min() > np.datetime64("1970-01-01")


def test_tables_speak_in_dates(coal):
    table = coal.to_frame()
    assert table["observed"].sum() == 191 and table["start"][1] == pd.Timestamp("1852")
    np.testing.assert_allclose(table["expected"], coal.expected_counts().mean(axis=0))
    np.testing.assert_allclose(coal.to_xarray()["rate_high"], table["rate_high"])
    assert coal.curve(["1900-01-01"]).to_xarray().sel(time="1900-01-01").shape == (1000,)
    assert 2.3 < coal.ratio((None, "1890"), ("1890", None)).median < 3.9
    assert coal.peak().median < np.datetime64("1890") and "18" in repr(coal.peak())
    assert "events per year" in repr(coal) and "can be trusted" in coal._repr_html_()
    assert coal.forecast("1970-01-01").to_frame()["end"].iloc[-1] == pd.Timestamp("1970")


def test_checks_pass_right_models_and_name_the_remedy_for_wrong_ones(rng, hill):
    assert hill.check().ok and hill.check().p_values["rescaling"] > 0.05
    noisy = Counts(rng.negative_binomial(3, 3 / 33, 100), EDGES)
    for kernel in (True, k.Matern32(0.3, 30.0)):
        assert (
            "likelihood='negative-binomial'" in CoxProcess(noisy, kernel).fit().check().problems[0]
        )
    assert CoxProcess(noisy, likelihood="negative-binomial").fit().check().ok
    ticking = Events(np.arange(300) + rng.uniform(0, 0.2, 300), (0, 300))
    assert "not independent" in CoxProcess(ticking).fit().check().problems[-1]


def test_evidence_has_its_stated_false_alarm_rate(coal):
    import calibration

    assert coal.evidence().p_value == 0.001
    assert stats.kstest(list(calibration.false_alarms(60)), "uniform").pvalue > 0.01


def test_arviz_summarises_compares_and_plots(coal):
    data, flat = coal.to_arviz(), CoxProcess(coal.events, False).fit().to_arviz()
    for group in ("posterior", "prior", "posterior_predictive", "log_likelihood", "observed_data"):
        assert data[group].data_vars
    assert data["observed_data"]["bin"].dtype.kind == "M"
    mean = az.summary(data, var_names=["scale"], kind="stats")["mean"].astype(float).item()
    assert mean == pytest.approx(coal.parameters["scale"].mean(), rel=0.06)
    assert az.compare({"flat": flat, "gp": data}).index[0] == "gp"
    (getattr(az, "plot_ppc_dist", None) or az.plot_ppc)(data)
    exact = stats.poisson.logpmf(coal.data.counts, flat["predictions"]["expected"])
    np.testing.assert_allclose(flat["log_likelihood"]["counts"], exact)


def test_figures_show_the_fit(coal):
    ax = plots.rate(coal, data="rug", moving_average=5, simultaneous=0.9)
    lines = {line.get_label(): line for line in ax.lines}
    x, median = lines["median"].get_data()
    np.testing.assert_allclose(median, np.median(coal.rate(x), axis=0), rtol=1e-6)
    assert len(lines["events"].get_xdata()) == 191 and num2date(ax.get_xlim()[0]).year == 1851
    assert {"68.3%", "95.5%", "99.7%"} <= {band.get_label() for band in ax.collections}
    assert (
        len(plots.draws(coal, count=5).lines)
        == len(plots.prior_draws(coal.model, count=5).lines)
        == 5
    )
    assert num2date(plots.padded(coal).get_xlim()[0]).year < 1800
    assert plots.kernel(coal).lines[1].get_ydata()[0] == pytest.approx(
        np.median(coal.parameters["scale"]) ** 2, rel=0.2
    )
    assert plots.covariance(coal, posterior=True).collections[0].get_array().shape == (200, 200)
    assert plots.convergence(coal).lines[0].get_ydata()[-1] < 0.25
    assert plots.exceedance(coal, 2).lines[0].get_ydata()[[30, -1]].round().tolist() == [1, 0]
    assert len(plots.forecast(coal, coal.forecast("10 years")).collections) == 3
    assert len(plots.checks(coal)) == 5


def test_maps_show_the_fit(disc):
    mean = plots.mean_map(disc).collections[0].get_array()
    assert mean.mask[0, 0] and mean[5, 5] == pytest.approx(disc.to_xarray()["rate"][5, 5].item())
    sd = plots.uncertainty_map(disc).collections[0].get_array()
    assert sd[5, 5] < sd[0, 5]
    assert plots.exceedance_map(disc, 100).collections[0].get_array()[5, 5] == 1
    assert abs(plots.checks(disc)[2].collections[0].get_array()).max() < 4


def test_labels_stay_text():
    fit = CoxProcess(Counts([1, 2, 3], EDGES[:4], names=["$a^$ b"], unit="$_$"), False).prior(20)
    ax = fit.plot()
    ax.figure.canvas.draw()
    assert ax.get_xlabel().startswith(r"\$a^\$")


PROBE = """
import sys, numpy as np, gpcox
def probe(fit):
    ax = fit.plot()
    ax.figure.canvas.draw()
    far = fit.forecast("300 years").counts.draws if fit.data.frame.time == 0 else fit.rate([[3, 3]])
    parts = [fit.expected_counts(), far, np.asarray(ax.figure.canvas.buffer_rgba())]
    return np.concatenate([part.ravel() for part in parts])
if __name__ == "__main__":
    np.save(sys.argv[2], probe(gpcox.load(sys.argv[1])))
"""


@pytest.mark.parametrize("name", ["coal", "disc"])
def test_a_saved_fit_is_the_same_in_a_new_process(name, request, tmp_path, monkeypatch):
    fit, path, scope = request.getfixturevalue(name), tmp_path / "fit.nc", {"__name__": "probe"}
    fit.save(path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    subprocess.run([sys.executable, "-c", PROBE, path, tmp_path / "probe"], check=True)
    exec(PROBE, scope)
    np.testing.assert_array_equal(np.load(tmp_path / "probe.npy"), scope["probe"](fit))
    assert repr(gpcox.load(path)) == repr(fit)
    np.testing.assert_array_equal(
        az.from_netcdf(path)["posterior"]["intercept"].values.ravel(), fit.parameters["intercept"]
    )


def test_format_1_still_opens():
    path = ROOT / "tests" / "fixtures" / "format1.nc"
    fit, saved = gpcox.load(path), xr.open_dataset(path, group="posterior", engine="h5netcdf")
    np.testing.assert_allclose(fit.expected_counts()[:, fit.data.observed], saved["expected"][0])
    expected = np.load(path.with_name("format1_forecast.npy"))
    np.testing.assert_allclose(
        fit.forecast("2 years", covariates={"c": 1.0}).expected.draws, expected
    )


def test_bad_files_get_clear_errors_and_a_failed_save_loses_nothing(disc, tmp_path, monkeypatch):
    path = tmp_path / "fit.nc"
    disc.save(path)
    whole = path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(os, "fsync", lambda _: 1 / 0)
        disc.save(path)
    assert path.read_bytes() == whole and list(tmp_path.iterdir()) == [path]
    with h5py.File(path, "r+") as file:
        file["gpcox"].attrs["format"] = 3
    with pytest.raises(ValueError, match="newer gpcox"):
        gpcox.load(path)
    xr.Dataset({"a": 1}).to_netcdf(tmp_path / "foreign.nc", engine="h5netcdf")
    for content in (whole[: len(whole) // 2], b"time\n1\n", (tmp_path / "foreign.nc").read_bytes()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a gpcox posterior"):
            gpcox.load(path)


def test_answers_do_not_depend_on_the_size_of_the_chunks(disc, monkeypatch):
    def answers():
        table, box = disc.to_frame(), shapely.box(-0.3, -2, 0.5, 0.1)
        density = disc.to_arviz()["log_likelihood"]["counts"].values
        residuals = np.nan_to_num(disc.check().residuals)
        return table["rate_low"], disc.total().draws, disc.total(box).draws, density, residuals

    whole = answers()
    monkeypatch.setattr(gpcox.posterior.fit, "CHUNK", 1000)
    monkeypatch.setattr(gpcox.posterior.tables, "BLOCK", 7000)
    for first, second in zip(whole, answers()):
        np.testing.assert_allclose(first, second, rtol=1e-9, atol=1e-9)


def test_a_large_posterior_is_summarised_without_all_its_draws_in_memory(rng):
    counts = Counts(rng.poisson(3, 200_000), np.arange(200_001))
    fit = CoxProcess(counts, k.Matern32(1.0, 2000.0)).prior(200)
    tracemalloc.start()
    fit.total(), fit.ratio((0, 1e5), (1e5, 2e5)), fit.peak(), fit.check(), fit.plot()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (0.2 + 0.15 * min(gpcox.backend.cores.CORES, 8)) * fit.expected_counts().nbytes


@pytest.mark.parametrize("season", [20, 20.003, 7.3])
def test_the_rate_is_continuous_at_cell_centres(season, rng):
    """Centres are read from the grid, and other points are interpolated."""
    kernel = k.Matern52(1.0, 30.0) + k.Brownian(0.1) + k.Linear(0.01)
    data = Counts(rng.poisson(3, (2, 100)), EDGES, groups="ab")
    fit = CoxProcess(data, kernel, season=season, grain=4).prior(5)
    x = fit.grid.centres(0)
    np.testing.assert_allclose(fit.rate(x, "b"), fit.rate(x + 1e-5, "b"), rtol=1e-3)
