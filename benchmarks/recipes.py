"""The recipes of the docs on real data, each in a fresh process, with its time and memory.

python benchmarks/recipes.py DATA_FOLDER [NAME ...] [--figures FOLDER]
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas as pd

import gpcox


def geojson(path):
    return json.loads(path.read_text())


def bei(folder):
    points = pd.read_csv(folder / "bei_points.csv")
    rasters = pd.read_csv(folder / "bei_covariates.csv").set_index(["x", "y"]).to_xarray()
    events = gpcox.Events(points, window=[(0, 1000), (0, 500)])
    spatstat = {"intercept": (-8.564, 0.341), "elev": (0.02144, 0.00229), "grad": (5.846, 0.256)}
    for kernel in (False, None):
        fit = gpcox.CoxProcess(events, kernel, covariates=dict(rasters)).fit()
        print("with the GP" if kernel is None else "without the GP")
        for name, (value, error) in spatstat.items():
            mean, sd = fit.parameters[name].mean(), fit.parameters[name].std()
            print(
                f"  {name}: {mean:.4g} ± {sd:.3g}, {(mean - value) / error:+.2f} se from spatstat"
            )
    return fit


def gorillas(folder):
    nests = pd.read_csv(folder / "gorillas_nests.csv")[["x", "y"]]
    events = gpcox.Events(nests, geojson(folder / "gorillas_window.geojson"), unit="m")
    # inlabru's priors: P(sd > 0.1) = 0.01 and P(range < 5 km) = 0.01, with range = 2 lengthscale.
    theirs = dist.Exponential(np.log(100) / 0.1), dist.InverseGamma(1.0, np.log(100) * 2500)
    for label, priors in (("inlabru's", theirs), ("automatic", (None, None))):
        fit = gpcox.CoxProcess(events, gpcox.kernels.Matern(*priors, nu=1)).fit()
        scale, length = (np.median(fit.parameters[key]) for key in ("scale", "lengthscale"))
        print(f"{label} priors: scale {scale:.2f}, range {2 * length:.0f} m,", fit.total())
    return fit


def sids(folder):
    counties = geojson(folder / "nc_sids.geojson")
    table = pd.DataFrame([feature["properties"] for feature in counties["features"]])
    data = gpcox.Counts.in_regions(table["SID74"], counties, exposure=table["BIR74"], lonlat=True)
    fit = gpcox.CoxProcess(data).fit()
    print(fit.total(), fit.mean_rate(), sep="\n")
    return fit


def campylobacter(folder):
    table = pd.read_csv(folder / "campylobacter_weekly.csv")
    edges = pd.date_range(table["week_start"][0], periods=len(table) + 1, freq="7D")
    data = gpcox.Counts(table["cases"], edges)
    model = gpcox.CoxProcess(data, season="1 year", likelihood="negative-binomial")
    test = gpcox.backtest(model, "13 weeks", origins=12, draws=200)
    naive = table["cases"].shift(52)[test.index]
    ours, theirs = ((guess - test["observed"]).abs().mean() for guess in (test["expected"], naive))
    cover = test["observed"].between(test["low"], test["high"]).mean()
    print(f"mean absolute error {ours:.0f}; same week last year {theirs:.0f}; cover {cover:.1%}")
    return model.fit(draws=200)


def laguardia(folder):
    times = pd.to_datetime(pd.read_csv(folder / "lga_departures_2013.csv.gz")["time_utc"])
    events = gpcox.Events(times, timezone="America/New_York", unit="hour")
    return gpcox.CoxProcess(events, season=["1 day", "1 week"]).fit()


def spikes(folder):
    table = pd.read_csv(folder / "cockroach_spikes.csv")
    labels = {"groups": table["neuron"], "trials": table["trial"]}
    return gpcox.CoxProcess(gpcox.Events(table["time"], (0, 13), unit="second", **labels)).fit()


def lansing(folder):
    table = pd.read_csv(folder / "lansing.csv")
    events = gpcox.Events(table[["x", "y"]], [(0, 1), (0, 1)], groups=table["species"])
    return gpcox.CoxProcess(events).fit()


def fires(folder):
    table = pd.read_csv(folder / "clmfires.csv", parse_dates=["date"])[["x", "y", "date"]]
    window = (geojson(folder / "clmfires_window.geojson"), ("1998-01-01", "2008-01-01"))
    events = gpcox.Events(table, window)
    return gpcox.CoxProcess(events).fit()


def mauna_loa(folder):
    from gpcox.kernels import Matern32, Periodic, SquaredExponential

    y = pd.read_csv(folder / "mauna_loa_co2_monthly.csv")["co2"].to_numpy()
    x = 1959 + (np.arange(len(y)) + 0.5) / 12
    season = Periodic(period=1.0) * SquaredExponential(lengthscale=100.0)
    kernel = SquaredExponential() + season + Matern32()
    model = gpcox.exact.Regression(kernel, x[:-60], y[:-60], mean=y[:-60].mean())
    mean, sd = model.predict(x[-60:])
    inside = abs(mean - y[-60:]) < 1.96 * np.hypot(sd, model.parameters["noise"])
    print(f"last five years: rms error {np.sqrt(np.mean((mean - y[-60:]) ** 2)):.2f} ppm, ", end="")
    print(f"{inside.mean():.0%} inside the 95% band")


def oil(folder):
    table = pd.read_csv(folder / "oil_flow_100.csv")
    labels, y = table.pop("label").to_numpy(), table.to_numpy()
    u, s, _ = np.linalg.svd(y - y.mean(axis=0), full_matrices=False)
    for name, x in (("PCA", u[:, :2] * s[:2]), ("GP-LVM", gpcox.exact.LatentModel(y).latent)):
        distance = np.linalg.norm(x[:, None] - x, axis=-1) + np.diag(np.full(len(x), np.inf))
        print(
            f"{name}: {(labels[distance.argmin(axis=1)] != labels).sum()} nearest-neighbour errors"
        )


def habitat(folder):
    """The gorillas' covariates, as terms."""
    import rioxarray

    elevation, vegetation = (
        rioxarray.open_rasterio(folder / f"gorillas_{name}.tif").squeeze("band", drop=True)
        for name in ("elevation", "vegetation")
    )
    return {"vegetation": gpcox.Factor(vegetation), "elevation": gpcox.Smooth(elevation)}


