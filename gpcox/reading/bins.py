"""Rows of counts as `Counts`. A row is a period, and a region or the centre of a box."""

import math
from typing import Any

import numpy as np
import pandas as pd

from gpcox.data import censored
from gpcox.data.axes import Axis
from gpcox.data.counts import Counts
from gpcox.data.events import MAX_BINS
from gpcox.data.labels import plural
from gpcox.data.windows import bin_index
from gpcox.reading import cells, periods
from gpcox.reading.request import Request, fail, listed
from gpcox.reading.table import find, key

# Counts look cumulative with this many rises, and at most this share of falls.
_RISES, _FALLS = 8, 0.04
_BACKLOG = 5  # times the next steps; a first total this large holds events from before the table


def _edges(
    axes: dict[Any, Any], time: Any, keep: np.ndarray, column: pd.Series, request: Request
) -> Any:
    """Each axis's edges and each row's place along it. Rows outside the window leave `keep`."""
    edges, index = [], []
    for name, values in axes.items():
        axis = Axis.of(name, [values], None, None)
        x, limits = axis.encode(values), request.window if name == time else None
        if limits is not None:
            start, end = (np.nan if limit is None else axis.encode([limit])[0] for limit in limits)
            outside = keep & ((x < start) | (x >= end))
            if outside.any() and not (request.crop and (keep & ~outside).any()):
                fail(column, outside, "lies outside the window. Widen it, or pass crop=True.")
            request.notes += [
                f"Left out {plural(outside.sum(), 'row')} outside the window."
            ] * bool(outside.any())
            keep &= ~outside
        if len(labels := np.unique(x[keep])) < 2:
            raise ValueError(f"The column {name!r} has one value, which gives no bin width.")
        cuts, shift = (
            periods.timed(axis, labels, key(name), request)
            if name == time
            else (periods.centred(name, labels), 0)
        )
        cuts = cuts if limits is None else periods.extended(axis, cuts, start, end)
        edges.append(axis.decode(cuts))
        index.append(bin_index(cuts, x + shift))
    return edges, index


def _counts(column: pd.Series, request: Request) -> tuple[np.ndarray, np.ndarray]:
    """The counts, with NaN where they are not known, and which of those are ranges such as <5."""
    values, empty = cells.parsed(column, request, whole=True), cells.blank(column)
    ranged = (
        cells.matches(column, f"(?:{censored.RANGE.pattern})")
        if cells.is_text(column)
        else empty & False
    )
    bad = ~((values >= 0) & (values % 1 == 0)) & ~empty & ~ranged
    request.unreadable(
        column, bad, "is not a count, which is a whole number from 0 up.", "Took as unobserved"
    )
    if (bad & np.isnan(values)).any():
        request.notes.append(
            "If those were hidden for being small, the rate is too high. Write them as <5."
        )
    for rows, kind in ((empty, "without a count as unobserved"), (ranged, "such as <5 as ranges")):
        request.notes += [f"Took {plural(rows.sum(), 'row')} {kind}."] * bool(rows.any())
    return np.where(bad, np.nan, values), ranged


def _filled(values: np.ndarray) -> np.ndarray:
    """Each gap along the last axis takes the value before it, or else after."""
    rows = pd.DataFrame(values.reshape(-1, values.shape[-1]))
    return rows.ffill(axis=1).bfill(axis=1).to_numpy().reshape(values.shape)


def _differenced(counts: np.ndarray, source: pd.Series, rows: np.ndarray, request: Request) -> Any:
    if request.cumulative and request.missing == "zero":
        counts = np.where(rows < 0, _filled(counts), counts)
    steps = np.diff(counts, axis=-1)
    rises, falls = (steps > 0).sum(), (steps < 0).sum()
    if (
        request.cumulative is None
        and rises >= _RISES * math.sqrt(steps[..., 0].size)
        and falls <= _FALLS * rises
    ):
        raise ValueError(
            f"The counts in {source.name!r} {'hardly ever' if falls else 'never'} fall. "
            "If they are "
            "running totals, pass cumulative=True, and if not, cumulative=False."
        )
    if not request.cumulative:
        return counts
    if lost := np.diff(_filled(counts), axis=-1)[np.isnan(steps)].clip(0).sum():
        request.notes.append(
            f"Took the bins after gaps in the totals as unobserved, with {plural(lost, 'event')}."
        )
    falling = np.isin(np.arange(len(source)), rows[..., 1:][steps < 0])
    request.unreadable(source, falling, "is under the total before it.", "Took as unobserved")
    backlog = counts[..., :1] > _BACKLOG * (
        1 + np.nan_to_num(steps[..., :7]).max(-1, keepdims=True)
    )
    request.notes += ["Took a first total that holds earlier events as unobserved."] * bool(
        backlog.any()
    )
    return np.concatenate(
        [np.where(backlog, np.nan, counts[..., :1]), np.where(steps < 0, np.nan, steps)], -1
    )


