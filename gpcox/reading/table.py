"""Any source as one pandas table, whose rows are numbered as a spreadsheet shows them."""

from __future__ import annotations

import csv
import gzip
import itertools
import os
import re
import tempfile
import zlib
from pathlib import Path
from typing import Any

import pandas as pd

from gpcox.data import gis
from gpcox.data.axes import unmasked
from gpcox.data.labels import plural
from gpcox.reading.cells import TEXT, looks_dated
from gpcox.reading.request import Request, listed

_SAMPLE, _CHUNK = 300, 2_000_000  # lines that show the dialect, and cells that are parsed at once
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_WORDS = (
    "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)[a-z]*"
    "|utc|gmt|[a-z]{1,2}[sde]t|[ap]m|st|nd|rd|th|[tzewq]"
)
_VALUE = re.compile(rf"(?=.*\d)(?![tzewq]\d+$)<?([-\u2212+\d\s.,:/']|{_WORDS})+", re.IGNORECASE)
_FOOTER = re.compile(
    r"(grand |sub)?(totals?|sum|summe|(ins)?gesamt|sources?|notes?)\b|all$|[*©]", re.IGNORECASE
)


def key(name: Any) -> str:
    return " ".join(re.sub(r"[_-]", " ", str(name)).casefold().lstrip("#").split())


def find(table: pd.DataFrame, name: str) -> pd.Series:
    """A column, in any letter case."""
    names = list(table.columns)
    exact = [i for i, own in enumerate(names) if own == name]
    found = exact or [i for i, own in enumerate(names) if key(own) == key(name)]
    if len(found) != 1:
        problem = "several columns" if found else "no column"
        raise ValueError(f"The table has {problem} {name!r}. Its columns are {names!r:.400}.")
    return table.iloc[:, found[0]]


def load(source: Any, request: Request) -> pd.DataFrame:
    if isinstance(source, str | os.PathLike):
        table = _file(Path(source), request)
    elif isinstance(frame := unmasked(source), pd.DataFrame | dict):
        table = pd.DataFrame(frame)
        if table.index.name is not None or isinstance(
            table.index, pd.DatetimeIndex | pd.PeriodIndex | pd.MultiIndex
        ):
            table = table.reset_index()
        table = table.reset_index(drop=True)
        table = table.rename(columns={getattr(source, "active_geometry_name", None): "geometry"})
        table.attrs["crs"] = gis.crs_of(source)
    else:
        raise TypeError(f"A {type(source).__name__} is no table. Give a path or a data frame.")
    if table.empty:
        raise ValueError("The table has no rows of data.")
    return table


def _file(path: Path, request: Request) -> pd.DataFrame:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if suffix in (".parquet", ".pq", *gis.VECTORS):
        table = gis.vectors(path) if suffix in gis.VECTORS else pd.read_parquet(path)
        table = table if isinstance(table.index, pd.RangeIndex) else table.reset_index()
        return table.set_axis(range(1, len(table) + 1))
    if suffix in _WORKBOOKS:
        return _tidied(_workbook(path, request), request)
    try:
        return _tidied(_delimited(path, request), request)
    except UnicodeError:
        raise ValueError(
            f"{path.name} is not text in {request.encoding.removesuffix('-sig')}. "
            "Save it as CSV in "
            "UTF-8, or pass encoding='cp1252' or whichever it has."
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path.name} is cut short or damaged: {error}") from None


