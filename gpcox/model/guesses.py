"""Rough looks at the counts, so that a fit starts near its answer on a grid that suits."""

import math

import numpy as np

from gpcox.data.counts import Counts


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
        if first < 3 * total / math.sqrt(seen.sum()):
            return None
        lag = next((lag for lag, value in zip(lags[1:], products) if value < first / 2), lags[-1])
        signal = max(signal, first)
        widths.append((lag - 0.5) * (cuts[-1] - cuts[0]) / len(values))
    return math.sqrt(signal), widths


def ripple(data: Counts, residuals: np.ndarray, weights: np.ndarray) -> dict[int, np.ndarray]:
    """By axis, the length scale and variance of any clear pattern in a fit's residuals.

    Those of a good fit do not resemble their neighbours, however coarsely they are binned.
    """
    if data.regions is not None:
        return {}
    residuals, weights = (a.reshape(-1, *data.bin_shape).sum(0) for a in (residuals, weights))
    found, clearest = {}, np.full(len(data.cuts), 3.0)
    while max(residuals.shape) >= 16:
        scores = residuals / np.sqrt(weights + 1e-300)
        for axis, cuts in enumerate(data.cuts):
            values = np.moveaxis(scores, axis, 0)
            products = values[1:] * values[:-1]
            clarity = products.sum() / (np.linalg.norm(products) + 1e-300)
            if clarity > clearest[axis]:
                length, variance = 2 * np.ptp(cuts) / len(values), products.sum() / weights.sum()
                found[axis], clearest[axis] = np.array([length, variance]), clarity
        residuals, weights = _halve(residuals), _halve(weights)
    return found


def _halve(values: np.ndarray) -> np.ndarray:
    """Sums of neighbouring bins, along each axis that has enough of them."""
    for axis in np.flatnonzero(np.array(values.shape) >= 16).tolist():
        values = np.add.reduceat(values, np.arange(0, values.shape[axis], 2), axis)
    return values
