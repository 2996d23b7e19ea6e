"""Events at points in time, in space, or both."""

from __future__ import annotations

import copy
import math
import numbers
from typing import Any

import numpy as np

from gpcox.data import gis, labels, precision, projection, surfaces
from gpcox.data.axes import Frame, columns, is_duration
from gpcox.data.counts import Counts, checked_edges, extent
from gpcox.data.windows import Edges, Window, split

MAX_BINS = 20_000_000
_BUSY = 12  # with this many events a trial, a silent one is no chance
_CALENDAR = (
    *("1 second", "10 seconds", "1 minute", "10 minutes", "1 hour", "6 hours", "1 day", "1 week"),
    *("1 month", "3 months", "6 months", "1 year", "5 years", "25 years", "100 years"),
)


class OutsideWindow(ValueError):
    def __init__(self, message: str, row: int) -> None:
        super().__init__(message)
        self.row = row


class Events:
    """Events at `points`: numbers or dates (n,), an array (n, d), a table, or a dict of columns.

    `window` is where events were watched for: per axis a (start, end) pair or a list of pairs, with
    a polygon standing for the first two axes. By default it is the span of the points. An event
    outside it is an error, unless `crop` is set: `left_out` then counts them. `groups` labels each
    event. `trials` is the number of repeats, or each event's trial label. `lonlat` says that the
    first two coordinates are degrees, to be projected to km, and `crs` names their system.
    GeoPandas points and windows bring their own. `marks` are sizes, for `Triggering`. `exposure` is
    a raster or a function that multiplies the rate: effort, or population per unit of area. `unit`
    is the unit in which rates are reported. `timezone` is that of dates without one, and of the
    results.
    """

    frame: Frame
    window: Window
    x: np.ndarray  # (n, d) model coordinates, sorted
    groups: tuple[Any, ...] | None
    member: np.ndarray  # each event's group, as an index
    trials: int
    left_out: int
    ticks: tuple[Any, ...]  # per axis, the step to which the points were rounded, or None
    density: surfaces.Surface | None = None  # the exposure
    marks: Any = None  # each event's size, such as a magnitude
    unwatched: Any = None  # the x, member and marks of those left out before the window's end
    notes: tuple[str, ...] = ()  # what `read` assumed

    def __init__(
        self,
        points: Any,
        window: Any = None,
        *,
        groups: Any = None,
        trials: Any = 1,
        exposure: Any = None,
        marks: Any = None,
        lonlat: bool | None = None,
        crs: Any = None,
        crop: bool = False,
        unit: str | None = None,
        timezone: Any = None,
    ) -> None:
        names, values = columns(points)
        area, limits = split(window, len(values))
        crs = gis.named(crs) or gis.crs_of(points) or _system_of(area)
        lonlat = gis.in_degrees(crs) if lonlat is None else lonlat
        if lonlat and names[0].lower().startswith("lat"):
            raise ValueError(f"The first column is {names[0]!r}. Put longitude before latitude.")
        if lonlat:
            names[:2] = [name or default for name, default in zip(names, ("longitude", "latitude"))]
        samples = [[v] if given is None else [v, given] for v, given in zip(values, limits)]
        self.frame = Frame.of(names, samples, unit, timezone)
        x = self.frame.encode(points)
        self.ticks = tuple(precision.tick(a, column) for a, column in zip(self.frame.axes, x.T))
        if lonlat:
            x, window = self._project(x, window, crs)
        elif len(values) > 1:
            self.frame = self.frame.placed(crs)
        spans = [precision.span(*args) for args in zip(self.frame.axes, x.T, self.ticks)]
        self.window = Window.of(window, self.frame, spans)
        if any(not high > low for low, high in self.window.bounds):
            raise ValueError(f"{len(x)} events span no window. Give one, as window=(start, end).")
        inside = self.window.contains(x)
        self.window = precision.include_last_step(self.window, self.frame, x, self.ticks)
        self.left_out = int((~inside).sum())
        if self.left_out and not crop:
            row = int(np.argmin(inside))
            place = ", ".join(str(column[0]) for column in self.frame.decode(x[[row]]).values())
            raise OutsideWindow(
                f"The event in row {row}, at {place}, lies outside the window ({self.left_out} "
                "in all). Widen the window, or leave them out with crop=True.",
                row,
            )
        self.groups, member = _labels("groups", groups, points, len(x))
        if not isinstance(trials, numbers.Number):
            kinds, trial = _labels("trials", trials, points, len(x))
            _refuse_own_trials(trial, member)
            trials = len(kinds or [0])
        if not isinstance(trials, numbers.Integral) or trials < 1:
            raise ValueError(f"trials={trials!r} must be a whole number, or a label per event.")
        self.trials = int(trials)
        if marks is not None:
            marks = labels.numbers("marks", labels.per_event("marks", marks, points, len(x)))
            labels.refuse("mark", marks, ~np.isfinite(marks), "Give each event a finite mark.")
        self._store(x[inside], member[inside], marks if marks is None else marks[inside])
        if self.left_out and (time := self.frame.time) is not None:
            earlier = ~inside & (x[:, time] < self.window.bounds[time][1])
            self.unwatched = (
                x[earlier],
                member[earlier],
                marks if marks is None else marks[earlier],
            )
        if exposure is not None:
            self._expose(exposure, x, inside)

    def _expose(self, exposure: Any, x: np.ndarray, inside: np.ndarray) -> None:
        if not surfaces.is_surface(exposure, self.frame):
            raise ValueError(
                "The exposure of Events must be an xarray raster or a function of the "
                "coordinates. For a value per bin, give Counts."
            )
        self.density = surfaces.exposure(exposure, self.frame, self.window.bounds)
        values = self.density.at(self.frame, x)
        remedy = "An event cannot occur there. Correct the exposure, or leave the event out."
        labels.refuse("exposure at the event", values, inside & ~(values > 0), remedy)

    def _project(self, x: np.ndarray, window: Any, crs: str | None) -> tuple[np.ndarray, Any]:
        from gpcox.data import polygons

        area, limits = split(window, x.shape[1])
        if x.shape[1] < 2 or not len(x):
            raise ValueError("lonlat=True needs events with a longitude and a latitude.")
        if area is None and limits[0] is None:
            box = [
                projection.longitudes(projection.checked(x[:, :2])[:, 0]),
                (x[:, 1].min(), x[:, 1].max()),
            ]
            window, limits = [*box, *limits[2:]], box
        if (
            area is None
            and len(limits[0]) == 2
            and None not in limits[0]
            and limits[0][0] > limits[0][1]
        ):
            window = [(limits[0][0], limits[0][1] + 360), *window[1:]]  # across the date line
        flat = Window.of(
            window if area is None else area,
            self.frame if area is None else Frame(self.frame.axes[:2], crs=crs or gis.DEGREES),
            [(0, 1)] * x.shape[1],
        )
        places = polygons.outline(flat.polygon or flat.footprint())
        places[:, 0] -= 360 * (places[:, 0] > 180) * (x[:, 0].min() < 0)
        self.frame, self.ticks = self.frame.projected(places, crs), (None, None, *self.ticks[2:])
        return np.column_stack([self.frame.project(x[:, :2]), x[:, 2:]]), window

    def _store(self, x: np.ndarray, member: np.ndarray, marks: Any = None) -> None:
        """Sorting makes every result independent of the order of the rows."""
        if x.shape[1] == 1 and self.groups is None and marks is None:
            self.x, self.member = np.sort(x, axis=0), member
        else:
            order = np.lexsort((*([] if marks is None else [-marks]), member, *x.T[::-1]))
            self.x, self.member = x[order], member[order]
            self.marks = marks if marks is None else marks[order]

    @classmethod
    def exact(
        cls, like: Any, x: np.ndarray, member: Any, window: Window, trials: int, marks: Any = None
    ) -> Events:
        """Events at exact model coordinates, with the axes and groups of other data."""
        self = cls.__new__(cls)
        self.frame, self.groups, self.window, self.trials = like.frame, like.groups, window, trials
        self.left_out, self.ticks, self.density = 0, (None,) * x.shape[1], like.density
        self._store(x, member, marks)
        return self

    @property
    def points(self) -> Any:
        """The events, sorted: an array (n,) or (n, d), or a dict of columns if one holds dates."""
        table = self.frame.decode(self.x)
        if len(table) == 1:
            return next(iter(table.values()))
        dated = any(axis.dated for axis in self.frame.axes)
        return table if dated else np.column_stack(list(table.values()))

    def spread(self, untie: bool = False) -> Events:
        """The events moved evenly within their recording step, so that ties make no spikes.

        With `untie`, no two share a time even if there is no such step.
        """
        if not (untie or any(self.ticks)):
            return self
        own = (self.member, self.window, self.trials, self.marks)
        spread = Events.exact(self, precision.spread(self, untie), *own)
        spread.unwatched = self.unwatched
        return spread

    def only(self, rows: np.ndarray) -> Events:
        """Some of the events, in the same window."""
        some = copy.copy(self)
        some._store(
            self.x[rows], self.member[rows], None if self.marks is None else self.marks[rows]
        )
        return some

    def before(self, end: float) -> Events:
        """Those before a time, in model coordinates along the last axis."""
        early, pairs = self.only(self.x[:, -1] < end), self.window.intervals[-1]
        pairs = np.minimum(pairs[pairs[:, 0] < end], end)
        early.window = Window((*self.window.intervals[:-1], pairs), self.window.polygon)
        if self.unwatched:
            kept = self.unwatched[0][:, -1] < end
            early.unwatched = tuple(None if own is None else own[kept] for own in self.unwatched)
        return early

    def bin(self, bins: Any = None) -> Counts:
        """Count the events in bins: a number of bins, edges or a duration, or one per axis."""
        ndim = len(self.frame.axes)
        per_axis = ndim > 1 and isinstance(bins, tuple | list)
        specs = list(bins) if per_axis else [bins] * ndim
        if len(specs) != ndim:
            raise ValueError(f"bins has {len(specs)} entries for {ndim} axes. Give one per axis.")
        return self.tally([self._cuts(axis, spec) for axis, spec in enumerate(specs)])

    def tally(self, cuts: Edges) -> Counts:
        """Count the events between edges that are in model coordinates."""
        size = math.prod(len(c) - 1 for c in cuts)
        if (total := size * len(self.groups or [0])) > MAX_BINS:
            raise ValueError(
                f"{total:,} bins, counting every group's, are over the limit of {MAX_BINS:,}. "
                "Use wider bins."
            )
        box = Window(tuple(c[None, [0, -1]] for c in cuts))
        if len(self.x) and not box.contains(np.array([self.x.min(0), self.x.max(0)])).all():
            raise ValueError(
                f"The bins miss {(~box.contains(self.x)).sum()} events. Extend the edges, or "
                "make the Events with a smaller window and crop=True."
            )
        data = Counts.blank(self, cuts, self.window)
        index = self.member.astype(np.int64) * size + data.locate(self.x)
        counts = np.bincount(index, minlength=data.counts.size).reshape(data.shape).astype(float)
        stranded = (counts > 0) & (data.mass == 0)
        if stranded.any():  # events on the closing border of the window, at a bin's opening edge
            from scipy.ndimage import distance_transform_edt

            nearest = distance_transform_edt(data.mass == 0, None, False, True)
            target = np.ravel_multi_index(tuple(nearest), data.bin_shape).ravel()
            index += target[index % size] - index % size
            counts = np.bincount(index, minlength=counts.size).reshape(data.shape).astype(float)
        counts[..., data.mass == 0] = np.nan
        return data.replace(counts=counts, exposure=data.exposure * self.trials)

    def _cuts(self, index: int, spec: Any) -> np.ndarray:
        axis, (low, high) = self.frame.axes[index], self.window.bounds[index]
        spec = self._automatic(index) if spec is None else spec
        if is_duration(spec):
            return axis.steps(low, high, spec)
        if np.ndim(spec):
            return checked_edges(axis, spec)
        if not isinstance(spec, numbers.Integral) or not 0 < int(spec) <= MAX_BINS:
            raise ValueError(
                f"bins={spec!r} must be a whole number up to {MAX_BINS:,}, edges, or a duration."
            )
        return np.linspace(low, high, int(spec) + 1)

    def _automatic(self, index: int) -> Any:
        """Bins that hold a few events each, about square in space, by the calendar in time."""
        spans = np.diff(self.window.bounds).ravel()
        axis, tick = self.frame.axes[index], self.ticks[index]
        each = max(len(self) / len(self.groups or [0]), 1)
        target = float(np.clip(2 ** round(math.log2(4 * math.sqrt(each))), 64, 512))
        if len(spans) > 1:
            target = 24 if each < 1000 or len(spans) > 2 else 48
            target /= 1 + (index == 2)
            if index < 2 and self.frame.time not in (0, 1):
                target *= np.clip(math.sqrt(spans[index] / spans[1 - index]), 1 / 4, 4)
        shortest = axis.length(tick) if tick else 0.0
        if axis.dated:
            width = max(spans[index] / (2 * target), 0.99 * shortest)
            step = next((s for s in _CALENDAR if axis.length(s) >= width), None)
            if step and spans[index] / axis.length(step) >= 0.9 * min(8, spans[index] / width):
                return step
            if spans[index] / target < shortest:  # bins finer than the dates would stand empty
                return (
                    tick if isinstance(tick, str) else axis.steps(*self.window.bounds[index], tick)
                )
        elif shortest:
            width = shortest * math.ceil(spans[index] / shortest / (2 * target) - 1e-6)
            return axis.steps(*self.window.bounds[index], width)
        return round(target + 1e-6)

    def __len__(self) -> int:
        return len(self.x)

    def __repr__(self) -> str:
        cropped = f", {self.left_out:,} left out" if self.left_out else ""
        return f"<Events: {labels.plural(len(self), 'event')}, {extent(self)}{cropped}>"

    def __str__(self) -> str:
        return "\n".join([repr(self), *self.notes])


