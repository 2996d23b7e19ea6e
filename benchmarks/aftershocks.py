"""Events that trigger events: real catalogues, and simulations with a known truth.

    python benchmarks/aftershocks.py DATA_FOLDER [PART ...]

San Jacinto is the EarthquakeNPP benchmark: 2008 is history, 2009 to 2015 are fitted, and each event
of 2016 and 2017 is scored given all before it, per day and km².
"""

import argparse
import resource
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import gpcox
from gpcox import CoxProcess, Events, Triggering


def hawkes(rng, events, branching, lag=0.2, wave=0.5):
    """About so many events, one a unit of time: their times, and the background's rate."""

    def background(t):
        return (1 - branching) * np.exp(wave * np.sin(7 * t / events)) / np.i0(wave)

    t = rng.uniform(0, events, rng.poisson(3 * events))
    found = [t[rng.random(len(t)) < background(t) / 3]]
    while len(found[-1]):
        t = found[-1].repeat(rng.poisson(branching, len(found[-1])))
        t += rng.exponential(lag, len(t))
        found.append(t[t < events])
    return (
        Events(np.concatenate(found), (0, events)),
        background,
        1 - len(found[0]) / sum(map(len, found)),
    )


def told(fit, start):
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{fit}\n{time.perf_counter() - start:.0f} s, {memory:.1f} GB", flush=True)


def miyagi(data):
    table, start = (
        pd.read_csv(data / "miyagi_aftershocks.csv").query("magnitude >= 2.5"),
        time.perf_counter(),
    )
    events = Events(table["days"], (0.01, 3), marks=table["magnitude"], crop=True)
    for own in (events, Events(events.points, (0.01, 3))):  # the second has only the times
        fit = CoxProcess(own).fit()
        print(fit.forecast(15).total(), "against", table["days"].between(3, 18).sum())
        told(fit, start)


def commits(data):
    start = time.perf_counter()
    told(CoxProcess(gpcox.read(data / "commit_times.csv")).fit(), start)


def san_jacinto(data):
    start, path = time.perf_counter(), data / "san_jacinto_earthquakes.csv.gz"
    options = {"time": "time", "x": "longitude", "y": "latitude", "marks": "magnitude"}
    options |= {"region": ((-117.003, -115.997), (32.997, 34.003)), "crop": True, "unit": "day"}
    past, later = (
        gpcox.read(path, window=w, **options) for w in (("2009", "2016"), ("2016", "2018"))
    )
    fit = CoxProcess(past, triggering=Triggering()).fit()
    print(f"Log likelihood of each of {len(later)} later events: {fit.score(later):.3f}")
    told(fit, start)


def large(data):
    events, start = hawkes(np.random.default_rng(0), 100_000, 0.6)[0], time.perf_counter()
    told(CoxProcess(events, triggering=Triggering()).fit(), start)


def coverage(data, runs=20):
    for branching in (0.0, 0.5):
        held = []
        for seed in range(runs):
            events, background, share = hawkes(np.random.default_rng(seed), 600, branching)
            fit = CoxProcess(events, triggering=Triggering("exponential")).fit(draws=300)
            x, (low, high) = (
                np.linspace(0, 600, 30),
                np.quantile(fit.parameters["branching"], [0.05, 0.95]),
            )
            lower, upper = fit.background.curve(x).interval(0.9)
            held.append(
                [
                    low < share < high,
                    np.mean((lower < background(x)) & (background(x) < upper)),
                    high,
                ]
            )
        print(
            f"Branching {branching}: its 90% interval holds, the background's, its upper end:",
            np.mean(held, 0).round(2),
        )


def chosen(data, runs=100):
    """How often the automatic model adds triggering: to Cox processes, and to cascades."""
    rng, added = np.random.default_rng(0), {"Cox processes": [], "cascades": []}
    for seed in range(runs):
        size, family = (
            int(10 ** rng.uniform(2, 3.7)),
            [gpcox.kernels.Matern12, gpcox.kernels.Matern32][seed % 2],
        )
        kernel = family(rng.uniform(0.1, 1.5), 10 ** rng.uniform(-2, -0.5))
        world = CoxProcess(Events([], (0, 1)), kernel, intercept=np.log(size))
        cascade = hawkes(rng, size, rng.uniform(0.3, 0.8), 10 ** rng.uniform(-2, 0))[0]
        for own, events in zip(added.values(), (world.simulate(seed)[0], cascade)):
            own.append("trigger" in CoxProcess(events).found)
    print({name: f"{np.mean(own):.0%}" for name, own in added.items()})


if __name__ == "__main__":
    parts = {f.__name__: f for f in (miyagi, commits, large, san_jacinto, coverage, chosen)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "The fit should not be trusted")
    for part in args.parts:
        parts[part](args.data)
