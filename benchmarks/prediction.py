"""Held-out prediction with no prior given, for each kernel, and the ten-fold score on coal.

    python benchmarks/prediction.py REFERENCE_FOLDER DATA_FOLDER [--kernels Matern32 ...]

Each event goes to training or test by a fair coin. The score is the test half's Poisson
log-likelihood gain over a constant rate, in nats per test event, averaged over three splits.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import references

import gpcox

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("references")
parser.add_argument("data", type=Path)
parser.add_argument("--kernels", nargs="+", default=["Matern12", "Matern32", "Matern52"])
args = parser.parse_args()


def gain(counts, edges, kernel, seed):
    train = np.random.default_rng(seed).binomial(counts, 0.5)
    model = gpcox.CoxProcess(gpcox.Counts(train, edges), getattr(gpcox.kernels, kernel)())
    mean, test = model.fit(draws=300, progress=False).expected_counts().mean(axis=0), counts - train
    return (test * np.log(mean / train.mean()) - mean + train.mean()).sum() / test.sum()


problems = {}
for name in ("coal", "oklahoma", "finpines", "bei", "influenza"):
    data = references.model(references.read(args.references, name)).data
    problems[name] = data.counts.astype(int), data.cuts
weekly = pd.read_csv(args.data / "influenza_meningococcus_weekly.csv")["meningococcus"].to_numpy()
problems["meningococcus"] = weekly, np.arange(len(weekly) + 1)
canes = gpcox.Events(pd.read_csv(args.data / "brambles.csv")[["x", "y"]], [(0, 1)] * 2).bin(40)
problems["brambles"] = canes.counts.astype(int), canes.cuts

print("| problem |", " | ".join(args.kernels), "|\n" + "|---" * (1 + len(args.kernels)) + "|")
for name, problem in problems.items():
    scores = [np.mean([gain(*problem, kernel, s) for s in range(3)]) for kernel in args.kernels]
    print(f"| {name} |", " | ".join(f"{score:.3f}" for score in scores), "|", flush=True)

table = pd.read_csv(args.data / "coal_folds.csv")
half = np.diff(table["year"]).mean() / 2
edges = np.linspace(table["year"].iloc[0] - half, table["year"].iloc[-1] + half, len(table) + 1)
model = gpcox.CoxProcess(gpcox.Counts(table["count"], edges))
loss = -gpcox.cross_validate(model, table["fold"]).groupby("fold")["log_score"].mean()
print(f"Coal, negative log predictive density per bin: {loss.mean():.3f} (fold 0: {loss[0]:.3f})")
