"""Counts of events in bins."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpcox.observations.axes import Axis, Frame, is_duration
from gpcox.observations.windows import Window, bin_index, mesh, midpoints, slack


class Counts:
    """Counts in boxes: `edges` is an array of numbers or dates, or a tuple with one per axis.

    A NaN count was not observed. `window` marks what part of the bins was watched (see `Events`).
    `exposure` multiplies each bin's rate: a population, say. `live_time` is how long each bin was
    watched. With `groups`, a list of labels, the first axis of `counts` runs over the groups.
    `unit` is the unit in which rates are reported, and `names` label the axes.
    """

    frame: Frame
    window: Window
    cuts: tuple[np.ndarray, ...]  # the edges, in model coordinates
    regions: Any  # polygons that replace the bins of the first two axes, or None
    groups: tuple[Any, ...] | None
    counts: np.ndarray
    exposure: np.ndarray  # a factor on the rate
    live: np.ndarray  # the fraction of each bin's window that was watched
    weighted: bool  # whether the rate is per unit of a given exposure

    def __init__(
        self,
        counts: Any,
        edges: Any,
        *,
        window: Any = None,
        exposure: Any = None,
        live_time: Any = None,
        groups: Sequence[Any] | None = None,
        unit: str | None = None,
        timezone: str | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        nested = isinstance(edges, tuple | list) and len(edges) > 0 and np.ndim(edges[0]) == 1
        per_axis = list(edges) if nested else [edges]
        if any(np.ndim(e) != 1 for e in per_axis):
            raise ValueError(f"edges={edges!r:.80} must be an array, or a tuple of one per axis.")
        names = [names] if isinstance(names, str) else names
        if groups is not None and hasattr(counts, "index") and set(counts.index) == set(groups):
            counts = counts.loc[list(groups)]
        frame = Frame.of(names or [""] * len(per_axis), [[e] for e in per_axis], unit, timezone)
        cuts = tuple(checked_edges(axis, e) for axis, e in zip(frame.axes, per_axis, strict=True))
        self._place(frame, Window.of(window, frame, [c[[0, -1]] for c in cuts]), cuts, None, groups)
        self._fill(counts, exposure, live_time)

    @classmethod
    def in_regions(
        cls,
        counts: Any,
        regions: Any,
        *,
        times: Any = None,
        exposure: Any = None,
        lonlat: bool = False,
        groups: Sequence[Any] | None = None,
        unit: str | None = None,
    ) -> Counts:
        """Counts per polygon, or of shape (polygons, periods) if `times` gives edges in time.

        `exposure` is each polygon's population, spread evenly over it: the rate is then per head.
        """
        import shapely

        from gpcox.observations import polygons

        shapes = polygons.read(regions)
        polygons.refuse_overlaps(shapes)
        samples = [[], []] if times is None else [[], [], [times]]
        names = ["longitude", "latitude", ""] if lonlat else ["", "", ""]
        frame = Frame.of(names[: len(samples)], samples, unit, None)
        if lonlat:
            frame = frame.projected(*shapely.get_coordinates(shapes).T)
        shapes = [polygons.project(shape, frame) for shape in shapes]
        cuts = tuple(np.reshape(shapely.total_bounds(shapes), (2, 2)).T)
        cuts += () if times is None else (checked_edges(frame.axes[2], times),)
        window = Window(tuple(c[None, [0, -1]] for c in cuts), shapely.union_all(shapes))
        self = cls.__new__(cls)
        self._place(frame, window, cuts, tuple(shapes), groups)
        self._fill(counts, exposure, None)
        return self

    @classmethod
    def blank(cls, like: Any, cuts: Any, window: Window, regions: Any = None) -> Counts:
        """Unobserved bins, in the coordinates and with the groups of other data."""
        self = cls.__new__(cls)
        self._place(like.frame, window, tuple(cuts), regions, like.groups)
        self._fill(np.full(self.shape, np.nan), None, None)
        return self

    def _place(self, frame: Frame, window: Window, cuts: Any, regions: Any, groups: Any) -> None:
        self.frame, self.window, self.cuts, self.regions = frame, window, cuts, regions
        self.groups = None if groups is None else plain_labels(groups)
        if self.groups is not None and len(set(self.groups)) != len(self.groups):
            raise ValueError(f"groups={self.groups!r:.80} repeats a label. Give each group once.")

    def _fill(self, counts: Any, exposure: Any, live_time: Any) -> None:
        if hasattr(counts, "to_numpy") and hasattr(counts, "isna"):
            counts = counts.to_numpy(float, na_value=np.nan)
        self.counts = np.ma.filled(np.ma.array(counts, dtype=float, copy=True), np.nan)
        if self.counts.shape != self.shape:
            raise ValueError(
                f"The counts have shape {self.counts.shape}, but the bins have shape {self.shape}. "
                "Each axis needs one more edge than it has bins."
            )
        known = ~np.isnan(self.counts)
        whole = np.isfinite(self.counts) & (self.counts == np.round(self.counts))
        refuse("count", self.counts, known & (self.counts < 0), "Use NaN for an unobserved bin.")
        refuse("count", self.counts, known & ~whole, "Give whole numbers of events, not rates.")
        self.weighted = exposure is not None
        areas: Any = 1.0
        if self.regions is not None and exposure is not None:
            areas = np.reshape([r.area for r in self.regions], (-1, *[1] * (len(self.cuts) - 2)))
            if np.shape(exposure) == (len(areas),):
                exposure = np.reshape(exposure, areas.shape)
        self.exposure = self.per_bin("exposure", 1.0 if exposure is None else exposure) / areas
        self.live = np.ones(self.shape)
        if live_time is not None:
            time = self.frame.time_for("live_time")
            widths = np.diff(self.cuts[time]).reshape(-1, *[1] * (len(self.cuts) - 1 - time))
            if is_duration(np.ravel(live_time)[0]):
                lengths = [self.frame.axes[time].length(v) for v in np.ravel(live_time)]
                live_time = np.reshape(lengths, np.shape(live_time))
            self.live = self.per_bin("live time", live_time) / widths
            refuse("live fraction", self.live, self.live > 1 + 1e-6, "It cannot exceed the bin.")
        for name, factor in (("exposure", self.exposure), ("live time", self.live)):
            usable = np.isfinite(factor) & (factor >= 0)
            refuse(name, factor, known & ~usable, "It must be finite and not negative.")
            factor[~usable] = 0.0
        unwatched = (self.counts > 0) & (self.effort == 0)
        refuse(
            "count", self.counts, unwatched, "Its bin has no exposure, or is outside the window."
        )

    def exposed(self, exposure: Any) -> Counts:
        """The same bins and counts with another exposure."""
        if not self.weighted:
            raise ValueError("The data have no exposure, so the rate is not per unit of one.")
        new = self.replace()
        new._fill(self.counts, exposure, None)
        return new

    def per_bin(self, name: str, values: Any) -> np.ndarray:
        """`values` as a new array of the counts' shape."""
        index = getattr(values, "index", None)
        if getattr(getattr(index, "dtype", None), "kind", "") == "M":
            values = values.sort_index()  # bins run forward in time
        try:
            return np.array(np.broadcast_to(np.asarray(values, float), self.shape))
        except ValueError:
            raise ValueError(
                f"The {name} must be numbers that fit the counts' shape {self.shape}, but has "
                f"shape {np.shape(values)} and type {np.asarray(values).dtype}."
            ) from None

    def replace(self, **changes: Any) -> Counts:
        """A copy with some attributes changed, unchecked."""
        new = copy.copy(self)
        new.__dict__.update(changes)
        if changes.keys() & {"window", "cuts", "regions"}:
            new.__dict__.pop("volume", None)
        return new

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
        area = np.array([region.area for region in self.regions])
        if len(self.cuts) == 2:
            return area
        return np.outer(area, np.diff(self.window.elapsed(2, self.cuts[2])))

    @property
    def effort(self) -> np.ndarray:
        """Each bin's expected count at a rate of 1."""
        return self.exposure * self.live * self.volume

    @property
    def observed(self) -> np.ndarray:
        return ~np.isnan(self.counts) & (self.effort > 0)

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
            from gpcox.observations import polygons

            index[:2] = [polygons.nearest(self.regions, x[:, :2])]
        return np.ravel_multi_index(index, self.bin_shape)

    def __repr__(self) -> str:
        bins = " x ".join(map(str, self.shape))
        return f"<Counts: {np.nansum(self.counts):,.0f} events in {bins} bins, {extent(self)}>"


