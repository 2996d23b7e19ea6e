"""From a table's columns, and the user's flags, to `Events` or `Counts`."""

import dataclasses
import json
import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from gpcox.cli import cells
from gpcox.cli.table import Table
from gpcox.data.axes import Axis
from gpcox.data.counts import Counts
from gpcox.data.events import MAX_BINS, Events, OutsideWindow
from gpcox.data.windows import bin_index

_TIME_NAMES = {"time", "date", "datetime", "timestamp", "year", "t"}


def load(flags: SimpleNamespace) -> tuple[Events | Counts, dict[str, np.ndarray], list[str]]:
    """The data, their covariates, and notes on what was assumed."""
    named = [
        flags.x,
        flags.y,
        flags.time,
        flags.count,
        flags.exposure,
        flags.group,
        *flags.covariate,
    ]
    table = Table(flags.file, [name for name in named if name], flags.encoding)
    notes = table.notes
    time = flags.time or (None if flags.x else _time_column(table, named))
    if time != flags.time:
        notes.append(f"Took the time from the column {time!r}.")
    columns = table.read([name for name in [*named, time] if name])
    style = cells.Style(
        table.delimiter, flags.decimal, flags.day_first, flags.date_format, flags.timezone
    )
    axes = {name: cells.numbers(columns[name], style) for name in (flags.x, flags.y) if name}
    if time:
        axes[time] = cells.times(columns[time], style)
    groups = columns.get(flags.group)
    if groups is not None and (blank := groups.isna() | (groups == "")).any():
        cells.fail(groups, blank, "is empty. Give every row a group.")
    window: Any = _limits(flags.window, style) if flags.window else None
    if flags.count and flags.x and flags.lonlat is None and flags.y.lower().startswith("lat"):
        raise ValueError(
            "Counts on a grid of degrees are not projected. Pass --planar to fit them so."
        )
    if flags.count:
        return *_counts(flags, columns, axes, window, style, notes), notes
    lonlat = flags.lonlat
    if (
        lonlat is None
        and flags.x
        and flags.x.lower()[:3] in ("lon", "lng")
        and flags.y.lower()[:3] == "lat"
    ):
        lonlat = True
        notes.append("Read x and y as degrees, and projected them to km.")
    if flags.x:
        box = (flags.box[:2], flags.box[2:]) if flags.box else (None, None)
        space = (json.loads(flags.region.read_bytes()),) if flags.region else box
        window = (*space, window) if time else space
    try:
        events = Events(
            axes, window, groups=groups, lonlat=bool(lonlat), crop=flags.crop, unit=flags.unit
        )
    except OutsideWindow as error:
        rows = next(iter(columns.values())).index
        raise ValueError(
            f"Row {rows[error.row]} lies outside the window. Widen it, or pass --crop."
        ) from None
    if events.left_out:
        notes.append(f"Left out {events.left_out:,} rows outside the window.")
    if not (flags.window or flags.box or flags.region):
        notes.append("Assumed that the window is the span of the events. See --help to set it.")
    return events, {}, notes


def _time_column(table: Table, taken: list[str]) -> str:
    used = {table.find(name) for name in taken if name}
    columns = {name: table.sample[i] for i, name in enumerate(table.names) if i not in used}
    dated = [name for name, column in columns.items() if cells.looks_dated(column)]
    found = dated or [
        name for name, column in columns.items() if name and cells.looks_numeric(column)
    ]
    found = found or list(columns)
    if len(found) > 1:
        found = [name for name in found if name.casefold() in _TIME_NAMES] or found
    if len(found) != 1:
        raise ValueError(
            f"Which column holds the time? Pass --time with one of {found or table.names}."
        )
    return found[0]


def _limits(texts: Any, style: cells.Style) -> tuple[Any, Any]:
    column = pd.Series(list(texts), ["start", "end"], name="--window")
    start, end = cells.times(column, dataclasses.replace(style, date_format=None, decimal="."))
    return start, end


