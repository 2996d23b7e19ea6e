"""Find the table in a file as people save it, and hand over its columns as text."""

from __future__ import annotations

import csv
import gzip
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

SAMPLE = 300  # lines looked at to find the header and the delimiter
_DELIMITERS = "\t;|,"
_NONE = "\x1f"  # as a delimiter, for a file of one column
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_WEEKDAY = r"(mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_WORDS = rf"{_MONTH}|{_WEEKDAY}|utc|gmt|[a-z]{1, 2}[sde]t|[ap]m|st|nd|rd|th|[tze]"
_VALUE = re.compile(rf"(?=.*\d)(?![tze]\d)([-\u2212+\d\s.,:/']|{_WORDS})+", re.IGNORECASE)


def _key(name: Any) -> str:
    return " ".join(str(name).casefold().lstrip("#").split())


class Table:
    """A CSV, TSV, gzip or Parquet file. Rows are numbered as a spreadsheet shows them."""

    def __init__(self, path: Path, wanted: Sequence[str] = (), encoding: str = "utf-8-sig") -> None:
        self.path, self.encoding, self.delimiter = path, encoding, ""
        self.notes: list[str] = []
        if path.suffix.lower() in (".parquet", ".pq"):
            import pyarrow.parquet as pq

            file = pq.ParquetFile(path)
            self.names = file.schema_arrow.names
            first = next(file.iter_batches(SAMPLE), file.schema_arrow.empty_table())
            self.sample = first.to_pandas(ignore_metadata=True).set_axis(
                range(len(self.names)), axis=1
            )
            return
        with self._open() as stream:
            lines = list(itertools.islice(stream, SAMPLE))
        self.delimiter, self._start, self.names = _layout(lines, [_key(name) for name in wanted])
        above = sum(
            bool(line.strip(_DELIMITERS + " \n")) for line in lines[: max(self._start - 1, 0)]
        )
        if above:
            self.notes.append(f"Skipped {above} title or comment line(s) above the header.")
        self.sample = next(self._chunks(SAMPLE))

    def _open(self) -> Any:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        return opener(self.path, "rt", encoding=self.encoding)

    def _chunks(self, size: int) -> Any:
        width = len(self.names)
        with self._open() as stream:
            for _ in range(self._start):
                stream.readline()
            # A spare column shows up rows that have more cells than the header.
            options = {
                "dtype": str,
                "na_filter": False,
                "skip_blank_lines": False,
                "skipinitialspace": True,
            }
            for chunk in pd.read_csv(
                stream, sep=self.delimiter, names=range(width + 1), chunksize=size, **options
            ):
                if not isinstance(chunk.index, pd.RangeIndex):
                    raise ValueError(
                        f"Row {self._start + 1} has more cells than the header has names."
                    )
                chunk.index += self._start + 1
                chunk = chunk.apply(lambda column: column.str.strip())
                comment = chunk[0].str.startswith("#") & (chunk.iloc[:, 1:] == "").all(axis=1)
                chunk = chunk[(chunk != "").any(axis=1) & ~comment]
                if (extra := chunk.pop(width) != "").any():
                    raise ValueError(
                        f"Row {extra.idxmax()} has more cells than the header's {width}. "
                        f"Put quotes round any cell that holds a {self.delimiter!r}."
                    )
                yield chunk

    def find(self, name: str) -> int:
        """The position of a column, in any letter case."""
        exact = [i for i, own in enumerate(self.names) if own == name]
        found = exact or [i for i, own in enumerate(self.names) if _key(own) == _key(name)]
        if len(found) != 1:
            problem = "several columns" if found else "no column"
            raise ValueError(
                f"{self.path.name} has {problem} {name!r}. Its columns are {self.names}."
            )
        return found[0]

    def read(self, names: Sequence[str]) -> dict[str, pd.Series]:
        """The named columns, indexed by row number."""
        places = {name: self.find(name) for name in names}
        used = sorted(set(places.values()))
        if self.delimiter:
            table = pd.concat(chunk[used] for chunk in self._chunks(2_000_000 // len(self.names)))
        else:
            import pyarrow.parquet as pq

            table = pq.read_table(self.path, columns=[self.names[i] for i in used])
            table = table.to_pandas(ignore_metadata=True).set_axis(used, axis=1)
            table.index += 1
        if table.empty:
            raise ValueError(f"{self.path.name} has no rows of data.")
        return {name: table[place].rename(self.names[place]) for name, place in places.items()}


def _layout(lines: list[str], wanted: list[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the number of lines before the data, and the column names."""
    choices: list[Any] = []
    for delimiter in _DELIMITERS + _NONE:
        rows = [[cell.strip() for cell in _split(line, delimiter)] for line in lines]
        filled = [i for i, row in enumerate(rows) if any(row)]
        valued = [
            i for i in filled if any(map(_VALUE.fullmatch, rows[i])) and rows[i][0][:1] != "#"
        ]
        if not valued:
            continue
        width = sorted(len(rows[i]) for i in valued)[len(valued) // 2]
        most = sorted(sum(map(bool, rows[i])) for i in valued)[len(valued) // 2]
        named = [i for i in filled if wanted and set(wanted) <= set(map(_key, rows[i]))]
        # Otherwise the header is the row of words that the values follow.
        wordy = [
            i
            for i, after in itertools.pairwise(filled)
            if i not in valued
            and after in valued
            and sum(map(bool, rows[i])) >= max(most - 1, min(most, 2))
        ]
        if named or wordy:
            header = (named or wordy)[0]
            names = rows[header]
        else:
            header, names = valued[0] - 1, [f"column{i + 1}" for i in range(width)]
        fits = abs(len(names) - width) <= 1 and (min(width, len(names)) > 1 or delimiter == _NONE)
        if fits:
            # A header of fewer cells than the rows means that this delimiter cuts through values.
            cut = not (named or wordy) and valued[0] > filled[0] and delimiter != _NONE
            choices.append((not named, cut, len(choices), delimiter, header + 1, names))
    if not choices:
        raise ValueError("The file holds no table of dates or numbers. Save it as CSV or Parquet.")
    return min(choices)[3:]


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
