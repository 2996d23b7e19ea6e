"""`read`: the one way from a file or a data frame to `Events` or `Counts`."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import numpy as np
import pandas as pd

from gpcox.data import gis
from gpcox.data.axes import is_dates
from gpcox.data.counts import Counts
from gpcox.data.events import Events, OutsideWindow
from gpcox.data.labels import plural
from gpcox.reading import bins, cells, columns, dates
from gpcox.reading import table as tables
from gpcox.reading.request import Request, listed
from gpcox.reading.table import find, key

_NOWHERE = 1.0  # degrees; if all other events lie further than this from 0, 0, that means "unknown"


def read(source: Any, **options: Any) -> Events | Counts:
    """Events, or with `count` counts, from a file or a pandas, polars, Arrow or GeoPandas table.

    A file is CSV or TSV (also gzipped), Parquet, a workbook, GeoJSON, GeoPackage or a shapefile.
    What is unclear is an error that names the argument which settles it. `print(data)` and
    `data.notes` say what was assumed.

    Args:
        source: the path, or the table. The `options` follow.
        time: the column of dates or numbers, or a list such as year, month and day.
        x, y: the columns of a map. A table's own points need none.
        count: the column of counts, or a list with one for each series. A row is then a bin.
        exposure: a column, a raster, or a raster's file.
        expected: a column of expected counts.
        covariates: columns to read for each bin, into `data.covariates`.
        group, marks: the columns of group labels, and of the events' sizes.
        regions: polygons, or their file, to which the rows of counts belong.
        key: the column that names each row's region.
        window: the (start, end) in time that was watched.
        region: the area that was watched: polygons, their file, or ((x0, x1), (y0, y1)).
        crop: whether to leave out rows outside those two.
        unit: of time, in which rates are reported.
        lonlat, crs: whether x and y are degrees, or else their coordinate system.
        events: whether each row is one event, though the rows come at even steps.
        cumulative: whether the counts are running totals.
        period_end: whether a row's time is its period's last, and not its first.
        add_rows: whether to add up rows of one bin.
        missing: "zero" or "unobserved", for a bin without a row.
        skip_unreadable: whether to leave out rows that cannot be read, and note how many.
        timezone: of times without an offset, and of the results.
        day_first: whether 01/02/2020 is in February.
        date_format: a strptime format, or "iso-week", "cdc-week", "unix", "excel" or "number".
        decimal, encoding, sheet: the decimal mark, a text file's encoding, a workbook's sheet.
    """
    request = Request(**options)
    if isinstance(request.exposure, os.PathLike) or str(request.exposure).lower().endswith(
        gis.RASTERS
    ):
        request.exposure = gis.raster(request.exposure)
    table = tables.load(source, request)
    crs, table = table.attrs.get("crs"), columns.lengthened(table, request)
    if bool(request.x) != bool(request.y):
        raise ValueError("A map needs two columns, x= and y=.")
    request.count = next(iter(listed(request.count)), None)
    uses = {
        k: getattr(request, k)
        for k in ("x", "y", "count", "exposure", "expected", "group", "marks")
    }
    uses = {role: find(table, name).name for role, name in uses.items() if isinstance(name, str)}
    taken = [*uses.values(), *(find(table, name).name for name in listed(request.covariates))]
    axes, places, keep = _places(table, crs, request)
    taken += [request.key]
    _refuse_idle(request, mapped := bool(axes or places))
    timed = request.time is not None or request.window is not None or not mapped
    if not timed and places is not None:  # rows that repeat a region may differ in their date
        labels = find(table, request.group)[keep].to_numpy() if request.group else 0
        repeated = pd.DataFrame({"place": places[1][keep], "group": labels}).duplicated().any()
        timed = repeated and (not request.add_rows or columns.any_dated(table, taken))
    parts = columns.time_columns(table, request, taken) if timed else []
    time = None
    if parts:
        column = columns.joined(parts)
        apart = [
            find(table, name) for name in (request.group, request.key, request.x, request.y) if name
        ]
        time, values = column.name, dates.times(column, request, apart if request.count else None)
        axes[time], keep, uses = values, keep & ~pd.isna(values), {"time": time} | uses
    request.notes.insert(
        0,
        "Read " + ", ".join(f"the {role} from {name!r}" for role, name in uses.items()) + "."
        if uses
        else "Read the table's points.",
    )
    if request.group:
        labels = cells.plain(find(table, request.group))
        request.unreadable(
            labels,
            empty := (labels.isna() | labels.eq("")).to_numpy(bool),
            "is empty. Give every row a group.",
        )
        keep &= ~empty
    if not keep.any():
        raise ValueError("No row could be read.")
    if request.window is not None and all(isinstance(end, str) for end in request.window):
        limits = pd.Series(list(request.window), ["start", "end"], cells.TEXT, "window")
        form = None if is_dates(axes[time]) else "number"
        plain = dataclasses.replace(request, date_format=form, decimal=".", skip_unreadable=False)
        request.window = tuple(dates.times(limits, plain))
    if request.count:
        data: Any = bins.counts(table, axes, time, keep, places, request)
    else:
        if len(axes) == 1:
            columns.refuse_unnamed_counts(
                table, axes[time][keep], [*taken, *(p.name for p in parts)], request
            )
        data = _events(table, axes, time, keep, request)
    data.notes = tuple(dict.fromkeys(request.notes))
    return data


def _refuse_idle(request: Request, mapped: bool) -> None:
    """An argument that has no effect would leave the user believing that it had."""
    idle = ["marks"] if request.count else ["cumulative", "period_end", "add_rows", "missing"]
    kind = "counts" if request.count else "events, which is what they are without count="
    for name in (name for name in idle if getattr(request, name)):
        raise ValueError(f"{name}= has no meaning for rows that are {kind}. Leave it out.")
    if request.region is not None and not mapped:
        raise ValueError("region= needs the columns of a map, x= and y=.")
    if request.region is not None and request.count:
        raise ValueError(
            "region= is for events. Leave out the rows of counts that were not watched."
        )


def _places(
    table: pd.DataFrame, crs: Any, request: Request
) -> tuple[dict[Any, Any], Any, np.ndarray]:
    """The columns of coordinates; or else the regions, and each row's; and the rows to keep."""
    keep, axes = np.ones(len(table), bool), {}
    if request.regions is not None:
        return {}, (found := _regions(table, request)), found[1] >= 0
    if request.x:
        axes = {
            (c := cells.plain(find(table, n))).name: cells.numbers(c, request)
            for n in (request.x, request.y or "")
        }  # type: ignore[arg-type]
        named = key(request.x)[:3] in ("lon", "lng") or key(request.x).endswith("longitude")
        if request.lonlat is None and request.crs is None and named and "lat" in key(request.y):
            request.lonlat = True
    elif "geometry" in table and (
        request.count is None or request.time is None or not _points(table)
    ):
        import shapely

        shapes, request.crs = table["geometry"].to_numpy(object), request.crs or crs
        request.unreadable(
            table["geometry"],
            ~(keep := ~shapely.is_missing(shapes) & ~shapely.is_empty(shapes)),
            "is no geometry.",
        )
        if not _points(table):
            if not request.count:
                raise ValueError(
                    "The rows are regions and not points. Name their counts with count=."
                )
            place = pd.factorize(np.where(keep, shapely.to_wkb(shapes), None))[0]
            first = keep & ~pd.Index(place).duplicated()  # a region may have a row for each period
            return {}, (pd.Series(shapes[first], _names(table[first], request)), place), keep
        axes = {"x": shapely.get_x(shapes), "y": shapely.get_y(shapes)}
        if request.lonlat is not False and gis.in_degrees(request.crs):
            axes = dict(zip(("longitude", "latitude"), axes.values()))
    if axes and (request.lonlat or (request.lonlat is None and gis.in_degrees(request.crs))):
        request.notes.append("Took the places as degrees, and projected them to km.")
        reach = np.hypot(*axes.values())
        if not request.count and not (reach[reach > 0] < _NOWHERE).any() and (reach > 0).any():
            problem = "is at 0, 0, far from all others, which stands for an unknown place."
            request.unreadable(find(table, request.x or "geometry"), reach == 0, problem)
            keep &= reach != 0
    return axes, None, keep & ~np.isnan(sum(axes.values()))