def _counts(
    flags: SimpleNamespace,
    columns: Any,
    axes: Any,
    window: Any,
    style: cells.Style,
    notes: list[str],
) -> tuple[Counts, dict[str, np.ndarray]]:
    """Each row is a bin: its start in time, and its centre in space."""
    source = columns[flags.count]
    keep, edges, index, labels = np.ones(len(source), bool), [], [], None
    for name, values in axes.items():
        axis = Axis.of(name, [values], None, None)
        x, timed = axis.encode(values), name not in (flags.x, flags.y)
        if timed and window is not None:
            start, end = axis.encode(list(window))
            keep = (x >= start) & (x < end)
            if not keep.all() and not (flags.crop and keep.any()):
                cells.fail(
                    columns[name], ~keep, "lies outside the window. Widen it, or pass --crop."
                )
            notes.append(f"Left out {(~keep).sum():,} rows outside the window.")
        cuts = _edges(axis, np.unique(x[keep]), timed)
        if timed and window is not None:
            cuts = _extend(axis, cuts, start, end)
        edges.append(axis.decode(cuts))
        index.append(bin_index(cuts, x + 0.01 * np.diff(cuts).min()))
    shape = [len(e) - 1 for e in edges]
    if flags.group:
        member, labels = pd.factorize(columns[flags.group], sort=True)
        index, shape = [member, *index], [len(labels), *shape]
    if math.prod(shape) > MAX_BINS:
        raise ValueError(
            f"The rows imply {math.prod(shape):,} bins. With --count, rows must lie on a grid."
        )
    flat = np.ravel_multi_index(index, shape)[keep]
    if (twice := pd.Index(flat).duplicated()).any():
        cells.fail(
            source[keep], twice, "repeats an earlier row's bin. Add such rows up, or pass --group."
        )
    present = np.isin(np.arange(math.prod(shape)), flat).reshape(shape)

    def spread(values: np.ndarray) -> np.ndarray:
        array = np.full(shape, np.nan)
        array.flat[flat] = values[keep]
        return array

    seen = cells.numbers(source, style, whole=True, optional=True)
    counts, extras = spread(seen), {}
    for name in filter(None, (flags.exposure, *flags.covariate)):
        values = cells.numbers(columns[name], style, optional=True)
        usable = (
            (values > 0) | ((values == 0) & (seen == 0))
            if name == flags.exposure
            else abs(values) < 1e30
        )
        if (bad := keep & ~usable & ~np.isnan(seen)).any():
            cells.fail(columns[name], bad, "cannot be used. Correct it, or empty that row's count.")
        extras[name] = spread(values)
    if absent := int((~present).sum()):
        if flags.missing is None and 0 < np.nanmin(counts) < 3:
            raise ValueError(
                f"{absent:,} bins have no row, and no row has a count of 0. Say what such bins "
                "are, with --missing zero or --missing unobserved."
            )
        counts[~present] = 0 if flags.missing == "zero" else np.nan
        notes.append(f"Took the {absent:,} bins without a row as {flags.missing or 'unobserved'}.")
    if empty := int(np.isnan(seen[keep]).sum()):
        notes.append(f"Took the {empty:,} rows without a count as unobserved.")
    data = Counts(
        counts,
        tuple(edges),
        exposure=extras.get(flags.exposure),
        groups=labels,
        unit=flags.unit,
        names=list(axes),
    )
    return data, {name: extras[name] for name in flags.covariate}


def _extend(axis: Axis, cuts: np.ndarray, start: float, end: float) -> np.ndarray:
    """Continue the rows' bins to fill the window."""
    step = axis.step_of(cuts)
    width = axis.length(step)
    before = max(0, math.floor((cuts[0] - start) / width + 0.1))
    # Calendar steps start from the month or day that holds the given time.
    nudge = axis.length("3 days" if "month" in step else "3 hours") if isinstance(step, str) else 0
    earlier = axis.steps(cuts[0] - before * width + nudge, cuts[0] + width, step, align=False)
    later: Any = (
        axis.steps(cuts[-1], end, step, align=False)[1:] if end > cuts[-1] + 0.5 * width else []
    )
    return np.r_[earlier[earlier < cuts[0] - width / 2], cuts, later]


def _edges(axis: Axis, x: np.ndarray, timed: bool) -> np.ndarray:
    """Edges of the bins that the sorted values `x` stand for, with any that are absent."""
    if len(x) < 2:
        raise ValueError(f"The column {axis.name!r} has one value, which gives no bin width.")
    gaps = np.diff(x)
    if axis.dated:
        clock = axis.decode(x, clock=True)
        months, days = clock.astype("M8[M]"), clock.astype("M8[D]")
        step = int(np.gcd.reduce(np.diff(months).astype(int)))
        # The last day of a month closes its period.
        ends = ((days + np.timedelta64(1, "D")).astype("M8[M]") > months).all()
        same_day = ends or np.ptp((days - months).astype(int)) == 0
        if step and same_day and gaps.min() > axis.length("27 days"):
            first = axis.from_clock(months[:1] - np.timedelta64((step - 1) * int(ends), "M"))[0]
            return axis.steps(first, x[-1] + axis.length("1 hour"), f"{step} months", align=False)
        if (clock == days).all():
            step = int(np.gcd.reduce(np.diff(days).astype(int)))
            if np.diff(days).astype(int).min() < 2 * step:
                return axis.steps(x[0], x[-1] + axis.length("1 hour"), f"{step} days", align=False)
    if axis.dated and axis.zone is None and gaps.min() > axis.length("22 hours"):
        hours = np.rint(gaps / axis.length("hour")) % 24
        if set(hours) - {0} and set(hours) <= {0, 1, 23}:
            raise ValueError("The rows cross a clock change. Name their zone with --timezone.")
    multiples = np.rint(gaps / gaps.min())
    if abs(gaps / gaps.min() - multiples).max() < 0.05 and multiples.sum() < MAX_BINS:
        width = np.ptp(x) / multiples.sum()
        return x[0] + width * (np.arange(multiples.sum() + 2) - (0 if timed else 0.5))
    if not timed:
        raise ValueError(
            f"With --count, the values of {axis.name!r} must be the centres of equal bins."
        )
    return np.r_[x, x[-1] + gaps[-1]]
