"""Between the user's coordinates (numbers, dates, degrees) and the plain numbers of the model."""

from __future__ import annotations

import dataclasses
import datetime
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpcox.data import gis, projection

MICROSECONDS = {
    "second": 1e6,
    "minute": 60e6,
    "hour": 3600e6,
    "day": 86400e6,
    "week": 7 * 86400e6,
    "month": 365.2425 / 12 * 86400e6,
    "year": 365.2425 * 86400e6,
}
_DAY = np.timedelta64(1, "D")
_SHORT = {"s": "second", "min": "minute", "h": "hour", "d": "day", "w": "week", "y": "year"}


def duration(value: Any) -> tuple[float, str]:
    """Read a timedelta or a phrase such as "3 days" or "year" as a number and a unit."""
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d*\.?\d+)?\s*([a-z]+)\s*", value.lower())
        unit = match and _SHORT.get(match[2], match[2].removesuffix("s"))
        if not match or unit not in MICROSECONDS or float(match[1] or 1) == 0:
            raise ValueError(
                f"{value!r} is no duration. Write a number and one of {', '.join(MICROSECONDS)}, "
                "as in '3 days'."
            )
        return float(match[1] or 1), unit
    if isinstance(value, np.timedelta64) and np.datetime_data(value.dtype)[0] in ("Y", "M"):
        return float(value.astype("m8[M]").astype(int)), "month"
    micro = float(np.timedelta64(value, "us").astype(np.int64))
    unit = "day" if micro % MICROSECONDS["day"] == 0 else "second"
    return micro / MICROSECONDS[unit], unit


def _unit(name: str) -> str:
    number, unit = duration(name)
    if number != 1:
        raise ValueError(f"unit={name!r} must be one of {', '.join(MICROSECONDS)}.")
    return unit


def is_duration(value: Any) -> bool:
    return isinstance(value, str | datetime.timedelta | np.timedelta64)


def unmasked(values: Any) -> Any:
    """A masked array with missing values where it is masked, and polars or Arrow data as pandas."""
    if type(values).__module__.split(".")[0] in ("polars", "pyarrow"):
        return values.to_pandas()
    if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values[:100])):
        values = np.ma.array(values)
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if values.dtype.kind in "mM":
        return np.where(values.mask, np.array("NaT", values.dtype), values.data)
    kind = float if values.dtype.kind in "fiub" else object
    return np.where(values.mask, np.nan, values.data.astype(kind))


def is_dates(values: Any) -> bool:
    values = unmasked(values)
    dtype = values.dtype if hasattr(values, "dtype") else np.asarray(values).dtype
    if dtype.kind in "OUT" and np.size(values):
        known = (
            value
            for value in np.asarray(values).flat
            if value is not None and str(value) not in ("nan", "<NA>")
        )
        first = next(known, 0)  # pandas would read "1851.2" as February
        return not (isinstance(first, numbers.Number) or re.fullmatch(r"-?\d+\.\d+", str(first)))
    return dtype.kind == "M"


def instants(values: Any, zone: str | None = None) -> tuple[np.ndarray, str | None]:
    """Dates as UTC microseconds, and their time zone. Dates without a zone are read in `zone`."""
    if zone is None and isinstance(values, np.ndarray) and values.dtype.kind == "M":
        return values.astype("M8[us]").ravel(), None
    import pandas as pd

    flat = values if isinstance(values, pd.Series | pd.Index) else np.ravel(values)
    if isinstance(flat.dtype, pd.PeriodDtype):
        flat = pd.PeriodIndex(flat).to_timestamp()
    try:
        index = pd.DatetimeIndex(pd.to_datetime(flat, format="ISO8601"))
    except ValueError:
        # Mixed offsets, or a bad entry: going one by one settles which.
        stamps = [_stamp(value, row) for row, value in enumerate(flat)]
        zone = zone or next(_zone_name(s.tz) for s in stamps if s.tz is not None)
        index = pd.to_datetime([s if s.tz else s.tz_localize(zone) for s in stamps], utc=True)
    if index.tz is None and zone is not None:
        local = index.tz_localize(zone, "NaT", nonexistent="shift_forward")
        skipped = index.tz_localize(zone, "NaT", nonexistent="NaT").isna() & (
            index != index.normalize()
        )
        if (bad := (local.isna() | skipped) & index.notna()).any():
            raise ValueError(
                f"A clock change in {zone} skips or repeats the time {index[bad][0]}. "
                "Give such times in UTC or with their offset."
            )
        index = local
    if index.tz is not None:
        zone, index = zone or _zone_name(index.tz), index.tz_convert(None)
    return index.to_numpy().astype("M8[us]"), zone


