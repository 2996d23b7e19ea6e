"""The automatic model on real series: forecasts, made-up steps, and constant rates.

    python benchmarks/forecasts.py SERIES_FOLDER [forecasts] [placebos] [constants]

The folder holds a CSV of `start,count` for each series, `index.json` with their origins and
horizons, and `peers.json` with other forecasters' losses. The loss is the pinball loss of the
counts at the nine deciles, over the seasonal naive forecast's.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import gpcox
from gpcox.backend import cores

DECILES = np.arange(1, 10)[:, None] / 10


def counts(folder, name, bins=None):
    table = pd.read_csv(folder / f"{name}.csv", parse_dates=["start"])
    step = json.loads((folder / "index.json").read_text())[name]["step"]
    edges = pd.date_range(table["start"][0], periods=len(table) + 1, freq=step)
    values = table["count"].to_numpy()
    return gpcox.Counts(values[:bins], edges[: len(values[:bins]) + 1]), values, edges


def fitted(data, workers=1, **options):
    warnings.simplefilter("ignore")
    cores.CORES = cores.CORES if workers == 1 else 1
    start = time.perf_counter()
    return gpcox.CoxProcess(data, **options).fit(progress=False), time.perf_counter() - start


def covered(draws, truth):
    """The chance that the truth lies in the middle 80%, with ties spread evenly."""
    below, through = (draws < truth).mean(axis=0), (draws <= truth).mean(axis=0) + 1e-9
    return np.mean((np.clip(through, 0.1, 0.9) - np.clip(below, 0.1, 0.9)) / (through - below))


def forecast(folder, name, origin, horizon, workers):
    data, values, edges = counts(folder, name, origin)
    fit, seconds = fitted(data, workers)
    draws, truth = fit.forecast(edges[origin + horizon]).counts.draws, values[origin:][:horizon]
    miss = truth - np.quantile(draws, DECILES[:, 0], axis=0).round()
    return {
        "series": name,
        "loss": np.maximum(DECILES * miss, (DECILES - 1) * miss).mean(),
        "cover": covered(draws, truth),
        "total's cover": covered(draws.sum(axis=1), truth.sum()),
        "trusted": fit.diagnostics.ok,
        "seconds": seconds,
    }


def forecasts(folder, index, run, workers):
    jobs = [(name, o, own["horizon"]) for name, own in index.items() for o in own["origins"]]
    rows = pd.DataFrame(run(delayed(forecast)(folder, *job, workers) for job in jobs))
    table = rows.groupby("series", sort=False).mean()
    peers = pd.read_json(folder / "peers.json", orient="index")
    ratios = peers.assign(gpcox=table.pop("loss")).div(peers["naive"], axis=0).drop(columns="naive")
    table = ratios.join(table)
    table.loc["all"] = table.mean()
    table.loc["all", ratios.columns] = np.exp(np.log(ratios).mean())
    print(table.round(3).to_string())
    print(f"Seconds a fit: median {rows.seconds.median():.1f}, worst {rows.seconds.max():.1f}")


def placebo(folder, name, bins, place, workers):
    data, _, edges = counts(folder, name, bins)
    fit = fitted(data, workers, covariates={"law": gpcox.Step(edges[place])})[0]
    low, high = fit.effect("law").interval(0.95)
    return {"series": name, "low": low, "high": high, "found": not low < 1 < high}


def placebos(folder, index, run, workers):
    """Steps at six even places in the data before the first origin, and the real seat-belt law."""
    jobs = [
        (name, own["origins"][0], round(share * own["origins"][0]))
        for name, own in index.items()
        for share in np.linspace(0.15, 0.85, 6)
    ]
    jobs.append(("uk_drivers", None, 169))  # February 1983
    *rows, law = run(delayed(placebo)(folder, *job, workers) for job in jobs)
    found = pd.DataFrame(rows).query("found")["series"].tolist()
    print(
        f"Made-up steps whose 95% interval excludes no change: {len(found)} of {len(rows)}", found
    )
    print(f"The seat-belt law: {law['low']:.2f} to {law['high']:.2f} times the rate")


def constants(folder, index, run, workers):
    """Hourly to monthly counts of 0.1 to 100,000 a bin, half of them with noise of their own."""
    rng, reported = np.random.default_rng(0), []
    for case in range(400):
        step, bins = ["h", "D", "7D", "MS"][case % 4], int(rng.integers(60, 1200))
        mean = 10 ** rng.uniform(-1, 5) * (rng.gamma(10, 0.1, bins) if case % 8 > 3 else 1)
        edges = pd.date_range("1900", periods=bins + 1, freq=step)
        days = np.diff(edges) / np.diff(edges).mean()
        found = gpcox.CoxProcess(gpcox.Counts(rng.poisson(mean * days), edges)).found
        reported.append("season" in found or "a trend" in found)
    print(f"Constant rates with a season or a trend reported: {np.mean(reported):.1%}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (forecasts, placebos, constants)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--workers", type=int, default=1, help="Above 1, each fit has one core.")
    parser.add_argument("--series", nargs="+")
    args = parser.parse_args()
    index = json.loads((args.folder / "index.json").read_text())
    index = {name: index[name] for name in args.series or index}
    for part in args.parts:
        parts[part](args.folder, index, Parallel(args.workers), args.workers)
