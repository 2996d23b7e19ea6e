"""The places at which terms are evaluated: all cells, the cells under some bins, or points."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpcox.data import covariates, surfaces
from gpcox.data.axes import Frame
from gpcox.data.counts import Counts
from gpcox.data.covariates import Covariate, PerBin
from gpcox.data.grid import Grid
from gpcox.data.windows import Window, mesh
from gpcox.observation.binning import Binning, Pieces

SAMPLES = 2_000_000  # points at which a covariate is read to find its mean in every cell


@dataclasses.dataclass(frozen=True, eq=False)
class Canvas:
    """What all supports of one model share."""

    frame: Frame
    grid: Grid
    groups: tuple[Any, ...] | None
    windows: tuple[Window, ...]  # of the data sets

    @property
    def rows(self) -> int:
        return len(self.groups or [0])

    @property
    def samples(self) -> int:
        """Per cell and axis. They are the same for a fit and its predictions, so these agree."""
        ndim = len(self.grid.shape)
        most = 7 if ndim == 1 else 4
        return int(np.clip((SAMPLES / math.prod(self.grid.shape)) ** (1 / ndim), 1, most))


class Reading(NamedTuple):
    """A covariate's values (groups or 1, places, samples). Samples that do not count are NaN."""

    samples: np.ndarray
    on_bins: bool

    @property
    def mean(self) -> np.ndarray:
        return np.nanmean(self.samples, axis=-1)


@dataclasses.dataclass(frozen=True, eq=False)
class Support:
    """Places in the data set `source`, where covariates may be `given` in place of the model's."""

    canvas: Canvas
    source: str
    bins: Counts | None  # None for points
    chosen: tuple[np.ndarray, ...] | None  # see `boxes`; None for all cells
    binning: Any
    given: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_cells(cls, canvas: Canvas, source: str, bins: Counts, given: Any = None) -> Support:
        """For bins that lie on the grid."""
        return cls(canvas, source, bins, None, Binning.of(bins, canvas.grid), given or {})

    @classmethod
    def of_bins(cls, canvas: Canvas, source: str, bins: Counts, given: Any = None) -> Support:
        """For any bins. The grid is continued as far as they need."""
        low = np.maximum([cuts[0] for cuts in bins.cuts], np.array(bins.window.bounds)[:, 0])
        high = np.minimum([cuts[-1] for cuts in bins.cuts], np.array(bins.window.bounds)[:, 1])
        grid, centres = canvas.grid.covering(list(zip(low, np.maximum(low, high))))
        overlap = bins.overlap(grid.edges)
        used = np.flatnonzero(np.bincount(overlap.indices)) if overlap.nnz else np.zeros(1, int)
        boxes = (mesh(centres)[used], *grid.boxes(used))
        return cls(canvas, source, bins, boxes, Pieces.of_matrix(overlap[:, used]), given or {})

    @classmethod
    def of_points(cls, canvas: Canvas, source: str, x: np.ndarray, given: Any = None) -> Support:
        """A point on the grid takes the covariates of its cell, as the fit did."""
        on_grid = canvas.grid.window.contains(x)[:, None]
        corners = (
            np.where(on_grid, corner, x) for corner in canvas.grid.boxes(canvas.grid.locate(x))
        )
        return cls(canvas, source, None, (x, *corners), None, given or {})

    @property
    def size(self) -> int:
        return math.prod(self.canvas.grid.shape) if self.chosen is None else len(self.chosen[0])

    @functools.cached_property
    def boxes(self) -> tuple[np.ndarray, ...]:
        """Each place (n, d), and the low and high corners of the cell that it stands for."""
        grid = self.canvas.grid
        if self.chosen is not None:
            return self.chosen
        centres = mesh([grid.centres(axis) for axis in range(len(grid.shape))])
        return centres, *grid.boxes(np.arange(self.size))

    @functools.cached_property
    def needed(self) -> np.ndarray:
        """The places that some bin depends on."""
        if self.bins is None:
            return np.ones(self.size, bool)
        return self.binning.spread((self.bins.mass > 0).reshape(1, -1) * 1.0)[0] > 1e-100

    def read(self, name: str, covariate: Covariate, levels: Any = None) -> Reading:
        """The covariate called `name`, or the one given in its place."""
        if name in self.given:
            given = self.given[name]
            if surfaces.is_surface(given, self.canvas.frame, self.canvas.groups):
                covariate = surfaces.read(f"covariate {name!r}", given, self.canvas.frame, levels)
            elif self.bins is None:
                return Reading(covariates.per_point(name, given, self.size, levels), False)
            else:
                covariate = PerBin.of(name, given, self.bins, levels, self.bins.effort > 0)
        values = covariate.on(self.bins) if self.bins and isinstance(covariate, PerBin) else None
        if values is not None:
            return Reading(values[..., None], True)
        return Reading(self._sample(name, covariate), False)

    def _sample(self, name: str, covariate: Covariate) -> np.ndarray:
        canvas, (x, low, high) = self.canvas, self.boxes
        if isinstance(covariate, PerBin):
            points = x[:, None]
        else:
            shares = mesh([(np.arange(canvas.samples) + 0.5) / canvas.samples] * x.shape[1])
            points = low[:, None] + (high - low)[:, None] * shares
        needed, flat = self.needed, points[self.needed].reshape(-1, x.shape[1])
        values = covariate.at(canvas.frame, flat).reshape(-1, needed.sum(), points.shape[1])
        # In a cell on the window's border, only the part that was watched counts.
        watched = np.any([window.contains(flat) for window in canvas.windows], axis=0)
        watched = watched.reshape(values.shape[1:])
        missing = np.isnan(values).any(axis=0)
        gaps = (missing & watched) | missing.all(axis=1, keepdims=True)
        if self.chosen is None:  # a sliver of a cell may hold no sample of the window
            gaps &= watched
        if gaps.any():
            covariates.refuse_missing(name, covariate, canvas.frame, flat[gaps.ravel()])
        values[:, ~watched & watched.any(axis=1, keepdims=True)] = np.nan
        result = np.full((len(values), *points.shape[:2]), np.nan)
        result[:, needed] = values
        known = ~np.isnan(result).all(axis=(0, 2))
        if not known.all():
            result[:, ~known] = result[:, known.argmax(), None]
        return result
