"""Read one column as dates, or as plain numbers if that is what it holds."""

import datetime
import re
from typing import Any

import numpy as np
import pandas as pd

from gpcox.reading import cells
from gpcox.reading.cells import TEXT, matches
from gpcox.reading.request import Request, fail

_ORDERED = r"^(.*[\s,])?(\d{1,2})[-./] ?(\d{1,2})[-./] ?(\d{4})(.*)$"
_OFFSET = (
    r"(?i)(?::\d\d|\dT\d{4,6})(?:[.,]\d+)?(?: ?[ap]m)?"  # the end of a time of day
    r" ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?)(?:$|[ +-])"
)
# Those that mean one zone. CST, IST and BST each mean several.
_ZONES = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CDT": -5, "EST": -5, "EDT": -4, "WET": 0}
_ZONES |= {"WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "AEST": 10, "AEDT": 11}
_UNIX = (6.3e8, 2.2e9)  # seconds, from 1990 to 2039
_SERIAL = (20_000, 60_000)  # a spreadsheet's days, from 1954 to 2064
_PIECE = 500_000  # rows that are parsed at once, to spare memory
_WEEK, _CDC = r"week|\bkw\b|woche|\bwk\b", r"mmwr|cdc|epi"


def times(column: pd.Series, request: Request, repeats: Any = None) -> Any:
    """Dates or numbers, which are missing in the rows to be left out.

    For counts, `repeats` are the columns that tell apart rows of one time.
    """
    form = request.date_format
    if cells.looks_numeric(column) and (form is None or form == "%s" or "%" not in form):
        column = _from_numbers(column, request)
        if isinstance(column, np.ndarray):
            return column
    elif form and column.dtype.kind in "fiu":
        column = column.astype("Int64").astype(TEXT).fillna("")
    if cells.is_text(column):
        dates, zoned = _from_text(column, request)
    else:
        dates, zoned = pd.DatetimeIndex(column), np.full(len(column), column.dt.tz is not None)
        if dates.tz is not None and request.timezone is None and not dates.hasnans:
            return dates
        dates = dates if dates.tz is None else dates.tz_convert(None)
    advice = "Correct the cell, or describe the dates, as in date_format='%d/%m/%y'."
    request.unreadable(
        column, empty := cells.blank(column) if dates.hasnans else False, "is empty."
    )
    if (bad := dates.isna() & ~np.asarray(empty)).mean() > 0.5:
        fail(column, bad, f"is not a date with a full year. {advice}")
    request.unreadable(column, bad, f"is not a date with a full year. {advice}")
    return _localised(column, dates, zoned, request, repeats)


def _from_numbers(column: pd.Series, request: Request) -> Any:
    """Plain numbers as an array, or else a column of dates or of their text."""
    values, form, name = (
        cells.parsed(column, request),
        request.date_format,
        str(column.name).lower(),
    )
    (low, high), whole = (np.nanmin(values), np.nanmax(values)), not (values % 1 > 0).any()
    scale = 1000.0 ** np.clip(np.floor(np.log10(max(low, 1) / 1e8) / 3), 0, 3)
    stamped = whole or re.search("unix|epoch|stamp", name)
    if form in ("%s", "unix") or (
        not form and stamped and _UNIX[0] < low / scale <= high / scale < _UNIX[1]
    ):
        request.notes.append(
            f"Read {column.name!r} as Unix times. If not, pass date_format='number'."
        )
        return pd.Series(
            pd.to_datetime(np.rint(values / scale * 1e6), unit="us", utc=True),
            column.index,
            name=column.name,
        ).dt.tz_convert(request.timezone)
    serial = not form and _SERIAL[0] < low <= high < _SERIAL[1]
    if form == "excel" or (serial and re.search("date|datum", name)):
        request.notes.append(
            f"Read {column.name!r} as a spreadsheet's dates. If not, pass date_format='number'."
        )
        return pd.Series(
            pd.to_datetime(np.rint((values - 25569) * 86400), unit="s"),
            column.index,
            name=column.name,
        )
    if serial:
        request.notes.append("If those times are a spreadsheet's dates, pass date_format='excel'.")
    spans = ((1000, 2200), (1000_01_01, 2200_12_31))
    coded = 1900_01 <= low <= high <= 2200_53 and np.nanmax(values % 100) <= 53
    coded &= bool(form or re.search(f"{_WEEK}|month", name) or high // 100 > low // 100)
    if form == "number" or not whole or not (coded or any(a <= low <= high <= b for a, b in spans)):
        return cells.numbers(column, request)
    text = pd.Series(values, column.index, name=column.name).astype("Int64").astype(TEXT).fillna("")
    if coded and not (form or re.search(f"{_WEEK}|month", name) or np.nanmax(values % 100) > 12):
        fail(
            column,
            [True],
            "may be a month or a week. Pass date_format='%Y%m' or date_format='iso-week'.",
        )
    return text.str.replace(r"^(\d{4})(\d\d)$", r"\1-\2", regex=True)


def weeks(column: pd.Series, request: Request) -> pd.DatetimeIndex:
    """The first day of weeks such as 2020-W01: ISO's from Monday, or the CDC's from Sunday."""
    form = request.date_format or ""
    cdc = (
        "cdc" in form
        or "%U" in form
        or bool(not form and re.search(_CDC, str(column.name).lower()))
    )
    year, week = (
        pd.to_numeric(column.str.extract(r"(\d{4})\D*(\d\d?)$")[i]).to_numpy(float, na_value=np.nan)
        for i in (0, 1)
    )

    def first(year: np.ndarray) -> pd.DatetimeIndex:
        fourth = pd.DatetimeIndex(pd.to_datetime({"year": year, "month": 1, "day": 4}))
        return fourth - pd.to_timedelta((fourth.day_of_week + cdc) % 7, "D")

    dates, other = first(year) + pd.to_timedelta(7 * (week - 1), "D"), "iso" if cdc else "cdc"
    if (bad := (dates >= first(year + 1)) | (week == 0)).any():
        fail(
            column, bad, f"is no week of that year. Correct it, or pass date_format='{other}-week'."
        )
    kind = "CDC weeks, from Sunday" if cdc else "ISO weeks, from Monday"
    request.notes.append(
        f"Read {column.name!r} as {kind}. If not, pass date_format='{other}-week'."
    )
    return dates


def _from_text(column: pd.Series, request: Request) -> tuple[pd.DatetimeIndex, np.ndarray]:
    """The dates, and whether each is in UTC. The others are by the local clock."""
    form, head = request.date_format or "", column.head(_PIECE)
    pairs = head[matches(head, r"\d{4}[-/ ]\d\d?")]
    if not form and len(pairs) > len(head) / 2:
        year, part = (pairs.str.slice(*cut).astype(int) for cut in ((0, 4), (5,)))
        if pairs.nunique() > 1 and ((year + 1) % 100 == part).all():
            fail(column, [True], "looks like a fiscal year. Write the date on which it starts.")
        weekly = (part > 12).sum() > 1 or re.search(_WEEK, str(column.name).lower())
    else:
        weekly = not form and matches(head, r"(?i)\d{4}[- ]?(?:w|kw)\d\d?").mean() > 0.5
    if (
        weekly
        or form.endswith("-week")
        or (re.search("%[VWU]", form) and not re.search("%[uwaA]", form))
    ):
        return weeks(column, request), np.zeros(len(column), bool)
    text = column if form else _to_iso(_with_offsets(column, request), request)
    parts = (text.iloc[i : i + _PIECE] for i in range(0, len(text), _PIECE))
    dates = pd.DatetimeIndex(pd.concat(_parse(part, form) for part in parts)).tz_convert(None)
    if "%y" in form:  # a year in the future belongs to the last century
        dates = dates.where(
            dates.year <= datetime.date.today().year + 1, dates - pd.DateOffset(years=100)
        )
    zoned = np.full(len(text), True) if "%z" in form else text.str.contains(_OFFSET).to_numpy(bool)
    return dates, zoned


def _with_offsets(column: pd.Series, request: Request) -> pd.Series:
    """Offsets in place of zones' abbreviations. With a time zone given, unknown ones just go."""
    lettered = column[column.str.endswith("T").to_numpy(bool)]
    for name in lettered.str.extract(r"[\dM] ?([A-Z]{2,3}T)$")[0].dropna().unique():
        if name not in (*_ZONES, "GMT") and request.timezone is None:
            fail(column, column.str.endswith(name), "names a zone that is unclear. Pass timezone=.")
        offset = f"{_ZONES[name]:+03}:00" if name in _ZONES else " GMT" * (name == "GMT")
        column = column.str.replace(rf"([\dM]) ?{name}$", rf"\1{offset}", regex=True)
    return column


def _parse(text: pd.Series, form: str) -> pd.Series:
    options = {"errors": "coerce", "utc": True}
    dates = pd.to_datetime(text, format=form or "ISO8601", **options).dt.as_unit("us")
    if not form and dates.isna().any():
        # Month names and the like. Without a full year, a parser would guess.
        rest = text[unread := (dates.isna() & text.str.contains(r"\d{4}")).to_numpy(bool)]
        # Second 60 and hour 24 stand for the next instant.
        leap = rest.str.contains(r"\d:\d\d:60|[ T]24:00").to_numpy(bool)
        rest = rest.str.replace(r"(\d:\d\d):60", r"\1:59", regex=True)
        rest = rest.str.replace(r"[ T]24:00(:00)?", " 23:59:59", regex=True)
        # The parser would read GMT+0200 the POSIX way, as two hours behind.
        rest = rest.str.replace(r"(?:GMT|UTC)([+-]\d+)(?: \(.*\))?", r" \1", regex=True)
        rest = rest.str.replace(r"(?i)^(\d{4})[- ]q(\d)$", r"\1Q\2", regex=True)
        found = pd.to_datetime(rest, format="mixed", **options) + pd.to_timedelta(1 * leap, "s")
        dates[unread] = found.dt.as_unit("us").array
    return dates.mask(((text.str.len() < 4) | text.isin(["today", "now"])).to_numpy(bool))


def _to_iso(column: pd.Series, request: Request) -> pd.Series:
    """Rewrite 31/12/2020 and 12/31/2020 as 2020-12-31, in one order for the whole column."""
    other = column[~column.str.match(r"\d{4}-").to_numpy(bool)]  # far quicker than the search
    ordered = other[
        other.str.contains(r"(?:^|[\s,])\d{1,2}[-./] ?\d{1,2}[-./] ?\d{4}").to_numpy(bool)
    ]
    if ordered.empty:
        return column
    first, second = (
        ordered.str.replace(_ORDERED, p, regex=True).astype(int) for p in (r"\2", r"\3")
    )
    day_first = request.day_first
    if day_first is None:
        if not ((first > 12).any() or (second > 12).any()) and (first != second).any():
            fail(
                ordered,
                first != second,
                "could be day or month first. Pass day_first=True or day_first=False.",
            )
        day_first = (first > 12).sum() >= (second > 12).sum()
    if (bad := (second if day_first else first) > 12).any():
        order = "day" if day_first else "month"
        fail(ordered, bad, f"is not {order} first. Correct it, or pass day_first={not day_first}.")
    return column.str.replace(
        _ORDERED, r"\1\4-\3-\2\5" if day_first else r"\1\4-\2-\3\5", regex=True
    )


def _localised(
    column: pd.Series, dates: pd.DatetimeIndex, zoned: Any, request: Request, repeats: Any
) -> Any:
    zone, known = request.timezone, dates.notna()
    if zone is None:
        if zoned.any() and not zoned[known].all():
            fail(column, known & ~zoned, "has no UTC offset, unlike other rows. Pass timezone=.")
        return dates.to_numpy()
    utc = dates.tz_localize("UTC").tz_convert(zone)
    if zoned[known].all():
        return utc
    # The autumn change repeats an hour. The rows' order shows which of the two each belongs to.
    twice = dates.tz_localize(zone, "NaT", nonexistent="shift_forward").isna() & known & ~zoned
    order = slice(None, None, -1 if dates[known][0] > dates[known][-1] else 1)
    own, summer = pd.Series(dates[twice])[order], np.ones(len(dates), bool)
    if repeats is not None:
        keys = pd.DataFrame(
            {i: np.asarray(c)[twice][order] for i, c in enumerate([dates, *repeats])}
        )
        summer[twice] = ~keys.duplicated().to_numpy()[order]
    elif twice.any() and dates[known & ~twice][order].is_monotonic_increasing:
        turned = (own.diff() < pd.Timedelta(0)).groupby(own.dt.date).cummax()
        summer[twice] = ~turned.to_numpy(bool)[order]
    skipped = dates.tz_localize(zone, summer, nonexistent="NaT").isna() & known & ~zoned
    skipped &= dates != dates.normalize()  # a date whose midnight was skipped still occurred
    request.unreadable(column, skipped, f"never occurred in {zone}. Check timezone=.")
    local = dates.tz_localize(zone, summer, nonexistent="shift_forward")
    return local.where(~zoned, utc).where(~skipped)
