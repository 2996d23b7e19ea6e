"""Read a column of text as numbers or dates. What is unclear is an error that names its row."""

import dataclasses
from typing import Any, NoReturn

import numpy as np
import pandas as pd

_MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a")
_ORDERED = r"^(.*[\s,])?(\d{1,2})[-./] ?(\d{1,2})[-./] ?(\d{4})(.*)$"
_OFFSET = r"(?i):\d\d(?:[.,]\d+)?(?: ?[ap]m)? ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?)(?:$|[ +-])"


@dataclasses.dataclass(frozen=True)
class Style:
    """What the user's flags, or else the file's delimiter, say about the way cells are written."""

    delimiter: str = ","
    decimal: str | None = None
    day_first: bool | None = None
    date_format: str | None = None
    timezone: str | None = None


def fail(column: pd.Series, bad: Any, problem: str) -> NoReturn:
    row = column.index[np.argmax(bad)]
    value = "" if pd.isna(column[row]) else str(column[row])
    raise ValueError(f"Row {row}, column {column.name!r}: {value!r:.60} {problem}")


def _is_text(column: pd.Series) -> bool:
    return pd.api.types.is_string_dtype(column)


def numbers(
    column: pd.Series, style: Style, whole: bool = False, optional: bool = False
) -> np.ndarray:
    """Floats, with NaN for empty cells if they are `optional`. `whole` is for counts."""
    text, empty = column, column.isna()
    if _is_text(column):
        empty |= column.str.lower().isin(_MISSING)
        text = column.str.replace("\u2212", "-").str.replace(
            "(\\d)[ '\u00a0\u202f](\\d{3})", r"\1\2", regex=True
        )
        mark = style.decimal or _decimal_mark(text, style, whole)
        group = "." if mark == "," else ","
        grouped = text.str.fullmatch(rf"[-+]?\d{{1,3}}(?:[{group}]\d{{3}})+(?:[{mark}]\d*)?")
        if (stray := text.str.contains(group, regex=False) & ~grouped).any():
            fail(
                column,
                stray,
                f"does not suit the decimal mark {mark!r}. Correct it, or pass --decimal.",
            )
        text = text.str.replace(group, "").str.replace(mark, ".")
    values = pd.to_numeric(text.mask(empty), errors="coerce").to_numpy(float, na_value=np.nan)
    if (bad := ~np.isfinite(values) & ~(empty.to_numpy() & optional)).any():
        fail(column, bad, "is not a number. Correct the cell, or remove the row.")
    if whole and (bad := (values < 0) | (values % 1 > 0)).any():
        fail(column, bad, "is not a count. Counts are whole numbers from 0 up.")
    return values


def _decimal_mark(text: pd.Series, style: Style, whole: bool) -> str:
    unclear = text.str.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
    comma, point = (text.str.fullmatch(rf"[^{m}]*[{m}]\d*(?:[eE].*)?") & ~unclear for m in ",.")
    if comma.any() or point.any():
        return "," if comma.sum() > point.sum() else "."
    if not text.str.contains(",", regex=False).any():
        repeated = text.str.contains(r"\.\d{3}\.").any()
        if whole and style.delimiter == ";" and unclear.any() and not repeated:
            fail(text, unclear, "may have a decimal point or a thousands mark. Pass --decimal.")
        return "," if repeated else "."
    if whole or not unclear.any():
        return "."
    if style.delimiter != ";":
        fail(text, unclear, "may have a decimal comma or a thousands mark. Pass --decimal.")
    return ","


def looks_numeric(column: pd.Series) -> bool:
    if not _is_text(column):
        return pd.api.types.is_numeric_dtype(column)
    pattern = "[-\u2212+]?" + r"(?:\d{1,3}(?:[ ,.']\d{3})+|\d*)(?:[.,]\d*)?(?:[eE][-+]?\d+)?"
    sample = column[column != ""].head(500)
    return bool(len(sample)) and sample.str.fullmatch(pattern).mean() > 0.5


def looks_dated(column: pd.Series) -> bool:
    if not _is_text(column):
        return column.dtype.kind == "M" or pd.api.types.infer_dtype(column) in ("date", "datetime")
    sample = column[column != ""].head(30)
    if not len(sample) or looks_numeric(column):
        return False
    parsed = pd.to_datetime(sample, format="mixed", errors="coerce", utc=True)
    return bool((parsed.notna() & sample.str.contains(r"\d{4}|\d+[-./]\w+[-./]\d")).mean() > 0.5)


