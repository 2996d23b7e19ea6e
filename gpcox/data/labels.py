"""The one way in for labelled and masked arrays.

An index is matched to the groups, the regions, the counts' own index, or the bins that hold its
dates. Unlabelled values go by position. Masked values become missing ones.
"""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpcox.data.axes import Axis, is_dates, unmasked
from gpcox.data.windows import slack


def plain(label: Any) -> Any:
    """A label that a file can hold: a number, text or a date."""
    if isinstance(label, np.datetime64 | datetime.date):
        import pandas as pd

        return pd.Timestamp(label)
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, str | int | float) else str(label)


def plain_labels(labels: Any) -> tuple[Any, ...]:
    return tuple(map(plain, labels))


def find(labels: Sequence[Any], wanted: Any, what: str) -> int:
    """The position of a label. Text will do for a number or a date."""

    def spelled(label: Any) -> str:
        return str(plain(label)).removesuffix(" 00:00:00")

    for form in (plain, spelled):
        if form(wanted) in (known := [form(label) for label in labels]):
            return known.index(form(wanted))
    raise ValueError(f"There is no {what} {wanted!r}. The {what}s are {list(labels)!r:.200}.")


def column(labels: Sequence[Any]) -> np.ndarray:
    """Labels as an array in which each keeps its type."""
    if labels and all(isinstance(label, datetime.date) and not label.tzinfo for label in labels):  # type: ignore[attr-defined]
        return np.array(labels, "M8[us]")
    return np.array(labels, None if len(set(map(type, labels))) == 1 else object)


def levels_of(values: Any) -> tuple[Any, ...]:
    """The distinct labels, sorted. A Categorical's include those that never occur."""
    import pandas as pd

    kinds = list(values.dtypes) if hasattr(values, "columns") else [getattr(values, "dtype", None)]
    if isinstance(kinds[0], pd.CategoricalDtype):
        return plain_labels(kinds[0].categories)
    return plain_labels(pd.factorize(as_array(values).ravel(), sort=True)[1])


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, list | tuple) and len(set(map(type, values))) > 1:
        return np.array(values, object)  # NumPy would turn the numbers among words into words
    return np.asarray(unmasked(values))


def numbers(name: str, values: np.ndarray, levels: Sequence[Any] | None = None) -> np.ndarray:
    """Floats, with NaN for what is missing. With `levels`, each value's place among them."""
    if levels is None and values.dtype.kind in "fiub":
        return values.astype(float)
    import pandas as pd

    if levels is not None:
        codes, seen = pd.factorize(values.ravel())
        known = {level: place for place, level in enumerate(levels)}
        places = [known[s] if s in known else find(levels, s, "level") for s in plain_labels(seen)]
        return np.array([*places, np.nan])[codes].reshape(values.shape)
    try:
        return np.where(pd.isna(values), np.nan, values.astype(object)).astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The {name} must be numbers: {error}.") from None


def indexes(values: Any) -> list[Any]:
    """For each axis of a pandas or xarray object, its index or None. Empty for other arrays."""
    if hasattr(values, "dims") and hasattr(values, "indexes"):
        return [values.indexes.get(dim) for dim in values.dims]
    return list(values.axes) if hasattr(values, "iloc") else []


def _counting(labels: Any) -> bool:
    """Whether labels are only 0, 1, 2, ..., as pandas numbers rows that have no names."""
    return labels is None or all(type(a) is int and a == i for i, a in enumerate(labels))


@dataclasses.dataclass(frozen=True, eq=False)
class Dimension:
    """One axis of an array of bins: the `names` of its rows, or the `cuts` between them."""

    size: int
    names: tuple[Any, ...] | None = None
    axis: Axis | None = None
    cuts: np.ndarray | None = None
    shuffled: bool = False  # whether the counts came in another order, which makes position unclear
    alias: str = ""  # "x" or "y", for an axis of a map

    def order(self, index: Any, strict: bool) -> np.ndarray | None:
        """For each row, its place in `index`, if the index labels this dimension.

        Unless `strict`, the index may reach further. If so, a bin's end may also label it.
        """
        if self.names is not None and (len(index) == self.size or index.dtype.kind not in "iu"):
            given = plain_labels(index)
            if given == self.names:
                return np.arange(self.size)
            places = {label: place for place, label in enumerate(given)}
            whole = len(places) == len(given) and not (strict and len(given) > self.size)
            if whole and len(set(self.names)) == self.size and places.keys() >= set(self.names):
                return np.array([places[name] for name in self.names])
        if self.axis is None or self.cuts is None or not self.is_coordinate(index):
            return None
        x = self.axis.encode(index)
        for nudge in (1, -1) if strict else (1,):
            rows = np.searchsorted(self.cuts, x + 4 * nudge * slack(self.cuts)) - 1
            inside = np.flatnonzero((rows >= 0) & (rows < self.size) | strict)
            if np.array_equal(np.sort(rows[inside]), np.arange(self.size)):
                return inside[np.argsort(rows[inside])]
        return None

    def is_called(self, index: Any) -> bool:
        return self.axis is not None and getattr(index, "name", None) in (
            self.axis.name,
            self.alias,
        )

    def is_coordinate(self, index: Any) -> bool:
        if self.axis is None:
            return False
        if self.axis.dated:
            text = index.inferred_type == "string"
            return index.str.match(r"\d{4}-\d\d").all() if text else is_dates(index)
        # Sorting a table leaves its rows' old numbers behind, and those are no coordinate.
        leftover = index.dtype.kind in "iu" and index.name is None and index.min() == 0
        return index.dtype.kind in "iuf" and not leftover

    def disagrees(self, index: Any) -> bool:
        """Whether an index that does not match should have."""
        if self.axis and self.is_coordinate(index) and (self.axis.dated or index.dtype.kind == "f"):
            return True
        return not _counting(self.names) and not _counting(index.tolist())

    def __str__(self) -> str:
        if self.axis is None or self.cuts is None or not (self.axis.dated or self.names is None):
            return f"{list(self.names or ())!r:.120}"
        first, last = (self.axis.show(cut) for cut in self.cuts[[0, -2]])
        return f"the {self.size} bins that start from {first} to {last}"


