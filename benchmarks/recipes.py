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


RECIPES = {
    f.__name__: f
    for f in (bei, gorillas, sids, campylobacter, laguardia, spikes, lansing, fires, mauna_loa, oil)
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
