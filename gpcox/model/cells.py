"""Choose the cells. They follow the data: its bins, regions, watches, seasons and covariates."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from gpcox.data.counts import Counts
from gpcox.data.covariates import PerBin
from gpcox.data.grid import Grid, check_size, is_even, subdivide
from gpcox.data.surfaces import Raster, Surface
from gpcox.model.specification import Specification
from gpcox.observation.source import Source
from gpcox.observation.support import Canvas, Support

REFINED = 100_000  # automatic refinement stops at this many cells; a user's grain may go further
_TELLING = 20  # events; bins that hold fewer in all can share a cell
_STANDS_OUT = 1.5  # so can a lone sliver, unless its rate differs from a neighbour's by this factor
_ACROSS_REGION = (3.0, 1.5)  # cells across a usual region, and across the smallest telling one
_ACROSS_MAP = (8, 160)  # cells, at least and, for usual regions, at most
_FOR_EVENTS = (400, 1500)  # cells, at least: for a short series, and for other events
_SHORT = 3000  # events in a short series
_SEASONAL = (4, 30_000)  # events a cell where there is a season, up to this many cells
_WATCHED = 40  # events in a watched cell, at most, until there are the least number of those
_PER_PERIOD = 6.5  # cells, for a bin's integral over a season
_PHASES = (18, 6)  # cells, at least, across a Season of events: in time, and on a map
_HIDDEN = (0.003, 0.015)  # of a covariate's variance may hide within cells: without a GP, and with


class Cells(NamedTuple):
    base: tuple[np.ndarray, ...]  # edges, each interval of which is cut into `grain` cells
    grain: tuple[int, ...]
    rows: int  # the number of groups

    @property
    def size(self) -> int:
        return self.rows * math.prod(g * (len(e) - 1) for g, e in zip(self.grain, self.base))

    @property
    def grid(self) -> Grid:
        check_size(self.size, "The grid")
        return Grid(tuple(map(subdivide, self.base, self.grain)))

    def halved(self, axes: Any, limit: int = REFINED) -> Cells:
        """Finer along the flagged `axes`. Past the limit, this very object."""
        finer = self._replace(grain=tuple(g * (1 + bool(a)) for g, a in zip(self.grain, axes)))
        return finer if self.size < finer.size <= limit else self


def canvas(spec: Specification, grid: Grid) -> Canvas:
    windows = tuple(source.data.window for source in spec.sources)
    return Canvas(spec.data.frame, grid, spec.data.groups, windows)


def first(spec: Specification) -> Cells:
    """The cells that the data call for, whatever the length scales turn out to be."""
    ndim, base = len(spec.data.cuts), []
    for choices in zip(*(_edges(spec, source) for source in spec.sources)):
        finest = min(choices, key=lambda edges: np.ptp(edges) / (len(edges) - 1))
        span = (min(e[0] for e in choices), max(e[-1] for e in choices))
        base.append(Grid((finest,)).covering([span])[0].edges[0])
    cells = Cells(tuple(base), spec.grain or (1,) * ndim, spec.data.rows)
    if spec.grain:
        return cells
    for source in spec.sources:
        if source.events is not None:
            cells = _for_events(spec, source, cells)
    leaves = [leaf for summand in spec.summands for leaf in summand.kernel.leaves()]
    widest = [
        [p / _PER_PERIOD if isinstance(p, float) else math.inf for p in map(leaf.far, range(ndim))]
        for leaf in leaves
    ]
    if any(source.pointwise for source in spec.sources):  # counts see a Season bin by bin
        timely = np.arange(ndim) == spec.data.frame.time
        widest += [[*np.where(timely, p / _PHASES[ndim > 1], math.inf)] for p in spec.periods]
    for widths in widest:
        while (finer := cells.halved(widths < np.array(cells.grid.spacing))) is not cells:
            cells = finer
    for block in spec.blocks:
        for name, covariate in block.covariates.items():
            if isinstance(covariate, Surface):
                cells = _for_surface(spec, name, covariate, cells, block.only)
    return cells


def _edges(spec: Specification, source: Source) -> list[np.ndarray]:
    """Evenly spaced edges that resolve a data set's bins."""
    data, edges = source.data, []
    room = REFINED / data.rows
    for axis, cuts in enumerate(data.cuts):
        needed = np.ptp(cuts) / narrowest(spec, source, axis)
        if data.regions is not None and axis < 2:
            side = math.sqrt(np.median([region.area for region in data.regions]))
            usual = np.clip(np.ptp(cuts) / side * _ACROSS_REGION[_apart(spec)], *_ACROSS_MAP)
            most = math.sqrt(room / math.prod(data.bin_shape[1:]))
            count = int(max(usual, min(_ACROSS_REGION[1] * needed, most)))
        elif is_even(cuts):
            edges.append(cuts)
            continue
        else:
            count = round(max(min(needed, room ** (1 / len(data.cuts))), len(cuts)))
        edges.append(np.linspace(cuts[0], cuts[-1], count + 1))
    return edges