def align(
    name: str, values: Any, dimensions: Sequence[Dimension], strict: bool = False
) -> tuple[np.ndarray, list[Dimension]]:
    """`values` in the order of the bins, ready to broadcast, and the dimensions with its labels."""
    array, found = as_array(values), list(dimensions)
    labels, count = indexes(values) or [None] * array.ndim, len(dimensions)
    if array.ndim > count:
        return array, found
    usual = list(range(count - array.ndim, count))
    homes: list[int | None] = [None] * array.ndim
    # Real labels choose their dimension first. Row numbers stay where they stand.
    named = [index is not None and not _counting(index.tolist()) for index in labels]
    for axis in sorted(range(array.ndim), key=lambda axis: not named[axis]):
        # On a square grid the labels fit either axis, and only their name tells which is meant.
        called = [d for d, own in enumerate(dimensions) if own.is_called(labels[axis])]
        free = [d for d in [*called, usual[axis], *reversed(range(count))] if d not in homes]
        home, index, order = free[0], labels[axis], None
        for d in free if named[axis] else free[:1] if index is not None else ():
            if (order := dimensions[d].order(index, strict)) is not None:
                home, array = d, array.take(order, axis)
                index = index[order]
                break
        if order is None and index is not None and dimensions[home].disagrees(index):
            shown = [str(label).removesuffix(" 00:00:00") for label in index[:4]]
            raise ValueError(
                f"The {name} is labelled {', '.join(shown)}{', ...' * (len(index) > 4)} "
                f"({len(index)} labels), which do not match {dimensions[home]}. Give one value "
                "for each of those, or a plain array in their order."
            )
        if order is None and dimensions[home].shuffled and array.shape[axis] > 1:
            raise ValueError(
                f"The counts were put in order by their labels, but the {name} has none, so its "
                "order is unclear. Give it with the same index as the counts."
            )
        homes[axis] = home
        if index is not None and (found[home].names is None or (order is None and named[axis])):
            found[home] = dataclasses.replace(found[home], names=plain_labels(index))
        if order is not None and (np.diff(order) < 0).any():
            found[home] = dataclasses.replace(found[home], shuffled=True)
    array = array.transpose(np.argsort(np.array(homes, int)))
    return np.expand_dims(array, [d for d in range(count) if d not in homes]), found


def per_event(name: str, values: Any, points: Any, size: int) -> np.ndarray:
    """One value for each of the `points`, in their order."""
    first = next(iter(points.values())) if isinstance(points, dict) else points
    own, given = (indexes(table)[:1] or [None] for table in (first, values))
    same = own[0] is None or given[0] is None or own[0].equals(given[0])
    rows = Dimension(size, None if same else plain_labels(own[0]))
    array = as_array(values) if same else align(name, values, [rows], strict=True)[0]
    if array.shape != (size,):
        raise ValueError(f"{name} has shape {array.shape}. Give {size} labels, one per event.")
    return array


def refuse(name: str, values: np.ndarray, bad: np.ndarray, remedy: str) -> None:
    """Raise an error that names the first bad row, if there is one."""
    if bad.any():
        where = tuple(np.argwhere(bad)[0].tolist())
        row = where[0] if len(where) == 1 else where
        kind = " (negative)" if -1e30 < values[where] < 0 else ""
        value = "missing" if np.isnan(values[where]) else f"{values[where]:g}{kind}"
        raise ValueError(f"The {name} in row {row} is {value}. {remedy}")


def plural(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"
