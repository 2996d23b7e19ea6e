"""Counts and events that have not been seen: forecasts, nowcasts and simulated patterns."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from gpcox.data import labels
from gpcox.data.counts import Counts
from gpcox.data.events import Events
from gpcox.data.future import future_bins
from gpcox.data.grid import Grid
from gpcox.data.windows import Window, bin_index, mesh, midpoints
from gpcox.observation.delay import Delay
from gpcox.observation.likelihoods import NegativeBinomial, Poisson, Presence
from gpcox.posterior.estimate import Estimate
from gpcox.posterior.fit import Covariates, Fit
from gpcox.posterior.tables import places
from gpcox.triggering.simulation import Simulator, continued

MOST_EVENTS = 1e8
_WILD = 5  # times the median forecast


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """Some `bins`, with their `expected` counts and the `counts` that may be seen.

    Its methods take a `group` and a `level` as those of a `Posterior` do.
    """

    bins: Counts
    expected: Estimate
    counts: Estimate

    @classmethod
    def of(cls, bins: Counts, expected: np.ndarray, counts: np.ndarray) -> Forecast:
        where = places(bins)
        return cls(
            bins,
            Estimate(expected, "expected count", "events", where),
            Estimate(counts, "count", "events", where),
        )

    def total(self, window: Any = None, group: Any = None) -> Estimate:
        """The count over all the bins, or those whose middles lie in a `window`."""
        bins = self.bins
        chosen = Window.of(window, bins.frame, bins.window.bounds).contains(bins.centres)
        totals = self.counts.draws.reshape(-1, bins.rows, len(chosen)) @ (chosen | (window is None))
        rows = slice(None) if group is None else [labels.find(bins.groups or (), group, "group")]
        return Estimate(totals[:, rows].sum(axis=1), "total count", "events")

    def to_frame(self, level: float = 0.95) -> Any:
        """A row per bin: the median expected count, and an interval for the count itself."""
        table = self.counts.to_frame(level).drop(columns=["mean", "sd"])
        table.insert(len(self.counts.coords), "expected", self.expected.median.ravel())
        return table

    def __repr__(self) -> str:
        return f"forecast counts, with 95% intervals\n{self.to_frame()!r}"


def unreported(fit: Fit) -> Forecast | None:
    """For the bins of a series after its last count, whose covariates the data give."""
    data = fit.data
    seen: Any = data.observed.reshape(data.rows, -1).any(axis=0)
    first = len(seen) - int(seen[::-1].argmax())
    if len(data.cuts) > 1 or first == len(seen) or not (data.effort[..., first:] > 0).all():
        return None
    cuts = data.cuts[0][first:]
    bins = Counts.blank(data, [cuts], data.window.along(0, *cuts[[0, -1]]))
    expected = fit.collect(fit.expected())[..., first:]
    return Forecast.of(bins, expected, fit.sample_counts(expected, 0))


def forecast(fit: Fit, bins: Counts, covariates: Covariates, seed: int) -> Forecast:
    rates, effort = fit.background.rates(bins, covariates), bins.effort
    expected = fit.collect(lambda chunk: rates(chunk) * effort, effort.size)
    if fit.cascade is None:
        return Forecast.of(bins, expected, fit.sample_counts(expected, seed))
    return Forecast.of(
        bins, *_cascades(fit, bins, expected, np.random.default_rng([fit.seed, 2, seed]))
    )


def _cascades(fit: Fit, bins: Counts, expected: np.ndarray, rng: Any) -> tuple[Any, Any]:
    """The background's `expected` counts with each draw's triggered events, and its counts."""
    if fit.events is None:
        return continued(
            fit.cascade, bins, expected, lambda mean: fit.likelihood(2).sample(rng, mean)
        )
    simulate, boxes, counts = (
        Simulator(fit.cascade, bins.window),
        Grid(bins.cuts),
        np.empty(expected.shape, int),
    )
    low, high = boxes.boxes(np.arange(bins.volume.size))
    whole = (high - low).prod(axis=1) / np.where(bins.volume > 0, bins.volume, np.inf).ravel()
    totals = expected.reshape(fit.draws, -1).sum(axis=1)
    if np.median(totals) > MOST_EVENTS / fit.draws:
        raise ValueError(f"{np.median(totals):.3g} events a draw are too many. Forecast less far.")
    # A wild draw of the background is simulated in part, and scaled up.
    for draw, (mean, part) in enumerate(
        zip(expected, np.maximum(1, totals / (_WILD * np.median(totals) + 1e3)))
    ):
        drawn = rng.poisson(mean.reshape(bins.rows, -1) * whole / part).ravel()
        member, box = np.divmod(np.repeat(np.arange(drawn.size), drawn), len(whole))
        inside = bins.window.contains(x := rng.uniform(low[box], high[box]))
        new = simulate(draw, x[inside], member[inside], rng)
        index = new.member * len(whole) + bins.locate(new.x)
        every, own = (
            np.bincount(i, minlength=mean.size).reshape(mean.shape)
            for i in (index, (member * len(whole) + box)[inside])
        )
        counts[draw] = np.minimum(every * part, 1e18)
        mean += (every - own) * part
    return expected, counts


def nowcast(fit: Fit, seed: int) -> Forecast:
    data, source, rng = fit.data, fit.sources[0], np.random.default_rng([fit.seed, 5, seed])
    likelihood = fit.likelihood(1 + len(data.shape))
    if [type(o) for o in source.observers] != [Delay] or not isinstance(
        likelihood, Poisson | NegativeBinomial
    ):
        raise ValueError(
            "A nowcast needs Poisson or negative binomial counts with observation=gpcox.Delay(...)."
        )
    rates, seen = fit.rates(), fit.collect(fit.expected()) * data.observed
    expected = fit.collect(lambda chunk: rates(chunk) * data.effort, seen[0].size)
    missing, counts = np.maximum(expected - seen, 0), np.where(data.observed, data.counts, 0)
    if isinstance(likelihood, NegativeBinomial):  # the reports so far tell of the bin's own factor
        missing *= likelihood.factor(rng, counts, seen)
    return Forecast.of(data, expected, counts.astype(int) + Poisson().sample(rng, missing))


def events(fit: Fit, region: Window, draw: int, seed: int, covariates: Covariates) -> Events:
    """Simulate in whole boxes, and then keep what falls in the window."""
    data, rng = fit.data, np.random.default_rng([fit.seed, 3, draw, seed])
    edges = list(fit.grid.covering(region.bounds)[0].edges)
    raster = None if data.density is None else data.density.pixels(data.frame, region.bounds)
    if raster is not None:
        edges = raster.cut(edges)
    kept = region.measure(edges).ravel() > 0
    x, sides = (mesh([measure(e) for e in edges])[kept] for measure in (midpoints, np.diff))
    exposure = np.nan_to_num(data.exposure).reshape(data.rows, -1)[:, data.locate(x)]
    if (time := data.frame.time) is not None:
        future = future_bins(data, float(np.diff(data.cuts[time])[-1]))
        later = np.nan_to_num(future.exposure).reshape(data.rows, -1)[:, future.locate(x)]
        exposure = np.where(x[:, time] > data.cuts[time][-1], later, exposure)
    if raster is not None:
        exposure = exposure * np.nan_to_num(raster.at(data.frame, x))
    rate = np.exp(fit.log_rates(x, covariates)(slice(draw, draw + 1)))[0]
    expected = (rate * exposure * sides.prod(axis=1)).ravel()
    if expected.sum() > MOST_EVENTS:
        raise ValueError(f"{expected.sum():.3g} events are too many. Use predictive_counts().")
    member, box = np.divmod(_scatter(fit, x, expected, draw, rng), len(x))
    points = x[box] + sides[box] * (rng.random((len(box), x.shape[1])) - 0.5)
    inside, trials = region.contains(points), fit.events.trials if fit.events is not None else 1
    if fit.cascade is not None and fit.events is None:
        raise ValueError(
            "Counts that trigger each other have no events. Use forecast() or simulate()."
        )
    if fit.cascade is not None:
        return Simulator(fit.cascade, region)(draw, points[inside], member[inside], rng)
    return Events.exact(data, points[inside], member[inside], region, trials)


def _scatter(fit: Fit, x: np.ndarray, expected: np.ndarray, draw: int, rng: Any) -> np.ndarray:
    """For each event, its place in `expected`. The likelihood holds for the data's bins."""
    likelihood = fit.likelihood(1, [draw])
    if type(likelihood) in (Poisson, Presence):
        return np.repeat(np.arange(expected.size), rng.poisson(expected))
    # Beyond the data, its bins go on at their usual width.
    index = [
        bin_index(cuts, c)
        + np.ceil((c - np.clip(c, *cuts[[0, -1]])) / np.median(np.diff(cuts)))
        - (c < cuts[0])
        for cuts, c in zip(fit.data.cuts, x.T)
    ]
    home = np.unique([fit.data.locate(x), *index], axis=1, return_inverse=True)[1].ravel()
    home = (home + (home.max() + 1) * np.arange(fit.data.rows)[:, None]).ravel()
    means, order = np.bincount(home, expected), np.argsort(home, kind="stable")
    owner = np.repeat(np.arange(len(means)), likelihood.sample(rng, means))
    places = np.cumsum(means)[owner] - means[owner] * rng.random(len(owner))
    return order[np.searchsorted(np.cumsum(expected[order])[:-1], places)]
