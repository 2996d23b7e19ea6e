"""Rich models, each fitted cold in a fresh process: the automatic model, and one written by hand.

    python benchmarks/rich.py DATA_FOLDER SERIES_FOLDER [NAME ...]

The time includes imports, and building the data and the model.
"""

import argparse
import json
import subprocess
import sys
import time
import warnings
from pathlib import Path

START = time.perf_counter()

import forecasts  # noqa: E402
import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
import simulate  # noqa: E402

import gpcox  # noqa: E402

NB = {"likelihood": "negative-binomial"}


def influenza(data, series):
    return forecasts.counts(series, "influenza")[0], NB | {"season": "1 year"}


def births(data, series):
    return forecasts.counts(series, "us_births")[0], NB | {"season": ["1 week", "1 year"]}


def sids(data, series):
    counties = json.loads((data / "nc_sids.geojson").read_text())
    table = pd.DataFrame([feature["properties"] for feature in counties["features"]])
    counts = gpcox.Counts.in_regions(table["SID74"], counties, exposure=table["BIR74"], lonlat=True)
    return counts, {}


def glasgow_table(data):
    import geopandas

    zones = geopandas.read_file(data / "glasgow_zones.gpkg")
    table = pd.read_csv(data / "glasgow_admissions.csv").pivot(index="IZ", columns="year")
    return zones.geometry, table.loc[zones["IZ"]]


def glasgow(data, series):
    zones, table = glasgow_table(data)
    observed, expected = (table[key][2010].to_numpy() for key in ("observed", "expected"))
    counts = gpcox.Counts.in_regions(observed, zones, expected=expected)
    return counts, {"covariates": {"zone": gpcox.RegionEffect()}}


def glasgow_years(data, series):
    zones, table = glasgow_table(data)
    observed, expected, pm10 = (table[key].to_numpy() for key in ("observed", "expected", "pm10"))
    counts = gpcox.Counts.in_regions(
        observed, zones, times=np.arange(2007, 2013), expected=expected
    )
    return counts, {"covariates": {"zone": gpcox.RegionEffect(), "pm10": pm10}}


def commits(data, series):
    return gpcox.Events(
        pd.to_datetime(pd.read_csv(data / "commit_times.csv")["time"], utc=True)
    ), NB


def trees(data, series):
    import shapely

    table = pd.read_csv(data / "lansing.csv").query("species in ('hickory', 'maple')")
    window = shapely.Polygon([(0, 0), (1, 0), (1, 0.9), (0.5, 1), (0, 1)])
    return gpcox.Events(table[["x", "y"]], window, groups=table["species"], crop=True), {}


def districts(data, series):
    table = pd.read_csv(data / "influenza_districts_weekly.csv", index_col=0).iloc[-208:]
    edges = pd.date_range(table.index[0], periods=len(table) + 1, freq="7D")
    return gpcox.Counts(table.to_numpy().T, edges, groups=list(table)), {"season": "1 year"}


def polygons(data, series):
    import shapely

    rng, box = np.random.default_rng(0), shapely.box(0, 0, 1, 1)
    cells = shapely.voronoi_polygons(shapely.MultiPoint(rng.random((50, 2)))).geoms
    regions = shapely.segmentize(shapely.intersection(list(cells), box), 0.002)
    regions = shapely.transform(regions, lambda xy: xy + 0.004 * np.sin(150 * xy[:, ::-1]))
    x, y = shapely.get_coordinates(shapely.centroid(regions)).T
    mean = 5000 * shapely.area(regions) * np.exp(np.sin(5 * x) * np.cos(4 * y))
    return gpcox.Counts.in_regions(rng.poisson(mean), list(regions)), {}


def related(data, series, count=500):
    rng, week = np.random.default_rng(0), np.arange(104)
    own = np.cumsum(rng.normal(0, 0.02, (count, 104)), axis=1) + rng.normal(2, 0.7, (count, 1))
    counts = rng.poisson(np.exp(own + 0.5 * np.sin(2 * np.pi * week / 52.18) + week / 300))
    edges = pd.date_range("2020-01-06", periods=105, freq="7D")
    return gpcox.Counts(counts, edges, groups=range(count)), {"season": "1 year"}


def cube(data, series):
    counts = simulate.problem((128, 128, 64), 5, 5)["counts"]
    return gpcox.Counts(counts, tuple(np.arange(n + 1.0) for n in counts.shape)), {}


JOBS = [influenza, births, sids, glasgow, commits, trees, districts, glasgow_years, polygons]
JOBS = {job.__name__: job for job in [*JOBS, related, cube]}


def model(name, automatic, data, series):
    counts, options = JOBS[name](data, series)
    if not automatic:
        return gpcox.CoxProcess(counts, gpcox.kernels.Matern32(), **options)
    covariates = {k: v for k, v in options.get("covariates", {}).items() if k != "zone"}
    return gpcox.CoxProcess(counts, covariates=covariates)


def cold(name, kind, args):
    command = [sys.executable, __file__, args.data, args.series, name, "--run", kind]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=args.limit)
    except subprocess.TimeoutExpired:
        return f"over {args.limit} s"
    return done.stdout.strip() or done.stderr.strip().splitlines()[-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("series", type=Path)
    parser.add_argument("names", nargs="*", default=list(JOBS))
    parser.add_argument("--limit", type=int, default=150, help="Seconds for one fit.")
    parser.add_argument("--run", choices=["automatic", "written"], help="One fit, in this process.")
    args = parser.parse_args()
    if args.run:
        warnings.simplefilter("ignore")
        fit = model(args.names[0], args.run == "automatic", args.data, args.series).fit()
        print(f"{time.perf_counter() - START:.1f} s" + ", untrusted" * (not fit.diagnostics.ok))
    else:
        print("| job | automatic | written |\n|---|---|---|")
        for name in args.names:
            cells = [cold(name, kind, args) for kind in ("automatic", "written")]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