def _stamp(value: Any, row: int) -> Any:
    import pandas as pd

    try:
        return pd.to_datetime(value, format="ISO8601")
    except ValueError:
        raise ValueError(
            f"Row {row} holds {str(value)!r}, which is no number and no ISO date such as "
            "'2020-12-31'. Give plain coordinates, or convert dates with pandas.to_datetime."
        ) from None


def _zone_name(tz: Any) -> str:
    if isinstance(tz, str) or hasattr(tz, "key"):
        return str(tz)
    if hasattr(tz, "_filename"):  # dateutil has no public name for a zone
        return str(tz._filename.split("zoneinfo/")[-1])
    offset = tz.utcoffset(None)
    return str(tz if offset is None else datetime.timezone(offset))


@dataclasses.dataclass(frozen=True)
class Axis:
    """One coordinate. Dates become a number of `unit`s since `origin`, or decimal years."""

    name: str
    unit: str = ""
    origin: int | None = None  # in microseconds since 1970; None if the axis holds numbers
    zone: str | None = None

    @classmethod
    def of(cls, name: str, samples: Sequence[Any], unit: str | None, zone: str | None) -> Axis:
        """The axis that suits the given values."""
        dates, zone = [], zone and _zone_name(zone)
        for sample in map(unmasked, samples):
            if np.size(sample) and is_dates(sample):
                values, zone = instants(sample, zone)
                dates.append(values[~np.isnat(values)].astype(np.int64))
        if not dates:
            spans = any(np.asarray(sample).dtype.kind == "m" for sample in samples)
            return cls(name, _unit(unit or "second") if spans else unit or "")
        known = np.concatenate(dates)
        first, span = (int(known.min()), np.ptp(known)) if known.size else (0, 0)
        # The longest unit of which the data hold enough for the rate to read naturally.
        enough = {"year": 8, "day": 5, "hour": 3, "minute": 5, "second": 0}
        unit = unit or next(u for u, n in enough.items() if span >= n * MICROSECONDS[u])
        unit = _unit(unit)
        return cls(name, unit, 0 if unit == "year" else first, zone)

    @property
    def dated(self) -> bool:
        return self.origin is not None

    def encode(self, values: Any) -> np.ndarray:
        """The user's values as a flat array of model coordinates."""
        values = unmasked(values)
        if not (np.size(values) and is_dates(values)):
            if self.dated and self.unit != "year" and np.size(values):
                raise ValueError(f"The axis {self.name!r} holds dates. Give dates, not numbers.")
            if np.asarray(values).dtype.kind == "m":
                return np.ravel(values) / np.timedelta64(1, "us") / MICROSECONDS[self.unit]
            return np.asarray(values, dtype=float).ravel()
        if self.origin is None:
            raise ValueError(f"The axis {self.name!r} holds numbers. Give numbers, not dates.")
        dates = instants(values, self.zone)[0]
        x = (dates.view(np.int64) - self.origin) / MICROSECONDS[self.unit] + self._shift
        x[np.isnat(dates)] = np.nan
        return x

    def decode(self, x: Any, clock: bool = False) -> Any:
        """Model coordinates as the user's values. With `clock`, dates are local and zone-free."""
        if self.origin is None:
            return np.asarray(x)
        grain = 1000 if self.unit == "year" else 1  # decimal years resolve no microseconds
        micro = (np.asarray(x) - self._shift) * MICROSECONDS[self.unit]
        dates = (np.rint(micro / grain).astype(np.int64) * grain + self.origin).astype("M8[us]")
        if self.zone is None:
            return dates
        import pandas as pd

        index = pd.DatetimeIndex(dates.ravel(), tz="UTC").tz_convert(self.zone)
        return index.tz_localize(None).to_numpy().reshape(dates.shape) if clock else index

    def clock(self, x: np.ndarray) -> np.ndarray:
        """Coordinates by the local clock, which daily and weekly habits follow."""
        if self.zone is None:
            return x
        return dataclasses.replace(self, zone=None).encode(self.decode(x, clock=True))

    def show(self, x: float) -> str:
        if not self.dated or not np.isfinite(x):
            return f"{x:.10g}"
        date = self.decode([x], clock=True)[0]
        text = np.datetime_as_string(date, "s").replace("T", " ")
        return str(text).removesuffix(" 00:00:00")

    def length(self, value: Any) -> float:
        """A number in this axis's unit, or a duration, as a number."""
        if not is_duration(value):
            return float(value)
        if self.unit not in MICROSECONDS:
            raise ValueError(
                f"{value!r} is a duration, but the axis {self.name!r} holds plain numbers. "
                "Give a number, or declare the data's unit, as in unit='day'."
            )
        number, unit = duration(value)
        return number * MICROSECONDS[unit] / MICROSECONDS[self.unit]

    def step_of(self, edges: np.ndarray) -> str | float:
        """The usual step between `edges`: a duration if they follow the calendar."""
        width = float(np.median(np.diff(edges)))
        patterns = (("M", "month", 0), ("M", "month", 1), ("D", "day", 0))  # 1 for month ends
        for code, unit, days in patterns if self.dated else ():
            dates = self.decode(edges, clock=True) + days * _DAY
            if (dates == dates.astype(f"M8[{code}]")).all():
                return f"{round(width / self.length(unit))} {unit}s"
        return width

    def steps(self, start: float, stop: float, step: Any, align: bool = True) -> np.ndarray:
        """Edges `step` apart that cover the range. Days and longer follow the calendar."""
        width = self.length(step)
        if not 0 < width < np.inf or (stop - start) / width > 2e7:
            raise ValueError(f"Bins of {step!r} are empty or too many. Choose wider bins.")
        count = max(1, int(np.ceil((stop - start) / width - 1e-9)))
        number, unit = duration(step) if self.dated and is_duration(step) else (0.0, "")
        if not unit or number % 1:
            return start + width * np.arange(count + 1)
        code = {"year": "Y", "month": "M", "week": "D", "day": "D", "hour": "h", "minute": "m"}
        stride = int(number) * (7 if unit == "week" else 1)
        tick, date = np.timedelta64(1, code.get(unit, "s")), self.decode([start], clock=True)[0]  # type: ignore[call-overload]
        month_end = not align and unit == "month" and date + _DAY == (date + _DAY).astype("M8[M]")
        early = int(month_end) * _DAY
        first = (date + early).astype(f"M8[{code.get(unit, 's')}]")
        if align:
            first -= (first.astype(np.int64) + 3 * (unit == "week")) % stride * tick  # to a Monday
        if unit in ("year", "month", "week", "day"):
            edges = self.from_clock(first + stride * np.arange(count + 3) * tick - early)
        else:
            edges = self.from_clock(np.array([first]))[0] + width * np.arange(count + 3)
        return edges[: max(1, int(np.searchsorted(edges, stop - 1e-6 * width))) + 1]

    def from_clock(self, dates: np.ndarray) -> np.ndarray:
        if self.zone is None:
            return self.encode(dates)
        import pandas as pd

        index = pd.DatetimeIndex(dates.astype("M8[us]"))
        first = np.ones(len(index), bool)
        return self.encode(index.tz_localize(self.zone, first, nonexistent="shift_forward"))

    @property
    def _shift(self) -> float:
        return 1970.0 if self.unit == "year" else 0.0


