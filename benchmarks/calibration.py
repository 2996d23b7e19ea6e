"""Simulate from the prior, fit, and count how often the intervals hold the truth.

python benchmarks/calibration.py [--runs 200] [--figure FILE]
"""

import argparse

import numpy as np
import numpyro.distributions as dist
from scipy import stats

import gpcox

# Shape, typical count per bin, and typical length scale in bins.
CASES = {"sparse 1-D": ((100,), 0.1, 10), "rich 1-D": ((200,), 100, 15), "2-D": ((20, 20), 1, 3)}


def ranks(case, runs, draws=400):
    """For each quantity, the share of posterior draws under the truth, run by run."""
    shape, count, length = CASES[case]
    kernel = gpcox.kernels.Matern32(dist.LogNormal(-0.3, 0.4), dist.LogNormal(np.log(length), 0.4))
    blank = gpcox.Counts(np.zeros(shape), tuple(np.arange(n + 1) for n in shape))
    model = gpcox.CoxProcess(blank, kernel, intercept=dist.Normal(np.log(count), 0.5), grain=1)
    rows = []
    for seed in range(runs):
        data, truth = model.simulate(seed)
        fit = model.with_data(data).fit(draws=draws, seed=runs + seed, progress=False)
        point = np.random.default_rng(seed).uniform(0.5, np.array(shape) - 0.5, (1, len(shape)))
        true, drawn = (
            {"rate": p.rate(point)[:, 0], "total": p.total().draws, **p.parameters}
            for p in (truth, fit)
        )
        rows.append({name: (drawn[name] < true[name]).mean() for name in true})
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def passes(ranks):
    """Whether ranks are uniform, and the 90% intervals cover within three standard errors."""
    cover = (abs(ranks - 0.5) <= 0.45).mean()
    return stats.kstest(ranks, "uniform").pvalue > 0.002 and cover > 0.9 - 0.9 / len(ranks) ** 0.5


def false_alarms(runs):
    """The p-values of `evidence` on constant-rate counts. The test needs no real fit."""
    rng = np.random.default_rng(0)
    for seed in range(runs):
        data = gpcox.Counts(rng.poisson(rng.choice([0.2, 2, 50]), 100), np.arange(101))
        yield gpcox.CoxProcess(data, False).prior(1, seed).evidence().p_value


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--figure")
    args = parser.parse_args()
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.4), sharey=True, layout="constrained")
    errors = [200 * np.sqrt(p * (1 - p) / args.runs) for p in (0.5, 0.9)]
    print("Two standard errors: {:.1f} and {:.1f} points.".format(*errors))
    print("| 50% / 90% | rate | total | scale | lengthscale | intercept |\n" + "|---" * 6 + "|")
    levels = np.linspace(0, 1, 101)
    for ax, case in zip(axes, CASES):
        cells, margin = [], 2 * np.sqrt(levels * (1 - levels) / args.runs)
        ax.fill_between(levels, -margin, margin, color="0.88", lw=0, label="2 standard errors")
        for name, values in ranks(case, args.runs).items():
            cover = (abs(values - 0.5) <= levels[:, None] / 2).mean(axis=1)
            cells.append(f"{100 * cover[50]:.0f} / {100 * cover[90]:.0f}")
            ax.plot(levels, cover - levels, lw=1, label=name)
        ax.set(title=case, xlabel="level of the interval")
        print(f"| {case} | {' | '.join(cells)} |", flush=True)
    axes[0].set_ylabel("coverage less level")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right", frameon=False)
    if args.figure:
        figure.savefig(args.figure, dpi=110)
    p = np.array(list(false_alarms(5 * args.runs)))
    print(
        f"False alarms in {len(p)} runs:",
        *(f"{(p <= a).mean():.1%} at {a};" for a in (0.05, 0.005)),
    )
