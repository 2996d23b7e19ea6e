"""Rough looks at the counts, so that a fit starts near its answer on a grid that suits."""

import math

import numpy as np

from gpcox.data.counts import Counts
from gpcox.data.windows import pooled

_ALIKE, _SCATTERED = 3.0, 6.0  # standard errors; the second statistic has a long tail


def correlation(data: Counts) -> tuple[float, list[float]] | None:
    """The sd of the log rate, and per axis the lag at which its correlation halves.

    None if the counts show no clear pattern.
    """
    if data.regions is not None:
        return None
    shape = (-1, *data.bin_shape)
    counts = data.rough_counts.reshape(shape).sum(0)
    effort = np.where(data.informative, data.effort, 0).reshape(shape).sum(0)
    while counts.mean() < 1 and max(counts.shape) >= 32:
        counts, effort = _halve(counts), _halve(effort)
    seen = effort > 0.3 * effort.mean()
    if seen.sum() < 8:
        return None
    level = np.log((counts + 0.5) / np.where(seen, effort, 1))
    level = np.where(seen, level - level[seen].mean(), 0)
    total, signal, widths = (level**2).sum() / seen.sum(), 0.0, []
    for axis, cuts in enumerate(data.cuts):
        values = np.moveaxis(level, axis, 0).reshape(level.shape[axis], -1)
        lags = np.unique(np.geomspace(1, max(len(values) // 2, 1), 30).round().astype(int))
        products = (np.vdot(values[lag:], values[:-lag]) / seen.sum() for lag in lags)
        first = next(products)
        if first < max(3 * total / math.sqrt(seen.sum()), 1e-12):  # chance, or rounding
            return None
        lag = next((lag for lag, value in zip(lags[1:], products) if value < first / 2), lags[-1])
        signal = max(signal, first)
        widths.append((lag - 0.5) * (cuts[-1] - cuts[0]) / len(values))
    return math.sqrt(signal), widths


def ripple(data: Counts, residuals: np.ndarray, weights: np.ndarray) -> dict[int, np.ndarray]:
    """By axis, the length scale and variance of any clear pattern in a fit's residuals.

    Those of a good fit neither resemble their neighbours nor scatter more than the likelihood
    says, however coarsely they are binned. The first tells more of the length scale.
    """
    if data.regions is not None:
        return {}
    residuals, weights = (a.reshape(-1, *data.bin_shape).sum(0) for a in (residuals, weights))
    alike, clearest = {}, np.full(len(data.cuts), _ALIKE)
    scattered, widest = {}, _SCATTERED
    while max(residuals.shape) >= 16:
        scores, seen = residuals / np.sqrt(weights + 1e-300), weights >= 1
        widths = [np.ptp(cuts) / size for cuts, size in zip(data.cuts, scores.shape)]
        for axis, width in enumerate(widths):
            values = np.moveaxis(scores, axis, 0)
            products = values[1:] * values[:-1]
            clarity = products.sum() / (np.linalg.norm(products) + 1e-300)
            if clarity > clearest[axis]:
                variance = products.sum() / weights.sum()
                alike[axis], clearest[axis] = np.array([2 * width, variance]), clarity
        excess = (scores[seen] ** 2 - 1).sum()
        if (clarity := excess / np.sqrt((2 + 1 / weights[seen]).sum() + 1e-300)) > widest:
            variance, widest = np.log1p(excess / weights[seen].sum()), clarity
            scattered = {axis: np.array([width, variance]) for axis, width in enumerate(widths)}
        residuals, weights = _halve(residuals), _halve(weights)
    return alike or scattered


def _halve(values: np.ndarray) -> np.ndarray:
    """Sums of neighbouring bins, along each axis that has enough of them."""
    return pooled(values, [1 + (size >= 16) for size in values.shape])
