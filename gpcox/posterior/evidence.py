"""Is there any evidence that the rate varies? A Monte Carlo test, free of the fitted rate."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from gpcox.data import censored
from gpcox.data.counts import Counts
from gpcox.posterior.checks import typical_noise
from gpcox.posterior.fit import Fit

SIMULATIONS = 999
_HALVINGS = 10  # of the window, over all its axes, into the smallest blocks
_PHASES = 12  # into which a season is folded


@dataclasses.dataclass(frozen=True, repr=False)
class Evidence:
    """`p_value` is the share of constant-rate simulations that look as uneven as the data."""

    p_value: float

    def __repr__(self) -> str:
        if self.p_value > 0.05:
            return f"The data are compatible with a constant rate (p = {self.p_value:.2f})."
        strength = "strong" if self.p_value <= 0.005 else "some"
        bound = "≤" if self.p_value <= 0.001 else "="
        return f"There is {strength} evidence that the rate varies (p {bound} {self.p_value:.3f})."


def _partitions(fit: Fit, data: Counts) -> np.ndarray:
    """Ways (ways, bins) to pool the bins: in blocks of every size, and by each season's phase."""
    low, high = np.array(data.window.bounds).T
    centres, time = data.centres, data.frame.time
    place = np.clip((centres - low) / (high - low), 0, 1 - 1e-9)
    sides = 2 ** np.arange(1, max(1, _HALVINGS // len(low)) + 1)
    ways = [np.ravel_multi_index((place * n).astype(int).T, [n] * len(low)) for n in sides]
    for name, periods in fit.parameters.items():
        if time is not None and name.endswith("period") and periods.ndim == 1:
            phase = data.frame.axes[time].clock(centres[:, time]) / np.median(periods) % 1
            ways.append((phase * _PHASES).astype(int))
    return np.array(ways)


def evidence(fit: Fit) -> Evidence:
    """The largest standardised deviance among those poolings, and the scatter of single bins."""
    data, rng, noise = fit.data, np.random.default_rng(fit.seed), typical_noise(fit)
    if fit.events is not None and fit.pointwise and len(fit.grid.shape) == 1:
        data = fit.events.spread().tally(fit.grid.edges)
    if data.ranges is not None:
        effort = data.effort.reshape(data.rows, -1) * data.informative.reshape(data.rows, -1)
        total = (fit.average(fit.expected()) * data.informative).reshape(data.rows, -1).sum(1)
        constant = (effort * (total / effort.sum(1).clip(1e-300))[:, None]).ravel()
        own = rng.spawn(1)[0]  # simulated data may have come from this very seed
        counts = censored.filled(
            data.counts.ravel(), data.ranges, lambda: noise.sample(own, constant + 1e-300)
        )
        data = data.replace(counts=counts.reshape(data.counts.shape), ranges=None)
    ways = _partitions(fit, data)
    _, first, unit = np.unique(ways.T @ rng.integers(1, 2**40, len(ways)), True, True)
    pools = [
        sparse.csr_array((np.ones(len(first)), (way[first], range(len(first))))) for way in ways
    ]
    counts, effort = (
        np.where(data.observed, a, 0).reshape(data.rows, -1) for a in (data.counts, data.effort)
    )
    deviances, scatter = np.zeros((len(ways), SIMULATIONS + 1)), np.zeros(2)
    for seen, weight in zip(counts, effort):
        if not seen.any():
            continue
        mean = weight / weight.sum() * seen.sum()
        excess = _excess(noise, mean)
        observed, expected, extra = (np.bincount(unit, a) for a in (seen, mean, excess))
        shares: Any = np.tile(expected, (SIMULATIONS, 1))
        if excess.any():
            spread = extra / np.maximum(expected, 1e-150) ** 2 + 1e-12
            shares *= rng.gamma(1 / spread, spread, shares.shape)
        else:
            busy = mean > 1  # rarer counts scatter too wildly for a normal limit
            scatter += ((seen - mean)[busy] ** 2 / mean[busy] - 1).sum(), (2 + 1 / mean[busy]).sum()
        replicas = rng.multinomial(int(seen.sum()), shares / shares.sum(axis=1, keepdims=True))
        table = np.vstack([observed, replicas, expected]).T
        for level, pooled in enumerate(pool @ table for pool in pools):
            deviances[level] += xlogy(
                pooled[:, :-1], pooled[:, :-1] / (pooled[:, -1:] + 1e-300)
            ).sum(0)
    centre, sd = deviances.mean(axis=1, keepdims=True), deviances.std(axis=1, keepdims=True)
    worst = ((deviances - centre) / (sd + 1e-9)).max(axis=0)
    if len(first) < data.volume.size and scatter[1] > 2 * len(first):  # too many bins to simulate
        single = np.r_[scatter[0] / np.sqrt(scatter[1]), rng.standard_normal(SIMULATIONS)]
        worst = np.maximum(worst, single)
    return Evidence(float((worst >= worst[0] - 1e-6).mean()))


def _excess(noise: Any, mean: np.ndarray) -> np.ndarray:
    """The variance beyond Poisson's, of counts whose own mean is `mean`."""
    kept, variance = noise.moments(mean + 1e-300)
    return np.maximum(variance / kept - 1, 0) * mean * mean / kept
