"""What the user asked of `read`, and what became of the rows."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from gpcox.data.labels import plural


@dataclasses.dataclass
class Request:
    """The arguments of `gpcox.read`, which documents them. A remedy names them as `name=`."""

    time: Any = None
    x: str | None = None
    y: str | None = None
    count: Any = None
    exposure: Any = None
    expected: str | None = None
    covariates: Any = ()
    group: str | None = None
    marks: str | None = None
    regions: Any = None
    key: str | None = None
    window: Any = None
    region: Any = None
    crop: bool = False
    unit: str | None = None
    lonlat: bool | None = None
    crs: Any = None
    events: bool = False
    cumulative: bool | None = None
    period_end: bool | None = None
    add_rows: bool = False
    missing: str | None = None
    skip_unreadable: bool = False
    timezone: Any = None
    day_first: bool | None = None
    date_format: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    sheet: str | None = None

    def __post_init__(self) -> None:
        self.notes: list[str] = []
        self.delimiter = ""  # the file's, which hints at its decimal mark
        if self.missing not in (None, "zero", "unobserved"):
            raise ValueError(f"missing={self.missing!r} must be 'zero' or 'unobserved'.")

    def unreadable(self, column: pd.Series, bad: Any, problem: str, fate: str = "Left out") -> None:
        """Refuse the `bad` cells, or with `skip_unreadable` say what becomes of them."""
        if not (count := int(np.sum(bad))):
            return
        if not self.skip_unreadable:
            fail(
                column,
                bad,
                f"{problem} To go on without {plural(count, 'such row')}, "
                "pass skip_unreadable=True.",
            )
        first = column.index[np.argmax(bad)]
        self.notes.append(
            f"{fate} {plural(count, 'row')} with an unreadable {column.name!r}, from row {first}."
        )


def fail(column: pd.Series, bad: Any, problem: str) -> NoReturn:
    value, row = column.iloc[np.argmax(bad)], column.index[np.argmax(bad)]
    raise ValueError(
        f"Row {row}, column {column.name!r}: {'' if pd.isna(value) else str(value)!r:.60} {problem}"
    )


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
