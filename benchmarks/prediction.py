"""Held-out prediction by the automatic model: of events, of next year's map, and of coal's folds.

    python benchmarks/prediction.py REFERENCE_FOLDER DATA_FOLDER [events] [fires] [coal]

Each event goes to training or test by a fair coin. The score is the test half's Poisson
log-likelihood gain over a constant rate, in nats per test event, averaged over three splits.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
import references
from scipy.ndimage import gaussian_filter
from scipy.special import xlogy

import gpcox

# `bam` with REML and a thin-plate spline, at the better of two basis sizes, from the references.
MGCV = {"coal": 0.177, "oklahoma": 1.856, "finpines": -0.041, "bei": 0.617}


def gain(counts, edges, seed):
    train = np.random.default_rng(seed).binomial(counts, 0.5)
    fit = gpcox.CoxProcess(gpcox.Counts(train, edges)).fit(draws=300, progress=False)
    mean, test = fit.expected_counts().mean(axis=0), counts - train
    return (test * np.log(mean / train.mean()) - mean + train.mean()).sum() / test.sum()


def events(folder, data):
    print("| problem | gpcox | mgcv |\n|---|---|---|")
    leads = []
    for name, theirs in MGCV.items():
        bins = references.model(references.read(folder, name)).data
        ours = np.mean([gain(bins.counts.astype(int), bins.cuts, seed) for seed in range(3)])
        leads.append(ours - theirs)
        print(f"| {name} | {ours:.3f} | {theirs:.3f} |", flush=True)
    print(f"Mean lead over mgcv: {np.mean(leads):.3f}")


def fires(folder, data, side=32):
    """Where the fires of 2007 fell, given their number, from the years before."""
    table = pd.read_csv(data / "clmfires.csv", parse_dates=["date"])[["x", "y", "date"]]
    area = json.loads((data / "clmfires_window.geojson").read_text())
    whole = gpcox.Events(table, (area, ("1998-01-01", "2008-01-01"))).bin((side, side, "1 year"))
    counts, size = np.nan_to_num(whole.counts), whole.volume[..., -1]
    past = gpcox.Events(table, (area, ("1998-01-01", "2007-01-01")), crop=True)
    fit = gpcox.CoxProcess(past.bin((side, side, "1 year"))).fit()

    def score(mean, test):
        return xlogy(test, mean / mean.sum() / (size / size.sum() + 1e-300)).sum() / test.sum()

    def smooth(years, width):
        blurred, share = (
            gaussian_filter(a, width) for a in (years.sum(-1) + 0.5 * size / size.max(), size)
        )
        return blurred / (share + 1e-300) * size

    widths = np.geomspace(0.2, 4, 25)  # tuned on the year before
    best = max(widths, key=lambda width: score(smooth(counts[..., :-2], width), counts[..., -2]))
    forecasts = {
        "gpcox": fit.forecast("1 year").expected.mean[..., 0],
        "the past average": smooth(counts[..., :-1], 0),
        "a tuned kernel smooth": smooth(counts[..., :-1], best),
    }
    for name, mean in forecasts.items():
        print(f"Next year's fires, by {name}: {score(mean, counts[..., -1]):.3f} nats a fire")


def coal(folder, data):
    table = pd.read_csv(data / "coal_folds.csv")
    half = np.diff(table["year"]).mean() / 2
    edges = np.linspace(table["year"].iloc[0] - half, table["year"].iloc[-1] + half, len(table) + 1)
    model = gpcox.CoxProcess(gpcox.Counts(table["count"], edges))
    loss = -gpcox.cross_validate(model, table["fold"]).groupby("fold")["log_score"].mean()
    print(f"Coal, negative log predictive density a bin: {loss.mean():.3f} (fold 0: {loss[0]:.3f})")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (events, fires, coal)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("references")
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args.references, args.data)