def times(column: pd.Series, style: Style) -> Any:
    """Dates, or numbers if that is what the column holds. Plain years count as dates."""
    if style.date_format is None and looks_numeric(column):
        values = numbers(column, style)
        coded = not (values % 1).any() and 1900_01 <= values.min() <= values.max() <= 2200_53
        if coded and np.ptp(values // 100) and (values % 100).max() <= 53:
            fail(column, [True], "looks like a year and a month or week. Pass --date-format.")
        spans = ((1000, 2200), (1000_01_01, 2200_12_31))
        if (values % 1).any() or not any(a <= values.min() <= values.max() <= b for a, b in spans):
            return values
        column = pd.Series(values.astype(int), column.index, name=column.name).astype(str)
    if not _is_text(column):
        if column.isna().any():
            fail(column, column.isna(), "is empty. Fill in the time, or remove the row.")
        dates = pd.DatetimeIndex(column)
        if dates.tz is not None:
            return dates.tz_convert(style.timezone or dates.tz)
        return _localise(column, dates, np.zeros(len(column), bool), style)
    if style.date_format is None and _spans_two_years(column):
        fail(column, [True], "looks like a fiscal year. Write the date on which it starts.")
    text = column if style.date_format else _to_iso(column, style)
    parts = (text.iloc[i : i + 500_000] for i in range(0, len(text), 500_000))
    dates = pd.DatetimeIndex(pd.concat(_parse(part, style) for part in parts))
    if dates.hasnans:
        advice = "Correct the cell, or describe the dates with --date-format, as in '%d/%m/%y'."
        fail(
            column,
            dates.isna(),
            f"is not a date with a full year and, if any, a numeric UTC offset. {advice}",
        )
    return _localise(column, dates.tz_convert(None), column.str.contains(_OFFSET).to_numpy(), style)


def _spans_two_years(column: pd.Series) -> bool:
    """Whether a column is all like 2001-02 and 2002-03, which would pass for months."""
    if not column.head(1).str.fullmatch(r"\d{4}[-/]\d\d").all():
        return False
    labels = column.unique()
    return len(labels) > 1 and all(
        label[:4].isdigit() and label[5:] == f"{(int(label[:4]) + 1) % 100:02}" for label in labels
    )


def _parse(text: pd.Series, style: Style) -> pd.Series:
    options = {"errors": "coerce", "utc": True}
    dates = pd.to_datetime(text, format=style.date_format or "ISO8601", **options).dt.as_unit("us")
    if style.date_format is None and dates.isna().any():
        # Month names and the like. Without a full year, a parser would guess.
        rest = text[dates.isna() & text.str.contains(r"\d{4}")]
        # The parser would read GMT+0200 the POSIX way, as two hours behind.
        rest = rest.str.replace(r"(?:GMT|UTC)([+-]\d+)(?: \(.*\))?", r" \1", regex=True)
        dates[rest.index] = pd.to_datetime(rest, format="mixed", **options).dt.as_unit("us")
    return dates.mask(text.str.len() < 4).mask(text.isin(["today", "now"]))


def _to_iso(column: pd.Series, style: Style) -> pd.Series:
    """Rewrite 31/12/2020 and 12/31/2020 as 2020-12-31, in one order for the whole column."""
    ordered = column.str.contains(r"(?:^|[\s,])\d{1,2}[-./] ?\d{1,2}[-./] ?\d{4}")
    if not ordered.any():
        return column
    first, second = (
        column[ordered].str.replace(_ORDERED, part, regex=True).astype(int)
        for part in (r"\2", r"\3")
    )
    day_first = style.day_first
    if day_first is None:
        if not ((first > 12).any() or (second > 12).any()) and (first != second).any():
            fail(
                column[ordered],
                first != second,
                "could be day or month first. Pass --day-first or --month-first.",
            )
        day_first = (first > 12).sum() >= (second > 12).sum()
    if (bad := (second if day_first else first) > 12).any():
        order = "day" if day_first else "month"
        fail(
            column[ordered],
            bad,
            f"is not {order} first. Correct it, or see --day-first and --month-first.",
        )
    iso = r"\1\4-\3-\2\5" if day_first else r"\1\4-\2-\3\5"
    return column.str.replace(_ORDERED, iso, regex=True)


def _localise(column: pd.Series, dates: pd.DatetimeIndex, zoned: np.ndarray, style: Style) -> Any:
    """`dates` are UTC where `zoned`, and elsewhere local clock times."""
    if style.timezone is None:
        if zoned.any() and not zoned.all():
            fail(
                column,
                ~zoned,
                "has no UTC offset, unlike other rows. Name its zone with --timezone.",
            )
        return dates.to_numpy()
    # The hour that the autumn change repeats is read as its first occurrence.
    local = dates.tz_localize(style.timezone, np.ones(len(dates), bool), nonexistent="NaT")
    if (bad := local.isna() & ~zoned).any():
        fail(column, bad, f"never occurred in {style.timezone}. Check --timezone.")
    return local.where(~zoned, dates.tz_localize("UTC").tz_convert(style.timezone))
