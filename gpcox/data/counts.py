"""Counts of events in bins."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpcox.data import censored, gis, labels, surfaces
from gpcox.data.axes import Axis, Frame, is_duration
from gpcox.data.grid import is_even
from gpcox.data.labels import Dimension, refuse
from gpcox.data.windows import Edges, Window, bin_index, mesh, midpoints


class Counts:
    """Counts in boxes: `edges` is an array of numbers or dates, or a tuple with one per axis.

    A NaN or masked count was not observed, and "<5" or "1-4" is known only to lie in that range.
    `window` marks what part of the bins was watched (see `Events`). `exposure` multiplies the rate:
    a population, say, for each bin or as a raster or function. With `expected` counts in its place,
    the rate is a relative risk. `live_time` is how long each bin was watched. With `groups`, a list
    of labels, the first axis of `counts` runs over the groups. `unit` is the unit in which rates
    are reported, and `names` label the axes. Labelled inputs are matched by their labels. Evenly
    spaced dates may be the bins' starts alone. `lonlat` and `crs` are as for `Events`. `timezone`
    is that of dates without one, and of the results.
    """

    frame: Frame
    window: Window
    cuts: tuple[np.ndarray, ...]  # the edges, in model coordinates
    regions: Any  # polygons that replace the bins of the first two axes, or None
    groups: tuple[Any, ...] | None
    counts: np.ndarray
    exposure: np.ndarray  # a factor on each bin's rate; NaN if it is not known
    live: np.ndarray  # the fraction of each bin's window that was watched
    density: surfaces.Surface | None = None  # an exposure that varies within the bins
    weighted: bool = False  # whether the rate is per unit of a given exposure
    relative: bool = False  # whether that exposure came from expected counts
    ranges: np.ndarray | None = None  # the flat bin, least and most of each censored count
    distances: np.ndarray | None = None  # of sightings from their transect
    width: float | None = None  # the furthest distance that was searched
    names: tuple[Any, ...] = ()  # per axis of the bins, the labels that the counts came with
    shuffled: tuple[bool, ...] = ()  # and whether they came in another order
    notes: tuple[str, ...] = ()  # what `read` assumed
    covariates: Any = None  # those that `read` was asked for, by name

    def __init__(
        self,
        counts: Any,
        edges: Any,
        *,
        window: Any = None,
        exposure: Any = None,
        expected: Any = None,
        live_time: Any = None,
        groups: Sequence[Any] | None = None,
        unit: str | None = None,
        timezone: Any = None,
        names: Sequence[str] | None = None,
        lonlat: bool | None = None,
        crs: Any = None,
    ) -> None:
        nested = isinstance(edges, tuple | list) and len(edges) > 0 and np.ndim(edges[0]) == 1
        per_axis = list(edges) if nested else [edges]
        if any(np.ndim(e) != 1 for e in per_axis):
            raise ValueError(f"edges={edges!r:.80} must be an array, or a tuple of one per axis.")
        names = [names] if isinstance(names, str) else names
        frame = Frame.of(names or [""] * len(per_axis), [[e] for e in per_axis], unit, timezone)
        cuts = tuple(checked_edges(axis, e) for axis, e in zip(frame.axes, per_axis, strict=True))
        if len(cuts) == 1 and frame.axes[0].dated and np.shape(counts)[-1:] == cuts[0].shape:
            cuts = (_from_starts(frame.axes[0], cuts[0]),)
        crs = gis.named(crs) or gis.crs_of(counts)
        frame = frame.placed(crs) if len(cuts) > 1 else frame
        self._place(frame, Window.of(window, frame, [c[[0, -1]] for c in cuts]), cuts, None, groups)
        self._count(counts)
        self._expose(exposure, expected, live_time)
        if gis.in_degrees(crs) if lonlat is None else lonlat:
            self._project(exposure)

    def _project(self, exposure: Any) -> None:
        """A cylindrical map keeps a grid of degrees a grid. Labels were matched in degrees."""
        from gpcox.data import polygons

        if len(self.cuts) < 2:
            raise ValueError("lonlat=True needs edges in longitude and in latitude.")
        area, volume, (lon, lat) = (
            self.window.polygon or self.window.footprint(),
            self.volume,
            self.cuts[:2],
        )
        places = mesh([np.linspace(lon[0], lon[-1], 64), lat.clip(-90, 90)])
        frame = self.frame.projected(places, self.frame.crs, gridded=True)
        if np.ptp(lon) > 360 - 1e-6:
            frame = dataclasses.replace(frame, centre=(lon[0] + 180, frame.centre[1]))  # type: ignore[index]
        x = frame.project(np.c_[lon, 0 * lon])[:, 0]
        y = frame.project(np.c_[lon[:1].repeat(len(lat)), lat.clip(-90, 90)])[:, 1]
        area = polygons.project(area, frame)
        intervals = (*np.reshape(area.bounds, (2, 1, 2)).T, *self.window.intervals[2:])
        density = self.density and surfaces.exposure(exposure, frame, Window(intervals).bounds)
        new = self.replace(
            frame=frame,
            cuts=(x, y, *self.cuts[2:]),
            window=Window(intervals, area),
            density=density,
        )
        if self.relative:
            new.exposure = self.exposure * volume / np.maximum(new.volume, 1e-300)
        self.__dict__ = new.__dict__

    @classmethod
    def in_regions(
        cls,
        counts: Any,
        regions: Any,
        *,
        times: Any = None,
        exposure: Any = None,
        expected: Any = None,
        overlap: bool = False,
        lonlat: bool | None = None,
        crs: Any = None,
        groups: Sequence[Any] | None = None,
        unit: str | None = None,
    ) -> Counts:
        """Counts per polygon, or of shape (polygons, periods) if `times` gives edges in time.

        `exposure` is each polygon's population, spread evenly over it, or a raster or function of
        the population per unit of area. The rate is then per head. With `expected` counts in its
        place, the rate is a relative risk. Plots that were surveyed separately may `overlap`.
        `regions` are Shapely polygons, GeoJSON or a GeoSeries, whose index names them. `lonlat`,
        `crs` and `groups` are as for `Counts`.
        """
        import shapely

        from gpcox.data import polygons

        regions = polygons.opened(regions)
        shapes, crs = polygons.read(regions), gis.named(crs) or gis.crs_of(regions)
        shapes = shapes if overlap else polygons.separated(shapes)
        lonlat = gis.in_degrees(crs) if lonlat is None else lonlat
        samples = [[], []] if times is None else [[], [], [times]]
        names = ["longitude", "latitude", ""] if lonlat else ["", "", ""]
        frame = Frame.of(names[: len(samples)], samples, unit, None)
        frame = frame.projected(polygons.outline(shapes), crs) if lonlat else frame.placed(crs)
        shapes = list(polygons.project(shapes, frame))
        cuts = tuple(np.reshape(shapely.total_bounds(shapes), (2, 2)).T)
        cuts += () if times is None else (checked_edges(frame.axes[2], times),)
        window = Window(tuple(c[None, [0, -1]] for c in cuts), shapely.union_all(shapes))
        self = cls.__new__(cls)
        self._place(frame, window, cuts, tuple(shapes), groups)
        self.names = tuple(map(labels.plain_labels, labels.indexes(regions)[:1]))
        self._count(counts)
        self._expose(exposure, expected, None)
        return self

    @classmethod
    def on_transects(
        cls, points: Any, distances: Any, lines: Any, *, width: float, unit: str | None = None
    ) -> Counts:
        """Sightings at `points`, each at one of `distances` from a line, searched out to `width`.

        `lines` are LineStrings, or a row of x0, y0, x1, y1 for each straight stretch. All are in
        planar coordinates of one unit. A model of these data fits a `Detection` function.
        """
        from gpcox.data import transects

        if not 0 < width < np.inf:
            raise ValueError(f"width={width!r} must be the furthest distance that was searched.")
        x = Frame((Axis("x"), Axis("y"))).encode(points)
        distances = labels.numbers(
            "distances", labels.per_event("distances", distances, points, len(x))
        )
        remedy = f"Give distances from 0 to the width of {width:g}, and leave out those beyond."
        refuse("distance", distances, ~((distances >= 0) & (distances <= width)), remedy)
        strips, nearest = transects.strips(lines, width, x)
        counts = np.bincount(nearest, minlength=len(strips))
        self = cls.in_regions(counts, strips, overlap=True, unit=unit)
        return self.replace(distances=np.sort(distances), width=float(width))

    @classmethod
    def blank(cls, like: Any, cuts: Any, window: Window, regions: Any = None) -> Counts:
        """Unobserved bins, with the coordinates, groups and exposure surface of other data."""
        self = cls.__new__(cls)
        self._place(like.frame, window, tuple(cuts), regions, like.groups)
        self.counts = np.full(self.shape, np.nan)
        self.exposure, self.live = np.ones(self.shape), np.ones(self.shape)
        self.density, self.weighted = like.density, like.density is not None
        return self

    def _place(self, frame: Frame, window: Window, cuts: Any, regions: Any, groups: Any) -> None:
        self.frame, self.window, self.cuts, self.regions = frame, window, cuts, regions
        self.groups = None if groups is None else labels.plain_labels(groups)
        if self.groups is not None and len(set(self.groups)) != len(self.groups):
            raise ValueError(f"groups={self.groups!r:.80} repeats a label. Give each group once.")

    def _count(self, counts: Any) -> None:
        values, found = labels.align("table of counts", counts, self.dimensions, strict=True)
        if values.shape != self.shape:
            raise ValueError(
                f"The counts have shape {np.shape(counts)}, but the bins have shape {self.shape}. "
                "Each axis needs one more edge than it has bins."
            )
        found = found[self.groups is not None :]
        self.names, self.shuffled = zip(*((d.names, d.shuffled) for d in found))
        values, self.ranges = censored.split(values)
        self.counts = np.ascontiguousarray(labels.numbers("counts", values))
        known = ~np.isnan(self.counts)
        whole = np.isfinite(self.counts) & (self.counts == np.round(self.counts))
        refuse("count", self.counts, known & (self.counts < 0), "Use NaN for an unobserved bin.")
        refuse("count", self.counts, known & ~whole, "Give whole numbers of events, not rates.")

    def _expose(self, exposure: Any, expected: Any, live_time: Any) -> None:
        if exposure is not None and expected is not None:
            raise ValueError("Give exposure= or expected=, not both: each sets a bin's size.")
        self.relative = expected is not None
        self.weighted = self.relative or exposure is not None
        self.exposure, self.live, self.density = np.ones(self.shape), np.ones(self.shape), None
        same_shape = self.regions is None and np.shape(exposure) == self.shape
        if surfaces.is_surface(exposure, self.frame, self.groups) and not same_shape:
            self.density = surfaces.exposure(exposure, self.frame, self.window.bounds)
        elif self.relative:
            self.exposure = self._usable("expected count", self.per_bin("expected", expected))
            self.exposure /= np.where(self.volume > 0, self.volume, 1)
        elif exposure is not None:
            self.exposure = self._usable("exposure", self.per_bin("exposure", exposure))
            if self.regions is not None:
                self.exposure /= self._per_region([region.area for region in self.regions])
        if live_time is not None:
            time = self.frame.time_for("live_time")
            widths = np.diff(self.cuts[time]).reshape(-1, *[1] * (len(self.cuts) - 1 - time))
            lengths = labels.align("live time", live_time, self.dimensions)[0]
            if is_duration(lengths.flat[0]):
                spans = [self.frame.axes[time].length(span) for span in lengths.flat]
                lengths = np.reshape(spans, lengths.shape)
            live = self._usable("live time", self._broadcast("live time", lengths)) / widths
            refuse("live fraction", live, live > 1 + 1e-6, "It cannot exceed the bin.")
            self.live = np.nan_to_num(live)
        unwatched = (self.counts > 0) & (self.effort == 0)
        refuse(
            "count", self.counts, unwatched, "Its bin has no exposure, or is outside the window."
        )

    def _usable(self, name: str, factor: np.ndarray) -> np.ndarray:
        usable = np.isfinite(factor) & (factor >= 0)
        refuse(name, factor, self._reported & ~usable, "It must be finite and not negative.")
        return np.where(usable, factor, np.nan)

    def _per_region(self, values: Any) -> np.ndarray:
        return np.reshape(values, (-1, *[1] * (len(self.cuts) - 2)))

    def exposed(self, exposure: Any) -> Counts:
        """The same bins and counts with another exposure, or other expected counts."""
        if not self.weighted:
            raise ValueError("The data have no exposure, so the rate is not per unit of one.")
        new = self.replace(density=None)
        new._expose(None if self.relative else exposure, exposure if self.relative else None, None)
        return new

    def scaled(self, factor: Any) -> Counts:
        """With one number, a raster or a function in place of the exposure surface."""
        if surfaces.is_surface(factor, self.frame):
            return self.replace(density=surfaces.exposure(factor, self.frame, self.window.bounds))
        if not 0 <= factor < np.inf:
            raise ValueError(f"exposure={factor!r} must be finite and not negative.")
        return self.replace(density=None, exposure=self.exposure * factor)

    @property
    def dimensions(self) -> list[Dimension]:
        """How each axis of `counts` is labelled."""
        triples = zip(self.frame.axes, self.cuts, ["x", "y", *[""] * len(self.cuts)])
        found = [Dimension(len(c) - 1, None, a, c, alias=name) for a, c, name in triples]
        if self.regions is not None:
            found[:2] = [Dimension(len(self.regions))]
        for axis, names in enumerate(self.names):
            shuffled = bool(self.shuffled and self.shuffled[axis])
            found[axis] = dataclasses.replace(found[axis], names=names, shuffled=shuffled)
        return found if self.groups is None else [Dimension(self.rows, self.groups), *found]

    def per_bin(self, name: str, values: Any, levels: Any = None) -> np.ndarray:
        """`values` as new floats of the counts' shape: with `levels`, their places among those."""
        dimensions, shape = self.dimensions, np.shape(values)
        over_time = self.regions is not None and len(self.cuts) == 3
        dated = any(
            map(dimensions[-1].is_coordinate, [i for i in labels.indexes(values) if i is not None])
        )
        if over_time and shape == (len(self.regions),) and not (dated and self.frame.axes[2].dated):
            array = labels.align(name, values, dimensions[:-1])[0][..., None]  # one per region
        else:
            array = labels.align(name, values, dimensions)[0]
        return self._broadcast(name, array, levels)

    def _broadcast(self, name: str, array: np.ndarray, levels: Any = None) -> np.ndarray:
        values = labels.numbers(name, array, levels)
        try:
            return np.array(np.broadcast_to(values, self.shape))
        except ValueError:
            raise ValueError(
                f"The {name} must fit the counts' shape {self.shape}, but has shape {array.shape}."
            ) from None

    def replace(self, **changes: Any) -> Counts:
        """A copy with some attributes changed, unchecked."""
        new = copy.copy(self)
        new.__dict__.update(changes)
        if changes.keys() & {"window", "cuts", "regions", "density"}:
            for cached in ("volume", "mass"):
                new.__dict__.pop(cached, None)
        return new

    @property
    def rows(self) -> int:
        """The number of groups, which is 1 for data without any."""
        return len(self.groups or [0])

    @property
    def bin_shape(self) -> tuple[int, ...]:
        sizes = tuple(len(cuts) - 1 for cuts in self.cuts)
        return sizes if self.regions is None else (len(self.regions), *sizes[2:])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bin_shape if self.groups is None else (len(self.groups), *self.bin_shape)

    @property
    def edges(self) -> Any:
        """The edges as numbers or dates (km if projected): an array, or one per axis."""
        edges = tuple(axis.decode(cuts) for axis, cuts in zip(self.frame.axes, self.cuts))
        return edges[0] if len(edges) == 1 else edges

    @functools.cached_property
    def volume(self) -> np.ndarray:
        """The length, area or volume of the window in each bin."""
        if self.regions is None:
            return self.window.measure(self.cuts)
        from gpcox.data import polygons

        area = np.array([part.area for part in polygons.clip(self.regions, self.window.polygon)])
        if len(self.cuts) == 2:
            return area
        return np.outer(area, np.diff(self.window.elapsed(2, self.cuts[2])))

    @functools.cached_property
    def mass(self) -> np.ndarray:
        """The integral of the exposure surface over each bin, or with none, its `volume`."""
        if self.density is None:
            return self.volume
        whole = [cuts[[0, -1]] for cuts in self.cuts]
        return self.overlap(whole).sum(axis=1).reshape(self.bin_shape)

    def overlap(self, cells: Edges) -> Any:
        """A sparse matrix of each bin's (row's) `mass` in each cell (column)."""
        if self.density is None:
            return self.window.overlap(self.cuts, cells, self.regions)
        return surfaces.overlap(self.density, self, cells)

    @property
    def effort(self) -> np.ndarray:
        """Each bin's expected count at a rate of 1, or 0 where that is not known."""
        return np.nan_to_num(self.exposure) * self.live * self.mass

    @property
    def observed(self) -> np.ndarray:
        """The bins whose count is known."""
        return ~np.isnan(self.counts) & (self.effort > 0)

    @property
    def _reported(self) -> np.ndarray:
        known = ~np.isnan(self.counts)
        if self.ranges is not None:
            known.flat[self.ranges[:, 0]] = True
        return known

    @property
    def informative(self) -> np.ndarray:
        """The bins whose count is known, or known to lie in a range."""
        return self._reported & (self.effort > 0)

    @property
    def rough_counts(self) -> np.ndarray:
        """The counts, with the middle of each range, and 0 where nothing is known."""
        counts = np.nan_to_num(self.counts)
        if self.ranges is not None:
            counts.flat[self.ranges[:, 0]] = self.ranges[:, 1:].mean(axis=1)
        return counts * (self.effort > 0)

    def without(self, hidden: np.ndarray) -> Counts:
        """The same data with some bins unobserved."""
        ranges = self.ranges
        if ranges is not None:
            ranges = ranges[~hidden.ravel()[ranges[:, 0]]]
        return self.replace(counts=np.where(hidden, np.nan, self.counts), ranges=ranges)

    @property
    def centres(self) -> np.ndarray:
        """The middle of each bin, as (bins, d) model coordinates."""
        middles = [midpoints(cuts) for cuts in self.cuts]
        if self.regions is None:
            return mesh(middles)
        places = np.array([region.representative_point().coords[0] for region in self.regions])
        index = mesh([np.arange(len(places)), *middles[2:]])
        return np.column_stack([places[index[:, 0].astype(int)], index[:, 1:]])

    def locate(self, x: np.ndarray) -> np.ndarray:
        """The flat index of the bin that holds each point, or lies nearest to it."""
        index = [bin_index(cuts, column) for cuts, column in zip(self.cuts, x.T)]
        if self.regions is not None:
            from gpcox.data import polygons

            index[:2] = [polygons.nearest(self.regions, x[:, :2])]
        return np.ravel_multi_index(index, self.bin_shape)

    def __repr__(self) -> str:
        bins = " x ".join(map(str, self.shape))
        total = labels.plural(np.nansum(self.counts), "event")
        return f"<Counts: {total} in {bins} bins, {extent(self)}>"

    def __str__(self) -> str:
        return "\n".join([repr(self), *self.notes])