def gorilla_habitat(folder):
    nests = pd.read_csv(folder / "gorillas_nests.csv")[["x", "y"]]
    events = gpcox.Events(nests, geojson(folder / "gorillas_window.geojson"), unit="m")
    fit = gpcox.CoxProcess(events, covariates=habitat(folder)).fit()
    print(fit.total(), fit.effect("vegetation"), sep="\n")
    print(fit.effect("elevation", at=1900, reference=1500))
    return fit


def gorilla_plots(folder):
    import geopandas

    nests = pd.read_csv(folder / "gorillas_nests.csv")[["x", "y"]]
    plots = geopandas.read_file(folder / "gorillas_plots.gpkg").union_all()
    events = gpcox.Events(nests, plots, crop=True, unit="m")
    for covariates in (None, habitat(folder)):
        fit = gpcox.CoxProcess(events, covariates=covariates).fit()
        park = fit.total(geojson(folder / "gorillas_window.geojson"))
        print(
            f"{len(events)} nests in the plots, covariates {list(covariates or ())}; park's {park}"
        )
    return fit


def dolphins(folder):
    import shapely

    seen, lines, area = (
        pd.read_csv(folder / f"dolphins_{name}.csv") for name in ("sightings", "transects", "area")
    )
    data = gpcox.Counts.on_transects(seen[["x", "y"]], seen["distance"], lines, width=8, unit="km")
    for kernel in (False, None):
        fit = gpcox.CoxProcess(data, kernel).fit()
        print(
            "with the GP," if kernel is None else "at one density,",
            fit.total(shapely.Polygon(area)),
        )
    return fit


