"""Simulate a cascade from one draw of its response."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpcox.data.counts import Counts
from gpcox.data.events import Events
from gpcox.data.windows import Window
from gpcox.triggering.likelihood import Cascade
from gpcox.triggering.past import coverage, known, surviving

_CRITICAL = 0.98  # offspring of a simulated event within the span, at most, so that cascades end


class Simulator:
    """For events in a `window`, given the observed ones before its start."""

    def __init__(self, cascade: Cascade, window: Window) -> None:
        self.cascade, self.window, (self.start, self.end) = cascade, window, window.bounds[-1]
        self.rates, self.sds = cascade.pasts[0].rates, cascade.pasts[0].sds
        rows = [past.times < self.start for past in cascade.pasts]
        self.x = np.vstack([past.x[own] for past, own in zip(cascade.pasts, rows)])
        self.shares = np.vstack([past.shares[own] for past, own in zip(cascade.pasts, rows)])
        self.member = np.arange(len(rows)).repeat([own.sum() for own in rows])
        self.timely = surviving(self.x[:, -1], self.rates, self.start, self.end)
        self.marks = cascade.response.shares(cascade.data.marks, len(cascade.data))  # to resample

    def __call__(
        self, draw: int, x: np.ndarray, member: np.ndarray, rng: np.random.Generator
    ) -> Events:
        """Background events `x`, with all that they and the past trigger."""
        decay, sizes = self.cascade.response.draws(draw).factors()
        picks = rng.integers(len(self.marks), size=len(x))
        found, productivity = [(x, member, picks)], sizes.sum(axis=1)
        usual = (
            self.marks.mean(axis=0)
            @ productivity
            * (decay @ -np.expm1(-self.rates * (self.end - self.start)))
        )
        damped = decay * min(1.0, _CRITICAL / (usual + 1e-300))
        old = self._children(self.x, self.member, self.shares, self.timely, decay, sizes, rng)
        found.append(old)
        x, member, picks = (np.concatenate(part) for part in zip(*found))
        while len(x):
            timely = surviving(x[:, -1], self.rates, self.start, self.end)
            x, member, picks = new = self._children(
                x, member, self.marks[picks], timely, damped, sizes, rng
            )
            found.append(new)
        x, member, picks = (np.concatenate(part) for part in zip(*found))
        data = self.cascade.data
        return Events.exact(
            data, x, member, self.window, 1, None if data.marks is None else data.marks[picks]
        )

    def _children(
        self, x: Any, member: Any, shares: Any, timely: Any, decay: Any, sizes: Any, rng: Any
    ) -> Any:
        """Those in the window: their places, groups, and the events whose marks they take."""
        means = np.cumsum((shares @ sizes.sum(axis=1)) * (timely @ decay))
        total = means[-1] if len(x) else 0.0
        parents = np.searchsorted(means, total * rng.random(rng.poisson(total)))

        def chosen(weights: np.ndarray) -> np.ndarray:
            ends = weights.cumsum(axis=1)
            return (ends < ends[:, -1:] * rng.random((len(ends), 1))).sum(axis=1)

        new, rate = x[parents], self.rates[chosen(timely[parents] * decay)]
        first = np.maximum(new[:, -1], self.start)
        new[:, -1] = (
            first - np.log1p(rng.random(len(new)) * np.expm1(-rate * (self.end - first))) / rate
        )
        sd = self.sds[chosen(shares[parents] @ sizes)]
        new[:, :-1] += sd[:, None] * rng.standard_normal(new[:, :-1].shape)
        inside, data = self.window.contains(new), self.cascade.data
        if data.density is not None:
            inside[inside] = data.density.at(data.frame, new[inside]) > 0
        return (
            new[inside],
            member[parents][inside],
            rng.integers(len(self.marks), size=inside.sum()),
        )


def continued(
    cascade: Cascade, bins: Counts, background: np.ndarray, sample: Any
) -> tuple[Any, Any]:
    """For counts: the means and counts (draws, ..., periods) in later `bins`, one after another."""
    data, response = cascade.data, cascade.response.draws(slice(None))
    rates, weights = np.exp(response.log_rates), response.weights()
    cuts, ends, usual = bins.cuts[-1], data.cuts[-1][1:], np.median(np.diff(data.cuts[-1]))
    before = ends <= cuts[0] + 1e-9 * np.ptp(ends)
    state = known(data)[:, before] @ np.exp(-np.outer(np.maximum(cuts[0] - ends[before], 0), rates))
    state = weights[:, None] * state
    offspring = weights @ -np.expm1(-rates * np.ptp(cuts))
    damped = weights * np.minimum(1, _CRITICAL / (offspring + 1e-300))[:, None]
    own = background.reshape(len(weights), -1, len(cuts) - 1)
    means, counts = np.zeros(own.shape), np.zeros(own.shape, int)
    for step, (width, seen) in enumerate(zip(np.diff(cuts), coverage(bins).T)):
        parts = max(1, round(width / usual))  # a generation takes one of the data's bins
        fading = np.exp(-rates * width / parts)
        for _ in range(parts):
            triggered = state @ (1 - fading)
            drawn = sample(mean := own[..., step] / parts + seen * triggered)
            means[..., step] += mean
            counts[..., step] += drawn
            parents = np.where(seen > 0, drawn / (seen + 1e-300), triggered)
            state = state * fading + parents[..., None] * damped[:, None]
    return means.reshape(background.shape), counts.reshape(background.shape)
