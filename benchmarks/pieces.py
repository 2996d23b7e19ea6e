"""Each term and observation model against a long run of plain NUTS, by the four measures.

    python benchmarks/pieces.py [NAME ...] [--remake]

The exact posteriors are kept in tests/references/pieces.json. `--remake` runs NUTS again.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import references
import shapely
from aftershocks import hawkes

import gpcox
from gpcox import Counts, CoxProcess, Events

STORE = Path(__file__).parent.parent / "tests" / "references" / "pieces.json"
EDGES = np.arange(49.0)
X = EDGES[:-1] + 0.5
WAVE = np.exp(0.6 * np.sin(X / 7))


def kernel(length=12.0):
    return gpcox.kernels.Matern32(dist.LogNormal(-0.6, 0.4), dist.LogNormal(np.log(length), 0.3))


def series(counts, covariates=None, **options):
    return CoxProcess(Counts(counts, EDGES), kernel(), covariates=covariates, grain=1, **options)


def factor(rng):
    classes = np.arange(48) % 3
    return series(rng.poisson(6 * WAVE * 1.5**classes), {"f": gpcox.Factor(classes)})


def shrunk_factor(rng):
    classes = np.arange(48) % 12
    mean = 8 * WAVE * rng.lognormal(0, 0.5, 12)[classes]
    return series(rng.poisson(mean), {"f": gpcox.Factor(classes)})


def smooth(rng):
    z = rng.uniform(-2, 2, 48)
    return series(rng.poisson(8 * WAVE * np.exp(np.cos(1.5 * z))), {"z": gpcox.Smooth(z)})


def known_step(rng):
    return series(rng.poisson(8 * WAVE * (1 + (X > 20))), {"s": gpcox.Step(20.3)})


def unknown_step(rng):
    return series(rng.poisson(5 * WAVE * (1 + 3 * (X > 20))), {"s": gpcox.Step((14, 26))})


def varying(rng):
    z = rng.normal(size=48)
    return series(rng.poisson(8 * WAVE * np.exp(z * (X / 48 - 0.3))), {"z": gpcox.Varying(z)})


def one_group(rng):
    data = Counts(rng.poisson(6 * WAVE * [1 + 0 * X, 1 + (X > 30)]), EDGES, groups="ab")
    own = {"s": gpcox.Step(30, only="b")}
    fixed = gpcox.kernels.Matern32(0.1, 12.0)
    return CoxProcess(data, kernel(), covariates=own, group_kernel=fixed, grain=1)


def region_effect(rng):
    boxes = [shapely.box(i, j, i + 1, j + 1) for i in range(6) for j in range(5)]
    expected = rng.uniform(5, 30, 30)
    counts = rng.poisson(expected * rng.lognormal(np.arange(30) / 40 - 0.4, 0.35))
    data = Counts.in_regions(counts, boxes, expected=expected)
    return CoxProcess(data, kernel(2.5), covariates={"own": gpcox.RegionEffect()}, grain=1)


def effort(rng):
    def exposure(x):
        return np.maximum(np.sin(x / 3) + 0.5, 0)

    x = rng.uniform(0, 48, 900)
    x = x[rng.random(900) < exposure(x) / 1.5 * np.exp(0.6 * np.sin(x / 7) - 0.6)]
    return CoxProcess(Events(x, (0, 48), exposure=exposure).bin(24), kernel(), grain=2)


def transects(rng):
    lines = np.array([[0, y, 10, y] for y in (1.0, 3, 5, 7, 9)])
    x, offsets = 10 * rng.beta(2, 1.3, 90), rng.normal(0, 0.25, 90).clip(-0.59, 0.59)
    points = np.c_[x, rng.choice(lines[:, 1], 90) + offsets]
    return CoxProcess(
        Counts.on_transects(points, abs(offsets), lines, width=0.6), kernel(4.0), grain=1
    )


def known_background(rng):
    return series(rng.poisson(8 * WAVE + 10), observation=gpcox.Background(10.0))


def measured_background(rng):
    background = 10 * rng.lognormal(0, 0.3, 48)
    measured = gpcox.Background(counts=rng.poisson(4 * background), ratio=0.25)
    return series(rng.poisson(15 * WAVE + background), observation=measured)


def known_delay(rng):
    shares = [0.2, 0.5, 0.8]
    return series(
        rng.poisson(20 * WAVE * np.r_[[1] * 45, shares[::-1]]), observation=gpcox.Delay(shares)
    )


def fitted_delay(rng):
    happened = X.repeat(rng.poisson(15 * WAVE))
    reported = happened + rng.binomial(4, 0.4, len(happened))
    counts = np.histogram(happened[reported < 48], EDGES)[0]
    return series(counts, observation=gpcox.Delay(reports=np.c_[happened, reported]))


def presence(rng):
    return series(rng.poisson(0.7 * WAVE**2) > 0, likelihood="presence")


def zero_inflated(rng):
    return series(rng.poisson(5 * WAVE) * (rng.random(48) > 0.25), likelihood="zero-inflated")


def censored(rng):
    return series([n if n >= 5 else "<5" for n in rng.poisson(4 * WAVE**2)])


def two_data_sets(rng):
    times = rng.choice(X, 150, p=WAVE / WAVE.sum()) + rng.uniform(-0.5, 0.5, 150)
    data = {"plots": Counts(rng.poisson(3 * WAVE), EDGES), "sightings": Events(times, (0, 48))}
    return CoxProcess(data, kernel(), grain=1, bins=48)


def holidays(rng):
    days = pd.date_range("2024-03-01", periods=49)
    counts = rng.poisson(20 * WAVE * np.where(np.arange(48) % 11 == 3, 0.5, 1))
    return CoxProcess(Counts(counts, days), kernel(), holidays=days[3::11], grain=1)


def season_with_noise(rng):
    """The automatic model, as are the rest."""
    week = np.arange(156)
    level = 3.5 + np.sin(week / 8.3) + np.cumsum(rng.normal(0, 0.07, 156))
    counts = rng.poisson(np.exp(level) * rng.gamma(25, 1 / 25, 156))
    return CoxProcess(Counts(counts, pd.date_range("2020", periods=157, freq="7D")))


def season_with_outliers(rng):
    level = np.cumsum(rng.normal(0, 0.03, 140)) + 0.3 * (np.arange(140) % 7 < 2)
    counts = rng.poisson(200 * np.exp(level) * np.where(np.arange(140) % 45 == 9, 3, 1))
    return CoxProcess(Counts(counts, pd.date_range("2020", periods=141)))


def many_groups(rng):
    own = np.cumsum(rng.normal(0, 0.08, (30, 48)), axis=1) + rng.normal(2.5, 0.6, (30, 1))
    return CoxProcess(Counts(rng.poisson(WAVE * np.exp(own)), EDGES, groups=range(30)), grain=1)


def regions(rng):
    square, seeds = shapely.box(0, 0, 1, 1), shapely.MultiPoint(rng.random((60, 2)))
    parts = shapely.intersection(list(shapely.voronoi_polygons(seeds).geoms), square)
    x, y = shapely.get_coordinates(shapely.centroid(parts)).T
    expected = rng.uniform(10, 80, 60)
    counts = rng.poisson(expected * rng.lognormal(0.5 * np.sin(6 * x) * np.cos(5 * y), 0.2))
    return CoxProcess(Counts.in_regions(counts, list(parts), expected=expected))


def space_and_time(rng):
    x, y, t = np.meshgrid(*(np.linspace(0, 1, n) for n in (7, 7, 8)), indexing="ij")
    level = 1.5 + np.sin(7 * x) * np.cos(5 * y) + 0.5 * t + 0.4 * np.sin(8 * x + 7 * t - 6 * y)
    edges = tuple(np.arange(n + 1.0) for n in level.shape)
    return CoxProcess(Counts(rng.poisson(np.exp(level)), edges), grain=1)


def triggered_events(rng):
    events = hawkes(rng, 300, 0.5)[0]
    return CoxProcess(
        events, kernel(80.0), triggering=gpcox.Triggering("exponential"), bins=48, grain=1
    )


def triggered_marks(rng):
    events = hawkes(rng, 300, 0.0)[0]  # with none to find
    events = Events(events.x, (0, 300), marks=rng.exponential(0.4, len(events)))
    return CoxProcess(events, kernel(80.0), triggering=gpcox.Triggering(), bins=48, grain=1)


def triggered_counts(rng):
    counts = [0]
    for mean in 4 * WAVE:
        counts.append(rng.poisson(mean + 0.6 * counts[-1]))
    return series(counts[1:], triggering=gpcox.Triggering("exponential"))


PIECES = {
    f.__name__: f
    for f in (
        *(factor, shrunk_factor, smooth, known_step, unknown_step, varying, one_group),
        *(region_effect, effort, transects, known_background, measured_background, known_delay),
        *(fitted_delay, presence, zero_inflated, censored, two_data_sets, holidays),
        *(season_with_noise, season_with_outliers, many_groups, regions, space_and_time),
        *(triggered_events, triggered_marks, triggered_counts),
    )
}


def build(name):
    return PIECES[name](np.random.default_rng(0))


def exact(name):
    """In the form of a reference problem's posterior. Positive parameters are taken in logs."""
    import jax
    from numpyro.diagnostics import effective_sample_size
    from numpyro.infer import MCMC, NUTS, init_to_median

    model = build(name)
    with jax.enable_x64(True):
        sampler = NUTS(model, target_accept_prob=0.9, init_strategy=init_to_median)
        mcmc = MCMC(sampler, num_warmup=500, num_samples=3000, progress_bar=False)
        mcmc.run(jax.random.key(0))
    draws, posterior = jax.tree.map(np.asarray, mcmc.get_samples()), {}
    draws["expected"] = draws.get("expected_background", draws.get("expected"))
    draws["expected"] = draws["expected"][:, model.data.informative]
    for key in ["expected", *model.prior(1).free]:
        logs = key.endswith(
            ("expected", "scale", "background", "dispersion", "drift", "smoothness", "power")
        )
        values = np.log(draws[key]) if logs else draws[key]
        figures = [values.mean(0), values.std(0), *np.quantile(values, [0.025, 0.975], axis=0)]
        own = {k: np.round(v, 4).tolist() for k, v in zip(("mean", "sd", "q025", "q975"), figures)}
        posterior["log_" * logs + key] = own | {
            "ess": round(effective_sample_size(values[None]).min())
        }
    return {"posterior": posterior}


def measures(name, method="mgvi"):
    fit = build(name).fit(method, progress=False)
    expected = fit.collect(fit.background.expected(fit.data.informative))
    return references.measures(json.loads(STORE.read_text())[name], expected, fit.parameters)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PIECES))
    parser.add_argument("--remake", action="store_true")
    args = parser.parse_args()
    print("| piece | mean error | width | parameter shift | parameter width | NUTS's least ESS |")
    print("|---" * 6 + "|")
    for name in args.names:
        if args.remake:
            found = {name: exact(name)}
            STORE.write_text(
                json.dumps((json.loads(STORE.read_text()) if STORE.exists() else {}) | found)
            )
        cells = [f"{value:.2f}" for value in list(measures(name).values())[:4]]
        least = min(own["ess"] for own in json.loads(STORE.read_text())[name]["posterior"].values())
        print(f"| {name.replace('_', ' ')} | {' | '.join(cells)} | {least} |", flush=True)
