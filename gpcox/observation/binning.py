"""The map that averages a rate on the grid's cells over the data's bins."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpcox.backend.arrays import Array, Module, namespace, sparse_product, static
from gpcox.backend.maps import LinearMap
from gpcox.data.counts import Counts
from gpcox.data.grid import Grid


class Binning(Module):
    """A linear map from cells to bins. Arrays have shape (..., groups, cells or bins)."""

    def mean(self, values: Array) -> Array:
        """The mean over the watched part of each bin."""
        raise NotImplementedError

    def spread(self, weights: Array) -> Array:
        """The transpose of the mean: each bin's weight, shared among its cells."""
        raise NotImplementedError

    def log_mean(self, log_rate: Array) -> tuple[Array, Binning]:
        """The log of each bin's mean rate, and the derivative of that in the log rate."""
        xp = namespace(log_rate)
        rate = xp.exp(log_rate)
        mean = self.mean(rate) + xp.finfo(rate.dtype).tiny
        return xp.log(mean), Tilted(self, rate, mean)

    @staticmethod
    def of(data: Counts, grid: Grid) -> Binning:
        grain = tuple(n // (len(cuts) - 1) for n, cuts in zip(grid.shape, data.cuts))
        nested = data.regions is None and all(
            g * (len(cuts) - 1) == len(edges) - 1 and abs(edges[::g] - cuts).max() < 1e-6 * step
            for g, cuts, edges, step in zip(grain, data.cuts, grid.edges, grid.spacing)
        )
        if nested and max(grain) == 1:
            return Direct()
        if nested:
            split = [n for pair in zip(data.bin_shape, grain) for n in pair]
            measure = Counts.blank(data, grid.edges, data.window).mass.reshape(split) + 1e-200
            return Nested(measure / measure.sum(tuple(range(1, len(split), 2)), keepdims=True))
        return Pieces.of_matrix(data.overlap(grid.edges))


class Direct(Binning):
    """Each bin is one cell."""

    def mean(self, values: Array) -> Array:
        return values

    def spread(self, weights: Array) -> Array:
        return weights

    def log_mean(self, log_rate: Array) -> tuple[Array, Binning]:
        return log_rate, self


class Nested(Binning):
    """Each bin is a block of cells."""

    shares: Array  # (bins, grain, bins, grain, ...)

    def mean(self, values: Array) -> Array:
        xp, lead, blocks = namespace(values), values.shape[:-1], self.shares.shape
        # A product with ones is much the quickest sum over a short last axis.
        values = (values * self.shares.ravel()).reshape(-1, blocks[-1])
        values = (values @ xp.ones(blocks[-1], values.dtype)).reshape(*lead, *blocks[:-1])
        for axis in range(-2, -len(blocks) // 2 - 1, -1):
            values = values.sum(axis)
        return values.reshape(*lead, -1)

    def spread(self, weights: Array) -> Array:
        lead = weights.shape[:-1]
        weights = weights.reshape(*lead, *self.shares.shape[::2])
        for axis, grain in enumerate(self.shares.shape[::-2], 1):
            weights = weights.repeat(grain, -axis)
        return weights.reshape(*lead, -1) * self.shares.ravel()


class Pieces(Binning):
    """Bins of any shape: each piece is the overlap of one bin with one cell."""

    bins: Array
    cells: Array
    shares: Array
    shape: tuple[int, int] = static()

    @classmethod
    def of_matrix(cls, overlap: Any) -> Pieces:
        pieces = overlap.tocoo()
        empty = np.flatnonzero(overlap.sum(axis=1) == 0)  # these get a piece too, to stay finite
        bins = np.r_[pieces.row, empty].astype(np.int32)
        cells = np.r_[pieces.col, 0 * empty].astype(np.int32)
        measure = np.r_[pieces.data, np.ones(len(empty))]
        shares = measure / np.bincount(bins, measure)[bins]
        return cls(bins, cells, shares, tuple(map(int, overlap.shape)))  # type: ignore[arg-type]

    def mean(self, values: Array) -> Array:
        return sparse_product(self.bins, self.cells, self.shares, self.shape[0], values)

    def spread(self, weights: Array) -> Array:
        return sparse_product(self.cells, self.bins, self.shares, self.shape[1], weights)


class Tilted(Binning):
    """Another binning, with each cell counted in proportion to its rate."""

    binning: Binning
    rate: Array
    total: Array

    def mean(self, values: Array) -> Array:
        return self.binning.mean(self.rate * values) / self.total

    def spread(self, weights: Array) -> Array:
        return self.rate * self.binning.spread(weights / self.total)


class Averaged(LinearMap):
    """Another map's values on the cells, averaged over each bin."""

    inner: LinearMap
    binning: Binning

    def apply(self, x: Array) -> Array:
        values = self.inner.apply(x)
        return values if values.shape[-1] == 1 else self.binning.mean(values)

    def transpose(self, y: Array) -> Array:
        return self.inner.transpose(self.binning.spread(y))

    def gain(self, weights: Array) -> Array:
        return self.inner.gain(self.binning.spread(weights))
