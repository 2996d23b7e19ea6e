"""Time each feature on a fresh simulation: smooth, or rough with a rate over four decades."""

import tempfile
import time
from pathlib import Path

import arviz  # noqa: F401  (so that its import is not timed)
import numpy as np
import shapely
import simulate
from matplotlib.figure import Figure

import gpcox


def run(factor, rough):
    rng, size, times = np.random.default_rng(factor), 500 * factor, {}

    def timed(name, function):
        start = time.perf_counter()
        result = function()
        times[name] = f"{time.perf_counter() - start:.2f}"
        return result

    def fit(name, data, **options):
        fit = timed(name, lambda: gpcox.CoxProcess(data, kernel, **options).fit(progress=False))
        times[name] += "" if fit.diagnostics.ok else " (not trusted)"
        return fit

    def rate_of(shape, lengthscale):
        truth = simulate.field(shape, lengthscale, rng, 0.5 if rough else 2.5)
        return 10 * np.exp((truth - truth.mean()) * (np.log(1e4) / np.ptp(truth) if rough else 1))

    kernel = gpcox.kernels.Matern12() if rough else gpcox.kernels.Matern52()
    rate, edges = rate_of((size,), size / 15), np.arange(size + 1)
    plain = fit("plain fit", gpcox.Counts(rng.poisson(rate), edges))
    seasonal = rate * np.exp(np.sin(2 * np.pi * edges[1:] / 52.18))
    fit("season", gpcox.Counts(rng.poisson(seasonal), edges), season=52.18)
    noisy = gpcox.Counts(rng.negative_binomial(5, 5 / (5 + rate)), edges)
    fit("negative binomial", noisy, likelihood="negative-binomial")
    own = np.exp([simulate.field((size // 5,), size / 50, rng) / 2 for _ in range(5)])
    fit("5 groups", gpcox.Counts(rng.poisson(rate[::5] * own), edges[::5], groups=range(5)))
    seeds, box = rng.uniform(0, 64, (size // 10, 2)), shapely.box(0, 0, 64, 64)
    cells = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(seeds), ordered=True))
    regions, risk = shapely.intersection(cells, box), rate_of((64, 64), 12) / 10
    counts = rng.poisson(shapely.area(regions) * risk[tuple(seeds.astype(int).T)])
    fit("polygons", gpcox.Counts.in_regions(counts, regions))
    timed("forecast", lambda: plain.forecast(size // 4))
    halves = (0, size / 2), (size / 2, size)
    timed("ratio, peak and slope", lambda: (plain.ratio(*halves), plain.peak(), plain.slope()))
    timed("checks and evidence", lambda: (plain.check(), plain.evidence()))
    timed("to_arviz", plain.to_arviz)
    with tempfile.TemporaryDirectory() as folder:
        path, figure = Path(folder, "fit.nc"), Figure()
        timed("save and load", lambda: (plain.save(path), gpcox.load(path)))
        timed(
            "plot",
            lambda: (plain.plot(figure.subplots()), figure.savefig(path.with_suffix(".png"))),
        )
    return times