def _points(table: pd.DataFrame) -> bool:
    import shapely

    return bool((shapely.get_type_id(table["geometry"].to_numpy(object)) <= 0).all())


def _names(table: pd.DataFrame, request: Request) -> Any:
    """Of regions: the `key`, or else the first column of text that tells them apart."""
    if request.key:
        return find(table, request.key).to_numpy()
    texts = (c for name, c in table.items() if name != "geometry" and cells.is_text(cells.plain(c)))
    return next((column.to_numpy() for column in texts if column.is_unique), None)


def _regions(table: pd.DataFrame, request: Request) -> tuple[pd.Series, np.ndarray]:
    """The regions by name, and each row's number among them or else -1."""
    if not request.count:
        raise ValueError(
            "regions= needs count=. For the area in which events were watched, pass region=."
        )
    regions = tables.load(request.regions, Request())
    request.crs = request.crs or regions.attrs.get("crs")
    if "geometry" not in regions:
        raise ValueError("The regions hold no polygons. Give a GeoJSON, GeoPackage or shapefile.")

    def codes(column: pd.Series) -> pd.Series:  # a spreadsheet drops the zeros before a code
        return (
            column.astype(cells.TEXT)
            .fillna("")
            .str.replace(r"^0+(\d)|(\d)\.0$", r"\1\2", regex=True)
        )

    theirs = [c for name, c in regions.items() if name != "geometry" and codes(c).is_unique]
    ours = (
        [find(table, request.key)]
        if request.key
        else [c for n, c in table.items() if key(n) != key(request.count)]
    )
    pairs = [(a, b) for a in ours for b in theirs]
    shares = [
        codes(a.head(2000)).isin(codes(b)).mean() + 0.01 * (key(a.name) == key(b.name))
        for a, b in pairs
    ]
    if max(shares, default=0) < 0.5:
        raise ValueError(
            f"No column names the regions as any of {list(regions)!r:.200} does. Pass key=."
        )
    column, names = pairs[int(np.argmax(shares))]
    place, request.key = pd.Index(codes(names)).get_indexer(codes(column)), column.name
    request.unreadable(column, place < 0, f"is not among the regions' {names.name!r}.")
    request.notes.append(f"Matched {column.name!r} to the regions' {names.name!r}.")
    return pd.Series(regions["geometry"].to_numpy(object), names.to_numpy()), place


