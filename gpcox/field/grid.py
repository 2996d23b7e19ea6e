"""The fine grid of cells, and the map that averages a rate on it over the data's bins."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpcox.arrays import Array, Module, namespace, static
from gpcox.observations.counts import Counts
from gpcox.observations.windows import bin_index

MAX_CELLS = 2**23


def check_size(cells: float, what: str) -> None:
    if cells > MAX_CELLS:
        raise ValueError(
            f"{what} needs {cells:,.0f} cells, over the limit of {MAX_CELLS:,}. "
            "Use fewer or wider bins, a smaller grain, or less padding."
        )


def is_even(edges: np.ndarray) -> bool:
    """Whether bins are equal, or as nearly so as calendar months."""
    even = np.linspace(edges[0], edges[-1], len(edges))
    return bool(abs(edges - even).max() < 0.1 * (even[1] - even[0]))


def subdivide(edges: np.ndarray, grain: int) -> np.ndarray:
    return np.interp(np.arange((len(edges) - 1) * grain + 1) / grain, np.arange(len(edges)), edges)


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """Cells between `edges`. The field is held at evenly spaced centres, even under months."""

    edges: tuple[np.ndarray, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(edges) - 1 for edges in self.edges)

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(float(e[-1] - e[0]) / (len(e) - 1) for e in self.edges)

    def centres(self, axis: int) -> np.ndarray:
        return self.edges[axis][0] + self.spacing[axis] * (np.arange(self.shape[axis]) + 0.5)

    def locate(self, x: np.ndarray) -> np.ndarray:
        """The flat index of the cell that holds each point, or lies nearest to it."""
        return np.ravel_multi_index([bin_index(e, c) for e, c in zip(self.edges, x.T)], self.shape)

    def covering(self, bounds: Sequence[Any]) -> tuple[Grid, list[np.ndarray]]:
        """This lattice cut or continued to cover `bounds`, and its centres along each axis."""
        ranges = []
        for edges, step, (low, high) in zip(self.edges, self.spacing, bounds):
            place = np.array([low, high])
            index = np.interp(place, edges, np.arange(len(edges)))
            index += (place - np.clip(place, edges[0], edges[-1])) / step
            first = math.floor(index[0] + 1e-6)
            ranges.append((first, max(first + 1, math.ceil(index[1] - 1e-6))))
        check_size(math.prod(stop - start for start, stop in ranges), "A span this long")
        cuts, centres = [], []
        for edges, step, (start, stop) in zip(self.edges, self.spacing, ranges):
            index = np.arange(start, stop + 1)
            inner = np.clip(index, 0, len(edges) - 1)
            cuts.append(edges[inner] + step * (index - inner))
            centres.append(edges[0] + step * (index[:-1] + 0.5))
        return Grid(tuple(cuts)), centres


class Binning(Module):
    """A linear map from cells to bins. Arrays have shape (..., groups, cells or bins)."""

    def log_mean(self, log_rate: Array) -> Array:
        """The log of the mean rate over the watched part of each bin."""
        raise NotImplementedError

    def spread(self, weights: Array) -> Array:
        """The transpose of the mean: each bin's weight, shared among its cells."""
        raise NotImplementedError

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
            measure = data.window.measure(grid.edges).reshape(split) + 1e-200
            return Nested(measure / measure.sum(tuple(range(1, len(split), 2)), keepdims=True))
        return Sparse.of_matrix(data.window.overlap(data.cuts, grid.edges, data.regions))


class Direct(Binning):
    """Each bin is one cell."""

    def log_mean(self, log_rate: Array) -> Array:
        return log_rate

    def spread(self, weights: Array) -> Array:
        return weights


class Nested(Binning):
    """Each bin is a block of cells."""

    shares: Array  # (bins, grain, bins, grain, ...)

    def log_mean(self, log_rate: Array) -> Array:
        xp, lead = namespace(log_rate), log_rate.shape[:-1]
        rate = xp.exp(log_rate).reshape(*lead, *self.shares.shape) * self.shares
        return xp.log(rate.sum(tuple(range(-1, -self.shares.ndim, -2))).reshape(*lead, -1))

    def spread(self, weights: Array) -> Array:
        blocks = [n for size in self.shares.shape[::2] for n in (size, 1)]
        return (weights.reshape(-1, *blocks) * self.shares).reshape(len(weights), -1)


class Sparse(Binning):
    """Bins of any shape: each piece is the overlap of one bin with one cell."""

    bins: Array
    cells: Array
    shares: Array
    shape: tuple[int, int] = static()

    @classmethod
    def of_matrix(cls, overlap: Any) -> Sparse:
        pieces = overlap.tocoo()
        empty = np.flatnonzero(overlap.sum(axis=1) == 0)  # these get a piece too, to stay finite
        bins = np.r_[pieces.row, empty].astype(np.int32)
        cells = np.r_[pieces.col, 0 * empty].astype(np.int32)
        measure = np.r_[pieces.data, np.ones(len(empty))]
        order = np.argsort(bins, kind="stable")
        shares = measure / np.bincount(bins, measure)[bins]
        return cls(bins[order], cells[order], shares[order], tuple(map(int, overlap.shape)))  # type: ignore[arg-type]

    def log_mean(self, log_rate: Array) -> Array:
        xp = namespace(log_rate)
        pieces = xp.take(xp.exp(log_rate), self.cells, axis=-1, mode="clip") * self.shares
        if xp is np:
            starts = np.searchsorted(self.bins, np.arange(self.shape[0]))
            return np.log(np.add.reduceat(pieces, starts, axis=-1))
        total = xp.zeros((*log_rate.shape[:-1], self.shape[0]), pieces.dtype)
        return xp.log(total.at[..., self.bins].add(pieces, indices_are_sorted=True))

    def spread(self, weights: Array) -> Array:
        total = namespace(weights).zeros((len(weights), self.shape[1]))
        return total.at[:, self.cells].add(weights[:, self.bins] * self.shares)
