"""Do events lie closer together than the fitted rate explains? Ripley's K, against simulations."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpcox.posterior.fit import Fit

_SIMULATIONS = 39  # their range is then a 95% envelope
_MOST_EVENTS = 3000  # more are thinned at random, which leaves K as it is
_RADII = 2.0 ** np.arange(-6, 1.5, 0.5)  # in bins
_CLEAR, _EXCESS = 5.0, 1.2  # sd above the simulations' mean, and times it, that fail the check


class Pairs(NamedTuple):
    """K is the mean number of other events within a radius of an event, over their density."""

    radii: np.ndarray
    observed: np.ndarray
    simulated: np.ndarray  # (simulations, radii)
    step: float  # the K of one pair

    @property
    def clumping(self) -> tuple[float, float] | None:
        """The radius at which events most clearly have too many neighbours, and by what factor."""
        mean, variance = self.simulated.mean(0) + self.step, self.simulated.var(0)
        scores = (self.observed - mean) / np.sqrt(np.maximum(variance, self.step * mean))
        scores *= self.observed > _EXCESS * mean
        worst = scores.argmax()
        found = float(self.radii[worst]), float(self.observed[worst] / mean[worst])
        return found if scores[worst] > _CLEAR else None


def pairs(fit: Fit) -> Pairs | None:
    """In space, or for a series in time. None where uniform cells could not mimic the events."""
    from scipy.spatial import KDTree

    events, rng = fit.events, np.random.default_rng([fit.seed, 6])
    if events is None or len(events) < 2 or events.density is not None or fit.sources[0].observers:
        return None
    axes = [a for a in range(len(fit.grid.shape)) if a != fit.data.frame.time] or [0]
    radii = _RADII * np.mean([np.median(np.diff(fit.data.cuts[a])) for a in axes])
    (rates, cells), share = fit.cell_rates(), min(1.0, _MOST_EVENTS / len(events))
    size = cells.volume.sum() / np.prod(
        [np.ptp(e) for a, e in enumerate(fit.grid.edges) if a not in axes]
    )

    def ripley(x: np.ndarray) -> np.ndarray:
        tree = KDTree(x[:, axes])
        return (tree.count_neighbors(tree, radii) - len(x)) * size / max(len(x) * (len(x) - 1), 1)

    def simulated(rate: np.ndarray) -> np.ndarray:
        """In whole cells, less what falls outside the window."""
        expected = (rate.reshape(cells.rows, -1) * (cells.volume.ravel() > 0)).sum(0)
        expected = expected * np.prod(fit.grid.spacing) * events.trials * share
        counts = rng.poisson(expected)
        if not fit.pointwise:  # the likelihood has dealt with the bins' own counts
            home = fit.data.locate(cells.centres)
            own = np.nansum(fit.data.counts.reshape(cells.rows, -1), axis=0) * share
            watched = np.bincount(home, expected * cells.volume.ravel(), len(own)) + 1e-300
            counts = rng.poisson(expected * (own / watched)[home] * np.prod(fit.grid.spacing))
        low, high = fit.grid.boxes(np.repeat(np.arange(len(counts)), counts))
        x = rng.uniform(low, high)
        return ripley(x[events.window.contains(x)])

    picks = np.linspace(0, fit.draws - 1, _SIMULATIONS).astype(int)
    x = events.spread().x[rng.random(len(events)) < share]
    found = np.array([simulated(rates([pick])) for pick in picks])
    return Pairs(radii, ripley(x), found, 2 * size / max(len(x), 1) ** 2)