def future_bins(data: Counts, horizon: Any, step: Any = None) -> Counts:
    """Unobserved bins from the end of the data to `horizon`, with the last known exposure."""
    index = data.frame.time_for("A forecast")
    axis, start = data.frame.axes[index], data.window.bounds[index][1]
    try:
        stop = start + axis.length(horizon)
    except (TypeError, ValueError):
        if not axis.dated or (is_duration(horizon) and not str(horizon)[:4].isdigit()):
            raise
        stop = float(axis.encode([horizon])[0])
    if not start < stop < np.inf:
        raise ValueError(f"horizon={horizon!r} must end after the data, at {axis.show(start)}.")
    first = start
    if step is None:  # continue the data's own edges, from the last before the window's end
        own, step = data.cuts[index], axis.step_of(data.cuts[index])
        first = own[own <= start + slack(own)][-1]
    edges = axis.steps(first, stop, step, align=False)
    edges = edges[max(0, np.searchsorted(edges, start + slack(edges), "right") - 1) :]
    # Months and years vary in length, so a horizon very near an edge means that edge.
    near = np.flatnonzero(abs(edges[1:] - stop) < 0.1 * axis.length(step))
    if len(near) and is_duration(horizon):
        edges, stop = edges[: near[0] + 2], edges[near[0] + 1]
    cuts = [np.clip(edges, start, stop) if i == index else c for i, c in enumerate(data.cuts)]
    bins = Counts.blank(data, cuts, data.window.along(index, start, stop), data.regions)
    place = index - len(cuts)
    latest = (
        data.exposure.shape[place]
        - 1
        - np.flip(data.exposure > 0, place).argmax(place, keepdims=True)
    )
    last = np.take_along_axis(data.exposure, latest, place)
    return bins.replace(exposure=bins.exposure * last, weighted=data.weighted)