@dataclasses.dataclass(frozen=True)
class Frame:
    """The axes of a data set. With a `centre`, the first two are degrees, projected to km."""

    axes: tuple[Axis, ...]
    centre: tuple[float, ...] | None = None
    cylinder: bool = False  # whether that projection is cylindrical, and not azimuthal
    west: float = -180.0  # where the user's longitudes start
    crs: str | None = None  # of the user's coordinates, if it is known

    @classmethod
    def of(
        cls, names: Sequence[str], samples: Sequence[Any], unit: str | None, zone: str | None
    ) -> Frame:
        """`unit` belongs to the dates if there are any, and otherwise to every axis."""
        dated = [any(np.size(s) and is_dates(s) for s in sample) for sample in samples]
        units = [unit if flag or not any(dated) else None for flag in dated]
        names = [
            name or ("time" if flag else "xyz"[i] if i < 3 else f"x{i}")
            for i, (name, flag) in enumerate(zip(names, dated))
        ]
        return cls(tuple(Axis.of(*args, zone) for args in zip(names, samples, units)))

    def placed(self, crs: str | None) -> Frame:
        """In a planar coordinate system, whose unit the first two axes take."""
        own = [dataclasses.replace(a, unit=gis.unit(crs) or a.unit) for a in self.axes[:2]]
        return dataclasses.replace(self, axes=(*own, *self.axes[2:]), crs=crs)

    def projected(self, xy: np.ndarray, crs: str | None = None, gridded: bool = False) -> Frame:
        """This frame with an equal-area projection that suits the places `xy`, in degrees."""
        planar = [dataclasses.replace(axis, unit="km") for axis in self.axes[:2]]
        west = 0.0 if xy[:, 0].min() >= 0 and xy[:, 0].max() > 180 else -180.0
        centre, cylinder = projection.choose(xy, gridded)
        return Frame((*planar, *self.axes[2:]), centre, cylinder, west, crs or gis.DEGREES)

    def project(self, xy: np.ndarray, inverse: bool = False) -> np.ndarray:
        """Degrees (n, 2) as km, or back. Planar coordinates pass unchanged."""
        return (
            xy
            if self.centre is None
            else projection.project(xy, self.centre, self.cylinder, inverse)
        )

    @property
    def circumference(self) -> float:
        """Along the first axis, if it goes round the globe."""
        if self.centre is None or not self.cylinder:
            return np.inf
        return 2 * float(self.project(np.array([[self.centre[0] + 90, 0.0]]))[0, 0]) * 2

    def encode(self, points: Any) -> np.ndarray:
        """The user's points as an (n, d) array of finite model coordinates."""
        if len(self.axes) > 1 and isinstance(points, tuple | list) and np.isscalar(points[0]):
            points = [points]
        names, values = columns(points)
        if set(names) >= {axis.name for axis in self.axes}:
            values = [values[names.index(axis.name)] for axis in self.axes]
        if len(values) != len(self.axes):
            raise ValueError(
                f"The points have {len(values)} coordinates, but the data have {len(self.axes)}. "
                f"Give an array of shape (n, {len(self.axes)})."
            )
        x = np.column_stack([axis.encode(v) for axis, v in zip(self.axes, values)])
        if len(bad := np.flatnonzero(~np.isfinite(x).all(axis=1))):
            raise ValueError(
                f"Row {bad[0]} of the points is missing or not finite ({len(bad)} such rows). "
                "Correct or remove them."
            )
        if len(self.axes) > 1:
            x[:, :2] = self.project(gis.transform(x[:, :2], gis.crs_of(points), self.crs))
        return x

    def decode(self, x: np.ndarray) -> dict[str, Any]:
        """Model coordinates (n, d) as the user's columns, by axis name."""
        if self.centre is not None:
            x = np.column_stack([self.project(x[:, :2], inverse=True), x[:, 2:]])
            x[:, 0] -= (
                360 * np.floor((x[:, 0] - self.west) / 360) * (abs(x[:, 0] - self.west - 180) > 180)
            )
        return {axis.name: axis.decode(column) for axis, column in zip(self.axes, x.T)}

    @property
    def time(self) -> int | None:
        """The axis of seasons and forecasts: the dates, or the last axis unless on a plain map."""
        dated = [i for i, axis in enumerate(self.axes) if axis.dated]
        return dated[0] if dated else None if len(self.axes) == 2 else len(self.axes) - 1

    def time_for(self, purpose: str) -> int:
        if self.time is None:
            raise ValueError(f"{purpose} needs a time axis, and these data are a map.")
        return self.time