def counts(
    table: pd.DataFrame,
    axes: dict[Any, Any],
    time: Any,
    keep: np.ndarray,
    places: Any,
    request: Request,
) -> Counts:
    """`places` are None, or the regions and each row's number among them."""
    source = cells.plain(find(table, request.count))
    edges, index = _edges(axes, time, keep, source, request)
    shape, groups = [len(e) - 1 for e in edges], None
    if places is not None:
        index, shape = [places[1], *index], [len(places[0]), *shape]
    if request.group:
        member, groups = pd.factorize(find(table, request.group).where(keep), sort=True)
        index, shape = [member, *index], [len(groups), *shape]
    if math.prod(shape) > MAX_BINS:
        raise ValueError(
            f"The rows imply {math.prod(shape):,} bins. With count=, they must lie on a grid."
        )
    table, source, flat = (
        table[keep],
        source[keep],
        np.ravel_multi_index([i[keep] for i in index], shape),
    )
    if (twice := pd.Index(flat).duplicated()).any() and not request.add_rows:
        hint = " If the clock changed, pass timezone=." * (
            bool(twice.mean() < 0.01) and not request.timezone
        )
        fail(
            source,
            twice,
            "repeats an earlier row's bin. To add such rows up, pass add_rows=True, or to keep "
            f"them apart, {'group=' if time else 'time= or group='}.{hint}",
        )
    rows = np.full(shape, -1)
    rows.flat[flat] = np.arange(len(flat))

    def summed(values: np.ndarray) -> np.ndarray:
        return np.where(rows < 0, np.nan, np.bincount(flat, values, rows.size).reshape(shape))

    seen, ranged = _counts(source, request)
    extras, reported = {}, ~np.isnan(seen) | ranged
    for name in (n for n in (request.exposure, request.expected) if isinstance(n, str)):
        values = cells.parsed(column := cells.plain(find(table, name)), request)
        bad = reported & ~((values > 0) | ((values == 0) & (seen == 0)))
        request.unreadable(
            column,
            bad,
            "is no exposure. Correct it, or empty that row's count.",
            "Took as unobserved",
        )
        extras[name], seen[bad], ranged = summed(values), np.nan, ranged & ~bad
    covariates = {}
    for name in listed(request.covariates):
        column = cells.plain(find(table, name))
        values = (
            cells.parsed(column, request)
            if cells.looks_numeric(column)
            else column.mask(cells.blank(column) & column.str.lower().ne("none")).to_numpy(
                object, na_value=None
            )
        )
        request.unreadable(
            column,
            bad := reported & pd.isna(values),
            "is missing. Correct it, or empty that row's count.",
            "Took as unobserved",
        )
        if (pd.Series(values).groupby(flat).nunique() > 1).any():
            raise ValueError(f"The covariate {name!r} differs between rows that are added up.")
        covariates[name], seen[bad], ranged = (
            np.where(rows < 0, None if values.dtype == object else np.nan, values[rows]),
            np.nan,
            ranged & ~bad,
        )
    values = summed(seen)
    if lost := np.nansum(seen[np.isnan(values.flat[flat])]):
        request.notes.append(f"Left out {plural(lost, 'event')} of bins with an empty count too.")
    if time is not None:
        values = _differenced(values, source, rows, request)
    if absent := int((rows < 0).sum()):
        if request.missing is None and 0 < np.nanmin(values) < 3:
            raise ValueError(
                f"{absent:,} bins have no row, and no row has a count of 0. Say what such bins "
                "are, with missing='zero' or missing='unobserved'."
            )
        if request.missing == "zero" and covariates:
            raise ValueError(
                f"{absent:,} bins have no row, and so no {next(iter(covariates))!r}. Give them "
                "rows with a count of 0, or pass missing='unobserved'."
            )
        if request.missing == "zero" and extras:
            extras = {name: _filled(own) for name, own in extras.items()}
            request.notes.append("Gave each bin without a row the exposure of the row before it.")
        values[rows < 0] = 0 if request.missing == "zero" else np.nan
        request.notes.append(
            f"Took {plural(absent, 'bin')} without a row as {request.missing or 'unobserved'}."
        )
    if ranged.any():
        if request.cumulative or twice.any():
            fail(source, ranged, "is a range, which cannot be added or subtracted. Empty it.")
        values = np.where(
            ranged[rows] & (rows >= 0), source.to_numpy(object)[rows], values.astype(object)
        )
    exposure = extras[request.exposure] if isinstance(request.exposure, str) else request.exposure
    options: Any = {
        "exposure": exposure,
        "expected": extras.get(request.expected or ""),
        "groups": groups,
        "unit": request.unit,
    }
    options |= {"lonlat": request.lonlat, "crs": request.crs}
    if places is None:
        data = Counts(values, tuple(edges), names=list(axes), **options)
    else:
        data = Counts.in_regions(values, places[0], times=edges[0] if edges else None, **options)
    return data.replace(covariates=covariates)