def extent(data: Any) -> str:
    """The window of events or counts, in words."""
    bounds = np.array(data.window.bounds)
    if data.frame.centre is not None:
        from gpcox.data import polygons

        degrees = data.frame.project(polygons.outline(data.window.polygon), inverse=True)
        digits = 2 + max(0, int(1 - np.log10(np.ptp(degrees, axis=0).min())))
        bounds[:2] = np.column_stack([degrees.min(axis=0), degrees.max(axis=0)]).round(digits) + 0
    return ", ".join(
        f"{axis.name} from {axis.show(low)} to {axis.show(high)}"
        for axis, (low, high) in zip(data.frame.axes, bounds)
    )


def _from_starts(axis: Axis, starts: np.ndarray) -> np.ndarray:
    """Edges, from one date for each bin."""
    step = axis.step_of(starts)
    edges = axis.steps(starts[0], starts[-1] + axis.length(step) / 2, step, align=False)
    ends = (axis.decode(starts, clock=True) + np.timedelta64(1, "D")).astype("M8[D]")
    if len(edges) != len(starts) + 1 or not is_even(starts) or (ends == ends.astype("M8[M]")).all():
        raise ValueError(
            "The counts have one date each, but those are not the starts of even bins. Give one "
            "more edge than there are bins, or hand the table to gpcox.read."
        )
    return edges


def checked_edges(axis: Axis, edges: Any) -> np.ndarray:
    cuts = np.array(axis.encode(edges))
    if len(cuts) < 2:
        raise ValueError(f"The axis {axis.name!r} has {len(cuts)} edges. A bin needs two.")
    refuse("edge", cuts, ~np.isfinite(cuts), "Edges must be finite.")
    unsorted = np.r_[False, np.diff(cuts) <= 0]
    refuse("edge", cuts, unsorted, "Edges must be sorted and strictly increasing.")
    return cuts