def _system_of(area: Any) -> str | None:
    """Points that name no coordinate system are in their window's, if that names one."""
    if area is None:
        return None
    from gpcox.data import polygons

    area = polygons.opened(area)
    return None if getattr(area, "attrs", {}).get("assumed") else gis.crs_of(area)


def _refuse_own_trials(trial: np.ndarray, member: np.ndarray) -> None:
    """Every group counts as watched in every trial, so groups must not have trials of their own."""
    table = np.zeros((member.max(initial=0) + 1, trial.max(initial=0) + 1))
    np.add.at(table, (member, trial), 1)
    table = table[:, table.any(axis=0)]
    if len(table) > 1 and ((table == 0) & (table.mean(axis=1, keepdims=True) > _BUSY)).any():
        raise ValueError(
            "Some groups have many events in some trials and none in others, as if they were not "
            "watched there. Give Counts with the number of trials as each group's exposure, or, "
            "if all were watched, trials as a number."
        )


def _labels(name: str, given: Any, points: Any, size: int) -> tuple[Any, np.ndarray]:
    """The distinct labels, and each event's place among them."""
    if given is None:
        return None, np.zeros(size, np.int16)
    levels = labels.levels_of(given)
    member = labels.numbers(name, labels.per_event(name, given, points, size), levels)
    labels.refuse(f"label of {name}", member, np.isnan(member), "Give each event a label.")
    return levels, member.astype(np.int32)