def columns(points: Any) -> tuple[list[str], list[Any]]:
    """Split an array, a table or a dict of columns into column names (or "") and values."""
    points = unmasked(points)
    if hasattr(type(points), "geometry") or hasattr(
        next(iter(points[:1]), 0)
        if isinstance(points, list | np.ndarray) and np.ndim(points[:1])
        else 0,
        "geom_type",
    ):
        import shapely

        shapes = np.asarray(getattr(points, "geometry", points))
        if (bad := (shapely.get_type_id(shapes) != 0) | shapely.is_empty(shapes)).any():
            raise ValueError(
                f"Row {bad.argmax()} holds {shapes[bad][0]!s:.40}, and no point. Leave it out."
            )
        return ["", ""], [shapely.get_x(shapes), shapely.get_y(shapes)]
    if isinstance(points, Mapping) or hasattr(points, "columns"):
        values = [unmasked(points[key]) for key in points]
        if len({np.size(value) for value in values}) > 1:
            raise ValueError(f"The columns differ in length: {[np.size(v) for v in values]}.")
        return [key if isinstance(key, str) else "" for key in points], values
    if isinstance(points, list | tuple) and points and isinstance(points[0], list | tuple):
        if len({len(point) for point in points}) > 1:
            raise ValueError("The points differ in their number of coordinates.")
        return [""] * len(points[0]), [list(column) for column in zip(*points)]
    if np.ndim(points) > 2:
        raise ValueError(f"Points of shape {np.shape(points)} should have shape (n,) or (n, d).")
    if np.ndim(points) == 2:
        return [""] * np.shape(points)[1], list(np.asarray(points).T)
    name = getattr(points, "name", "")
    return [name if isinstance(name, str) else ""], [points if np.ndim(points) else [points]]
