"""Read a column as numbers. What is unclear is an error that names its row."""

from typing import Any

import numpy as np
import pandas as pd

from gpcox.reading.request import Request, fail

TEXT = "string[pyarrow]"
MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a")
_NUMBER = "[-\u2212+]?(?:\\d{1,3}(?:[ ,.'\u00a0\u202f]\\d{3})+|\\d*)(?:[.,]\\d*)?(?:[eE][-+]?\\d+)?"


def is_text(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.StringDtype)


def plain(column: pd.Series) -> pd.Series:
    """As text, numbers or dates, whatever its type in the source."""
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if column.dtype.kind in "fiubM":
        return column
    kind = pd.api.types.infer_dtype(column)
    if kind in ("decimal", "floating", "integer", "mixed-integer-float"):
        return column.astype(float)
    return column.astype(TEXT).fillna("")


def blank(column: pd.Series) -> np.ndarray:
    return (column.str.lower().isin(MISSING) if is_text(column) else column.isna()).to_numpy(bool)


def matches(column: pd.Series, pattern: str) -> np.ndarray:
    return column.str.fullmatch(pattern).to_numpy(bool)


def parsed(column: pd.Series, request: Request, whole: bool = False) -> np.ndarray:
    """Floats, with NaN for what is none. `whole` is for counts."""
    text: Any = column
    if is_text(column):
        text = column.where(matches(column, _NUMBER), "").str.replace("\u2212", "-")
        text = text.str.replace("[ '\u00a0\u202f]", "", regex=True)
        mark = request.decimal or _decimal_mark(text, request, whole)
        group = "." if mark == "," else ","
        grouped = matches(text, rf"[-+]?\d{{1,3}}(?:[{group}]\d{{3}})+(?:[{mark}]\d*)?")
        if (stray := text.str.contains(group, regex=False).to_numpy(bool) & ~grouped).any():
            fail(
                column,
                stray,
                f"does not suit the decimal mark {mark!r}. Correct it, or pass decimal=.",
            )
        text = text.str.replace(group, "").str.replace(mark, ".")
    values = pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def numbers(column: pd.Series, request: Request) -> np.ndarray:
    """With NaN for the rows that are to be left out."""
    values = parsed(column, request)
    request.unreadable(column, np.isnan(values), "is not a number. Correct the cell.")
    return values


def _decimal_mark(text: pd.Series, request: Request, whole: bool) -> str:
    unclear = matches(text, r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
    comma, point = (matches(text, rf"[^{m}]*[{m}]\d*(?:[eE].*)?") & ~unclear for m in ",.")
    if comma.any() or point.any():
        return "," if comma.sum() > point.sum() else "."
    if not text.str.contains(",", regex=False).any():
        repeated = text.str.contains(r"\.\d{3}\.").any()
        if whole and unclear.any() and not repeated:
            fail(text, unclear, "may have a decimal point or a thousands mark. Pass decimal=.")
        return "," if repeated else "."
    if whole or not unclear.any():
        return "."
    if request.delimiter != ";":
        fail(text, unclear, "may have a decimal comma or a thousands mark. Pass decimal=.")
    return ","


def looks_numeric(column: pd.Series) -> bool:
    if not is_text(column):
        return column.dtype.kind in "fiu"
    sample = column.head(5000)
    sample = sample[~blank(sample)]
    return bool(len(sample)) and matches(sample, _NUMBER).mean() > 0.5


def looks_dated(column: pd.Series) -> bool:
    if not is_text(column):
        return column.dtype.kind == "M"
    sample = column.head(5000)
    sample = sample[~blank(sample)].head(30)
    if not len(sample) or looks_numeric(column):
        return False
    forms = r"(?i)\d{4}[-/]\d\d|\d{4}[- ]?[wq]\d|\d{8}T\d|\d+[-./]\w+[-./] ?\d|[a-z]{3}.*\b\d{4}\b"
    named = sample.str.contains(r"(?i)jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|^\W*\d")
    return bool((sample.str.contains(forms) & named).mean() > 0.5)