def _apart(spec: Specification) -> bool:
    """Whether regions differ without the cells' help: by effects of their own, or not at all."""
    own = [c for block in spec.blocks for c in block.covariates.values()]
    return not spec.summands or any(isinstance(c, PerBin) and c.lasting for c in own)


def narrowest(spec: Specification, source: Source, axis: int) -> float:
    """The width of the smallest bins or regions that hold enough events to need a cell."""
    data, regional = source.data, source.data.regions is not None and axis < 2
    if regional and _apart(spec):
        return math.inf
    widths = np.sqrt([r.area for r in data.regions]) if regional else np.diff(data.cuts[axis])
    place = -len(data.bin_shape) if regional else axis - len(data.cuts)
    counts, effort = (
        np.moveaxis(a, place, 0).reshape(len(widths), data.rows, -1).sum(2)
        for a in (data.rough_counts, data.effort * data.informative)
    )
    order = np.argsort(widths)
    telling = np.cumsum(counts[order].sum(1)) > _TELLING
    if regional:
        return float(widths[order][telling].min(initial=math.inf))
    rates = ((counts + 1) / (effort + 1e-300))[max(order[0] - 1, 0) : order[0] + 2]
    telling[0] &= (rates.max(0) > _STANDS_OUT * rates.min(0)).any()
    return float(widths[order][telling].min(initial=np.median(widths)))


def crowding(spec: Specification, grid: Grid) -> float:
    """How many of the narrowest bins, regions or watches that matter fit across one cell."""
    ratios = [0.0]
    for source in spec.sources:
        for axis, step in enumerate(grid.spacing):
            if source.events is None or not source.pointwise:
                ratios.append(step / narrowest(spec, source, axis))
            elif spec.summands and len(pairs := source.events.window.intervals[axis]) > 1:
                homes = np.searchsorted(pairs[1:, 0], source.events.x[:, axis], "right")
                busy = np.bincount(homes, minlength=len(pairs)) > 2 * _WATCHED
                ratios.append(4 * step / np.diff(pairs)[busy].min(initial=math.inf))
    return max(ratios)


def _for_events(spec: Specification, source: Source, cells: Cells) -> Cells:
    events, ndim = int(np.nansum(source.data.counts)), len(cells.grain)
    least = _FOR_EVENTS[ndim > 1 or events > _SHORT]
    if ndim == 1 and (spec.periods or any(summand.seasonal for summand in spec.summands)):
        least = max(least, min(events // _SEASONAL[0], _SEASONAL[1]))
    grain = math.ceil((least * cells.rows / cells.size) ** (1 / ndim) - 0.2) or 1
    cells = cells._replace(grain=tuple(g * grain for g in cells.grain))
    while spec.summands and (finer := cells.halved([True] * ndim)) is not cells:
        watched = np.count_nonzero(source.data.window.measure(cells.grid.edges))
        if watched >= min(least / 4, events / _WATCHED) and crowding(spec, cells.grid) <= 1:
            break
        cells = finer
    return cells


def _for_surface(
    spec: Specification, name: str, surface: Surface, cells: Cells, only: Any
) -> Cells:
    """Refine until the cells hold nearly all the variation of a covariate, or are its pixels."""
    data = next((source.data for source in spec.sources if source.name == only), spec.data)
    while True:
        shared = canvas(spec, grid := cells.grid)
        support = Support.of_cells(shared, "", Counts.blank(data, grid.edges, data.window))
        samples = support.read(name, surface).samples[0, support.needed]
        values = np.ma.masked_invalid(samples.reshape(-1, *[shared.samples] * len(grid.shape)))
        within = [values.var(axis).mean() for axis in range(1, values.ndim)]
        hidden = np.array(within) / (float(values.var()) or math.inf)
        coarse = (hidden.sum() > _HIDDEN[bool(spec.summands)]) & (hidden > hidden.max() / 4)
        if (finer := cells.halved(coarse, 3 * REFINED)) is cells:
            return cells
        aligned = _pixels(surface, finer) if all(s.pointwise for s in spec.sources) else None
        if aligned is not None:
            return aligned
        cells = finer


def _pixels(raster: Surface, cells: Cells) -> Cells | None:
    """A raster's own pixels in place of some cells, if there are hardly more of them."""
    if not isinstance(raster, Raster) or raster.degrees or not all(map(is_even, raster.edges)):
        return None
    base, grain = list(cells.base), list(cells.grain)
    for axis, edges in zip(raster.axes, raster.edges):
        base[axis] = Grid((edges,)).covering([base[axis][[0, -1]]])[0].edges[0]
        grain[axis] = 1
    aligned = Cells(tuple(base), tuple(grain), cells.rows)
    return aligned if cells.size / 2 ** len(raster.axes) <= aligned.size <= 2 * cells.size else None
