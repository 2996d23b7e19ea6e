"""Which columns hold the time and the counts, when the user has not said or there are several."""

import re
from typing import Any

import numpy as np
import pandas as pd

from gpcox.reading import cells
from gpcox.reading.cells import TEXT
from gpcox.reading.request import Request, listed
from gpcox.reading.table import dated_names, find, key

_TIME_NAMES = {"time", "date", "datetime", "timestamp", "year", "t"}
_PARTS = {
    "year": r"(iso |mmwr |epi ?)?(year|yr|yyyy)|(melde)?jahr",
    "quarter": r"quarter|qtr",
    "month": r"month|mo|monat",
    "week": r"(iso |mmwr |epi ?)?(week|wk)( number| no)?|(melde)?woche|kw",
    "day": r"day|dy|dd|tag",
    "hour": r"hour|hr|hh|stunde",
    "minute": r"minute|min",
    "second": r"second|sec",
}
_CLOCK_NAMES = r"time( (of|occ)\w*.*)?|(local|clock|start|event|utc|acq|crash) ?time"
_CLOCK = r"(?i)\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?"
# A table of bins has at least this many distinct times, with this share of their gaps alike.
_REGULAR = (8, 0.8)


def _part(column: pd.Series) -> str | None:
    return next((p for p, form in _PARTS.items() if re.fullmatch(form, key(column.name))), None)


def _is_clock(column: pd.Series) -> bool:
    """Times of day, as 13:05, or as 1305 in a column whose name says so."""
    text = column.head(500).astype(TEXT).fillna("")
    short = cells.matches(text, r"(?:[01]?\d|2[0-3])?[0-5]?\d")
    short = short & bool(re.fullmatch(_CLOCK_NAMES, key(column.name)))
    return bool((cells.matches(text, _CLOCK) | short).mean() > 0.8)


def time_columns(table: pd.DataFrame, request: Request, taken: list[Any]) -> list[pd.Series]:
    if request.time is not None:
        return [cells.plain(find(table, name)) for name in listed(request.time)]
    free = [cells.plain(c) for name, c in table.items() if name not in (*taken, "geometry", "")]
    dated, parts = list(filter(cells.looks_dated, free)), {_part(c): c for c in free if _part(c)}
    if not dated and "year" in parts and len(parts) > 1:
        return list(parts.values())
    found = dated or [c for c in free if cells.looks_numeric(c)] or free
    if len(found) > 1:
        found = [c for c in found if key(c.name) in _TIME_NAMES] or found
    if len(found) != 1:
        names = [column.name for column in found] or list(table.columns)
        raise ValueError(f"Which column holds the time? Pass time= with one of {names!r:.400}.")
    unique = request.count and found[0].is_unique  # then the date alone tells the bins apart
    if dated and not unique and not found[0].head(500).astype(TEXT).str.contains(r"\d:\d").any():
        clocks = [c for c in free if c is not found[0] and _is_clock(c)]
        hours = [parts[p] for p in ("hour", "minute", "second") if p in parts and "hour" in parts]
        return found + (clocks if len(clocks) == 1 else hours)
    return found


def any_dated(table: pd.DataFrame, taken: list[Any]) -> bool:
    free = (cells.plain(c) for name, c in table.items() if name not in (*taken, "geometry"))
    return any(cells.looks_dated(column) or _part(column) == "year" for column in free)