def _events(
    table: pd.DataFrame, axes: dict[Any, Any], time: Any, keep: np.ndarray, request: Request
) -> Events:
    if isinstance(request.exposure, str) or request.expected or listed(request.covariates):
        raise ValueError(
            "A column of exposure or of a covariate needs count=. For events, give a raster."
        )
    window, marks = request.window, None
    if len(axes) > 1:
        boxed = isinstance(request.region, tuple | list) and not hasattr(request.region[0], "area")
        space = (
            request.region
            if boxed
            else (None, None)
            if request.region is None
            else [request.region]
        )
        window = (*space, window) if time is not None else space
    if request.marks:
        marks = cells.numbers(cells.plain(find(table, request.marks)), request)
        keep = keep & ~np.isnan(marks)
    rows: Any = slice(None) if keep.all() else keep
    groups = find(table, request.group)[rows] if request.group else None
    own = {k: getattr(request, k) for k in ("exposure", "lonlat", "crs", "crop", "unit")}
    try:
        points = {name: values[rows] for name, values in axes.items()}
        events = Events(
            points, window, groups=groups, marks=None if marks is None else marks[rows], **own
        )
    except OutsideWindow as error:
        raise ValueError(
            f"Row {table.index[rows][error.row]} is outside the window. Widen it or pass crop=True."
        ) from None
    if events.left_out:
        request.notes.append(f"Left out {plural(events.left_out, 'row')} outside the window.")
    if request.window is None and request.region is None:
        name = "window=" if len(axes) == 1 else "region="
        request.notes.append(
            f"Took the window to be the span of the events. To set it, pass {name}."
        )
    return events