def _workbook(path: Path, request: Request) -> pd.DataFrame:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_path(path)
        for name in [request.sheet] if request.sheet else book.sheet_names:
            rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
            if any(not isinstance(cell, str) or _VALUE.fullmatch(cell) for r in rows for cell in r):
                break  # past any cover sheet of words alone
    except CalamineError as error:
        raise ValueError(
            f"{path.name} is no readable workbook, or lacks that sheet: {error}"
        ) from None
    if request.sheet is None and book.sheet_names[1:]:
        request.notes.append(
            f"Read the sheet {name!r} of {book.sheet_names}. For another, pass sheet=."
        )

    def text(cell: Any) -> str:
        # Four decimals cannot pass for thousands, whatever the workbook's locale.
        whole = isinstance(cell, float) and cell.is_integer()
        return (
            str(int(cell))
            if whole
            else re.sub(r"^(-?\d+\.\d{3})$", r"\g<1>0", repr(cell))
            if isinstance(cell, float)
            else str(cell).strip()
        )

    cells = pd.DataFrame(
        [list(map(text, row)) for row in rows], range(1, len(rows) + 1), dtype=TEXT
    )
    return _headed(cells, request)


def _dialect(lines: list[str]) -> tuple[str, bool]:
    """The delimiter, and whether cells are quoted, by the rows least likely to be notes."""
    import duckdb

    rows = [line for line in lines if re.search(r"\d", line) and not line.startswith("# ")]
    body = "".join(line.rstrip("\n") + "\n" for line in rows[len(rows) // 3 :])
    if not body:
        raise ValueError("The file holds no table of dates or numbers. Save it as CSV or Parquet.")
    if 2 * len(re.findall(r"(?m)^.*[;\t|]", body)) > body.count("\n"):
        body = re.sub(r"(?<=\d),(?=\d)", ".", body)  # the sniffer would split at decimal commas
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as connection:
        (sample := Path(folder, "sample.csv")).write_text(body, "utf-8")
        lenient = "comment='', null_padding=true, strict_mode=false"
        query = f"select Delimiter, Quote from sniff_csv(?, {lenient})"
        try:
            ((delimiter, quote),) = connection.execute(query, [str(sample)]).fetchall()
        except duckdb.Error:
            raise ValueError("The file's rows have no common form. Save it as CSV again.") from None
    return delimiter, quote == '"' or delimiter != "\t"


def _delimited(path: Path, request: Request, delimiter: str | None = None) -> pd.DataFrame:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding=request.encoding) as stream:
        lines = list(itertools.islice(stream, _SAMPLE))
        delimiter, quoted = (delimiter, True) if delimiter else _dialect(lines)
        request.delimiter, width = delimiter, max(line.count(delimiter) for line in lines) + 1
        stream.seek(0)
        options = {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
        quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        try:
            chunks = pd.read_csv(
                stream,
                sep=delimiter,
                names=range(width),
                dtype=TEXT,
                quoting=quoting,
                chunksize=_CHUNK // width,
                **options,
            )
            cells = pd.concat(
                chunk.apply(lambda own: own.fillna("").str.strip()) for chunk in chunks
            )
        except pd.errors.ParserError as error:
            raise ValueError(
                f"{path.name} has a row of too many cells, or an open quote: {error}"
            ) from None
    cells.index += 1
    for _, column in cells.items() if width > 1 else ():
        broken = column[column.str.contains("\n", regex=False)]
        if (
            lost := broken.str.count(re.escape(delimiter)) >= (width - 1) * broken.str.count("\n")
        ).any():
            raise ValueError(f"A stray quote in row {lost.idxmax()} joins several rows. Remove it.")
    table = _headed(cells, request)
    # One name above rows that split in two is a column of decimal commas.
    lone = (
        table.attrs["nameless"]
        and table.index[0] > 1
        and cells.iloc[: table.index[0] - 1].ne("").any(axis=None)
    )
    return (
        _delimited(path, request, "\x1f")
        if lone and delimiter == "," and table.shape[1] == 2
        else table
    )


def _headed(cells: pd.DataFrame, request: Request) -> pd.DataFrame:
    """The header holds the names asked for, or else is a full row of words above values."""
    rows = {
        i: row for i, row in zip(cells.index, cells.head(_SAMPLE).to_numpy().tolist()) if any(row)
    }
    wanted = {key(n) for own in (request.time, request.x, request.count) for n in listed(own)}
    valued = [
        i for i, row in rows.items() if any(map(_VALUE.fullmatch, row)) and row[0][:2] != "# "
    ]
    if not valued:  # no row holds a number or a date
        raise ValueError("The file holds no table of dates or numbers. Save it as CSV or Parquet.")
    # Rows that may be the header: with the names asked for, with dates, or words above values.
    usual = sorted(sum(map(bool, rows[i])) for i in valued)[len(valued) // 2]
    full = [i for i, row in rows.items() if sum(map(bool, row)) >= max(usual - 1, min(usual, 2))]
    named = [i for i, row in rows.items() if wanted and wanted <= set(map(key, row))]
    wide = [i for i in full[:1] if usual > 3 and dated_names(rows[i]).sum() > usual / 2 + 1]
    wordy = [
        i
        for i, after in itertools.pairwise(rows)
        if i in full and i not in valued and after in valued
    ]
    if wordy and (above := [i for i in full if i == wordy[0] - 1 and i not in valued]):
        units = all(len(cell) < 12 or "y" * 2 in cell.lower() for cell in rows[wordy[0]])
        wordy = above if units and usual > 1 and sum(map(bool, rows[above[0]])) >= usual else wordy
    header = (named or wide or wordy or [None])[0]
    start = valued[0] - 1 if header is None else header
    names = [f"column{i + 1}" for i in range(cells.shape[1])] if header is None else rows[header]
    table = cells.loc[start + 1 :].set_axis([name.strip('"') for name in names], axis=1)
    table.attrs = {
        "nameless": header is None,
        "titles": sum(i < start + (header is None) for i in rows),
    }
    return table


def dated_names(names: Any) -> Any:
    """Which of a header's names are dates or years, as in a wide table."""
    names = pd.Series(list(map(str, names)), dtype=TEXT)
    years = names.str.fullmatch(r"(18|19|20)\d\d(-?W\d\d)?").to_numpy(bool)
    return (
        years
        if years.sum() > 2
        else names.str.match(r"\d+[-./]\w+|[A-Za-z]{3,9}[- ]\d{4}$").to_numpy(bool)
        & looks_dated(names)
    )


def _tidied(table: pd.DataFrame, request: Request) -> pd.DataFrame:
    """Without blank rows, comments, a row of units, and footers."""
    if titles := table.attrs["titles"]:
        request.notes.append(f"Skipped {plural(titles, 'line')} above the header.")
    filled = table.ne("").to_numpy(bool)
    comment = table.iloc[:, 0].str.startswith("#").to_numpy(bool) & ~filled[:, 1:].any(axis=1)
    kept = filled.any(axis=1) & ~comment
    table, filled = (table, filled) if kept.all() else (table[kept], filled[kept])
    first, last, several = (
        0,
        len(table),
        (filled[:_SAMPLE].sum(axis=1) > 1).mean() > 0.5 if len(table) else False,
    )
    if several and not any(map(_VALUE.fullmatch, table.iloc[0])):
        request.notes.append(f"Skipped row {table.index[0]} as a row of units.")
        first = 1
    while last > first + 1:
        cells = list(filter(None, table.iloc[last - 1]))
        remark = several and len(cells) == 1 and " " in cells[0] and not _VALUE.fullmatch(cells[0])
        dated = any(re.search(r"\d[-./]\d+[-./]\d", cell) for cell in cells[1:])
        if not (
            remark
            or (_FOOTER.match(cells[0]) and not dated and (table.iloc[:, 0] == cells[0]).sum() < 2)
        ):
            break
        last -= 1
        request.notes.append(f"Skipped row {table.index[last]}, {cells[0]!r:.40}, as a footer.")
    table, filled = table.iloc[first:last], filled[first:last]
    width = max((i + 1 for i, name in enumerate(table.columns) if name), default=0)
    if (extra := filled[:, width:].any(axis=1)).any():
        raise ValueError(
            f"Row {table.index[extra.argmax()]} has more cells than the header's {width}. "
            f"Put quotes round any cell that holds a {request.delimiter!r}."
        )
    return table.iloc[:, :width]