def plain_labels(labels: Any) -> tuple[Any, ...]:
    """Labels that a file can hold: numbers, or else text."""
    items = np.asarray(labels).tolist() if not hasattr(labels, "tolist") else labels.tolist()
    return tuple(item if isinstance(item, str | int | float) else str(item) for item in items)


def extent(data: Any) -> str:
    """The window of events or counts, in words."""
    bounds = np.array(data.window.bounds)
    if data.frame.centre is not None:
        outline = np.array(data.window.polygon.convex_hull.exterior.segmentize(10).coords)
        degrees = data.frame.project(outline, inverse=True)
        bounds[:2] = np.column_stack([degrees.min(axis=0), degrees.max(axis=0)]).round(2)
    return ", ".join(
        f"{axis.name} from {axis.show(low)} to {axis.show(high)}"
        for axis, (low, high) in zip(data.frame.axes, bounds)
    )


def checked_edges(axis: Axis, edges: Any) -> np.ndarray:
    cuts = np.array(axis.encode(edges))
    if len(cuts) < 2:
        raise ValueError(f"The axis {axis.name!r} has {len(cuts)} edges. A bin needs two.")
    refuse("edge", cuts, ~np.isfinite(cuts), "Edges must be finite.")
    unsorted = np.r_[False, np.diff(cuts) <= 0]
    refuse("edge", cuts, unsorted, "Edges must be sorted and strictly increasing.")
    return cuts


def refuse(name: str, values: np.ndarray, bad: np.ndarray, remedy: str) -> None:
    """Raise an error that names the first bad row, if there is one."""
    if bad.any():
        where = tuple(np.argwhere(bad)[0].tolist())
        row = where[0] if len(where) == 1 else where
        kind = " (negative)" if -1e30 < values[where] < 0 else ""
        raise ValueError(f"The {name} in row {row} is {values[where]:g}{kind}. {remedy}")