def glasgow(folder):
    import geopandas

    zones = geopandas.read_file(folder / "glasgow_zones.gpkg").set_index("IZ").geometry
    table = pd.read_csv(folder / "glasgow_admissions.csv").query("year == 2010").set_index("IZ")
    data = gpcox.Counts.in_regions(table["observed"], zones, expected=table["expected"], unit="m")
    fit = gpcox.CoxProcess(data, covariates={"zone": gpcox.RegionEffect()}).fit()
    risks = fit.expected_counts() / table["expected"][zones.index].to_numpy()
    print(f"{((risks > 1).mean(axis=0) > 0.95).sum()} zones are likely above 1")
    if (path := folder.parent / "references" / "glasgow_2010_bym.csv").exists():
        bym = pd.read_csv(path, index_col="IZ").loc[zones.index]
        low, middle, high = np.quantile(np.log(risks), [0.025, 0.5, 0.975], axis=0)
        widths = np.quantile((high - low) / np.log(bym["hi"] / bym["lo"]), [0.05, 0.5, 0.95])
        print(f"BYM: {(bym['p'] > 0.95).sum()} zones; correlation of log risks", end=" ")
        print(
            f"{np.corrcoef(middle, np.log(bym['rr']))[0, 1]:.4f}; widths over its", widths.round(2)
        )
    return fit


def seat_belts(folder):
    table = pd.read_csv(folder / "uk_seatbelts_monthly.csv")
    months = pd.date_range("1969", periods=len(table) + 1, freq="MS")
    vans, law = gpcox.Counts(table["VanKilled"], months), {"law": gpcox.Step("1983-02")}
    effect = np.log(
        gpcox.CoxProcess(vans, covariates=law, season="1 year").fit().effect("law").draws
    )
    print(f"van drivers: {effect.mean():.2f} ± {effect.std():.2f} in logs")
    options = {"season": "1 year", "likelihood": "negative-binomial"}
    drivers = gpcox.Counts(table["drivers"], months)
    fit = gpcox.CoxProcess(drivers, covariates={"change": gpcox.Step()}, **options).fit()
    print("all drivers:", fit.when("change"), fit.effect("change"), sep="\n  ")
    return fit


def coal_step(folder):
    for kernel in (False, None):
        step = {"change": gpcox.Step()}
        fit = gpcox.CoxProcess(gpcox.datasets.coal_mining(), kernel, covariates=step).fit()
        print("with the GP" if kernel is None else "a step alone", fit.when("change"), sep="\n  ")
        print(" ", fit.effect("change"))
    return fit


def hus(folder):
    reports = pd.read_csv(folder / "hus_reports.csv", parse_dates=["admitted", "reported"])
    for today in pd.date_range("2011-05-28", "2011-06-12", freq="3D"):
        days, known = pd.date_range("2011-05-07", today), reports[reports["reported"] <= today]
        now, final = (
            table.groupby("admitted")["cases"].sum().reindex(days, fill_value=0)
            for table in (known, reports)
        )
        data = gpcox.Counts(now, pd.date_range(days[0], periods=len(days) + 1))
        fit = gpcox.CoxProcess(data, observation=gpcox.Delay(reports=known)).fit()
        week = fit.nowcast().total((days[-7], None))
        print(f"{today:%d %B}: {now[-7:].sum()} known, {final[-7:].sum()} in the end; {week}")
    return fit


RECIPES = {
    f.__name__: f
    for f in (
        *(bei, gorillas, gorilla_habitat, gorilla_plots, dolphins, sids, glasgow, seat_belts),
        *(coal_step, hus, campylobacter, laguardia, spikes, lansing, fires, mauna_loa, oil),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=list(RECIPES))
    parser.add_argument("--figures", type=Path)
    args = parser.parse_args()
    if len(args.names) > 1:
        extra = ["--figures", args.figures] if args.figures else []
        for name in args.names:
            subprocess.run([sys.executable, __file__, args.data, name, *extra], check=True)
    else:
        print(f"\n## {args.names[0]}")
        start = time.perf_counter()
        fit = RECIPES[args.names[0]](args.data)
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{fit or ''}\n{time.perf_counter() - start:.1f} s, {memory:.1f} GB")
        if fit and args.figures:
            fit.plot().figure.savefig(args.figures / f"{args.names[0]}.png")
            for name in fit.model._specification.terms:
                figure = gpcox.plots.effect(fit, name).figure
                figure.savefig(args.figures / f"{args.names[0]}_{name}.png")