def joined(columns: list[pd.Series]) -> pd.Series:
    """A time that lies in several columns, as one of text."""
    if len(columns) == 1:
        return columns[0]

    def text(column: pd.Series, width: int = 2) -> pd.Series:
        whole = column.astype("Int64") if column.dtype.kind == "f" else column
        own = whole.astype(TEXT).fillna("")
        return own.where(own == "", own.str.rjust(width, "0"))

    parts = {_part(column): text(column) for column in columns if _part(column)}
    others = [column for column in columns if not _part(column)]
    clocks = [text(column, 4) for column in others if _is_clock(column)]
    if dates := [text(column) for column in others if not _is_clock(column)]:
        whole = dates[0]
    elif "year" not in parts:
        raise ValueError(
            f"The columns {[c.name for c in columns]} hold no date or year. Pass time=."
        )
    elif "week" in parts and "day" not in parts:
        whole = parts["year"] + "-W" + parts["week"]
    elif "month" in parts:
        whole = parts["year"] + "-" + parts["month"] + "-" + parts.get("day", "01")
    elif "quarter" in parts:
        whole = parts["year"] + "Q" + parts["quarter"].str.slice(-1)
    else:
        raise ValueError(f"The columns {[c.name for c in columns]} make no date. Pass time=.")
    if clocks:
        whole = whole + " " + clocks[0].str.replace(r"^(\d\d)(\d\d)$", r"\1:\2", regex=True)
    elif "hour" in parts:
        whole = (
            whole
            + " "
            + parts["hour"]
            + ":"
            + parts.get("minute", "00")
            + ":"
            + parts.get("second", "00")
        )
    return whole.rename(" + ".join(str(column.name) for column in columns))


def lengthened(table: pd.DataFrame, request: Request) -> pd.DataFrame:
    """A wide table, with a column for each date or series, as one with a row for each count."""
    dated, counts = dated_names(table.columns), listed(request.count)
    if len(counts) > 1:
        names = [find(table, name).name for name in counts]
        others = [name for name in table if name not in names]
        long = table.melt(others, names, "(series)", "(counts)", ignore_index=False)
        if request.group:
            labels = find(long, request.group).astype(TEXT).to_numpy()
            long["(series)"] = labels + ", " + long["(series)"].astype(str).to_numpy()
        request.count, request.group = "(counts)", "(series)"
        return long
    if dated.sum() < 3 or counts or request.time is not None:
        return table
    labels = [
        n
        for n in table.columns[~dated]
        if table[n].is_unique and not cells.looks_numeric(cells.plain(table[n]))
    ]
    request.group = request.group or (
        labels[0] if labels and len(table) > 1 and request.regions is None else None
    )
    request.time, request.count, names = (
        "date",
        "count",
        pd.Series(table.columns[dated].astype(str)),
    )
    for form in ("%m/%d/%y", "%d/%m/%y", "%d.%m.%y") if request.date_format is None else ():
        steps = pd.to_datetime(names, format=form, errors="coerce").diff()[1:]
        if steps.notna().all() and steps.nunique() == 1:  # only the right order steps evenly
            request.date_format = form
    request.notes.append(f"Read the {dated.sum()} columns from {names[0]!r} as counts by date.")
    long = table.melt(list(table.columns[~dated]), None, "date", "count", ignore_index=False)
    return long.astype({"date": TEXT})


def refuse_unnamed_counts(
    table: pd.DataFrame, times: Any, taken: list[Any], request: Request
) -> None:
    """Rows that come at even steps, equally often, are bins and not events."""
    if len(times) > 1e6 or request.events:
        return
    steps, repeats = np.unique(
        np.asarray(times.tz_convert(None) if hasattr(times, "tz") else times), return_counts=True
    )
    gaps = np.diff(steps).astype(float)
    if (
        len(steps) < _REGULAR[0]
        or (repeats == np.median(repeats)).mean() < _REGULAR[1]
        or (abs(gaps / np.median(gaps) - 1) < 0.12).mean() < _REGULAR[1]
    ):
        return
    for name, column in table.items():
        text = cells.plain(column).astype(TEXT).fillna("")
        whole = cells.matches(text, r"\d[\d ,]*(?:\.0+)?|").mean() > 0.8 and text.ne("").any()
        if whole and name not in (*taken, "") and not re.search(r"(^| )(id|index)$", key(name)):
            raise ValueError(
                f"The rows come at even steps, so {name!r} may hold each one's count. If so, pass "
                f"count={name!r}. If each row is one event, pass events=True."
            )
