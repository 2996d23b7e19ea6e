"""One data set's part of the model: from the terms' coefficients to its log expected counts."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpcox.backend.arrays import Array, Module, namespace, static
from gpcox.backend.maps import flat, is_linear
from gpcox.observation.binning import Binning, Direct
from gpcox.observation.observers import Observed, Stages


def _total(values: Sequence[Array]) -> Array:
    return functools.reduce(operator.add, values)


class Sum(Module):
    """Adds terms on the cells, integrates their exponential, and adds the terms on the bins."""

    binning: Binning
    on_bins: tuple[bool, ...] = static()  # for each term
    shape: tuple[int, int] = static()  # groups and cells

    def split(self, values: Sequence[Array]) -> tuple[Array, Array]:
        """The terms' values, or None for those that have no part, summed on cells and on bins."""
        pairs = [pair for pair in zip(values, self.on_bins) if pair[0] is not None]
        bins = _total([value for value, on_bins in pairs if on_bins])  # the intercept, at least
        xp, shape = namespace(bins), (*bins.shape[:-2], *self.shape)
        cells = [value for value, on_bins in pairs if not on_bins]
        total = _total(cells) if cells else xp.zeros((), bins.dtype)
        return total if total.shape == shape else xp.broadcast_to(total, shape), bins

    def log_rate(self, values: Sequence[Array]) -> tuple[Array, Sum]:
        """The log of each bin's mean rate (..., groups * bins), and the sum linearised there."""
        cells, bins = self.split(values)
        log_mean, tangent = self.binning.log_mean(cells)
        return flat(log_mean + bins, 2), self.replace(binning=tangent)


class Predictor(Module):
    """`eta`: the log expected counts, followed by any numbers that the observers predict."""

    maps: tuple[Any, ...]  # for each block, its map to the cells or bins, or None
    sum: Sum
    log_effort: Array
    stages: Stages | None

    @property
    def linear(self) -> bool:
        plain = isinstance(self.sum.binning, Direct) and self.stages is None
        return plain and all(map(is_linear, filter(None, self.maps)))

    def linearise(self, parts: Sequence[Array]) -> tuple[Array, Tangent]:
        """From each block's coefficients to `eta`, and its Jacobian there."""
        pairs = [(None, None) if f is None else f.linearise(x) for f, x in zip(self.maps, parts)]
        log_rate, linearised = self.sum.log_rate([value for value, _ in pairs])
        eta, observed = log_rate + self.log_effort, None
        if self.stages is not None:
            eta, observed = self.stages.linearise(eta, parts)
        return eta, Tangent(tuple(jacobian for _, jacobian in pairs), linearised, observed)


class Tangent(Module):
    """A predictor's Jacobian."""

    maps: tuple[Any, ...]
    sum: Sum
    observed: Observed | None

    def apply(self, parts: Sequence[Array]) -> Array:
        cells, bins = self.sum.split([f and f.apply(x) for f, x in zip(self.maps, parts)])
        change = flat(self.sum.binning.mean(cells) + bins, 2)
        return change if self.observed is None else self.observed.apply(change, parts)

    def transpose(self, y: Array, squared: bool = False) -> list[Array]:
        """Each block's part, or None. If `squared`, roughly the diagonal of `J' diag(y) J`."""
        own: dict[int, Array] = {}
        if self.observed is not None:
            y, own = self.observed.gain(y) if squared else self.observed.transpose(y)
        bins = y.reshape(*y.shape[:-1], self.sum.shape[0], -1)
        cells, parts = self.sum.binning.spread(bins), []
        for index, (f, on_bins) in enumerate(zip(self.maps, self.sum.on_bins)):
            pull = None if f is None else f.gain if squared else f.transpose
            parts.append(own.get(index) if pull is None else pull(bins if on_bins else cells))
        return parts

    def on_cells(self, weights: np.ndarray) -> np.ndarray:
        """The bins' weights, shared among their cells."""
        if self.observed is not None:
            weights = self.observed.gain(weights)[0]
        return self.sum.binning.spread(weights.reshape(self.sum.shape[0], -1))
