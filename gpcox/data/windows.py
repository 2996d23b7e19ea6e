"""Where and when events were watched for, and exactly how much of that lies in each bin."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpcox.data import gis
from gpcox.data.axes import Frame

Edges = Sequence[np.ndarray]  # one increasing array per axis


def is_polygon(value: Any) -> bool:
    path = isinstance(value, os.PathLike) or (
        isinstance(value, str) and value.lower().endswith(gis.VECTORS)
    )
    return path or hasattr(value, "__geo_interface__") or isinstance(value, Mapping)


def slack(edges: np.ndarray) -> float:
    """The distance within which a point counts as lying on an edge."""
    return float(8 * np.finfo(float).eps * abs(edges).max())


def bin_index(edges: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The bin of each `x`. A bin holds its left edge, and the last holds both."""
    return np.searchsorted(edges[1:-1] - slack(edges), x, side="right")


def midpoints(edges: np.ndarray) -> np.ndarray:
    return (edges[1:] + edges[:-1]) / 2


def mesh(axes: Sequence[np.ndarray]) -> np.ndarray:
    """Every combination of the given coordinates, as an (n, d) array."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


def split(window: Any, ndim: int) -> tuple[Any, list[Any]]:
    """A user's window as its polygon and, per axis, its flat list of limits (or None)."""
    if window is None:
        return None, [None] * ndim
    entries = [window] if is_polygon(window) or ndim == 1 else list(window)
    polygon = entries[0] if is_polygon(entries[0]) else None
    if polygon is not None:
        entries = [None, None, *entries[1:]] + [None] * (ndim == 3 and len(entries) == 1)
    shapes = [np.shape(np.asarray(entry, object)) for entry in entries if entry is not None]
    if len(entries) != ndim or any(shape[-1:] != (2,) for shape in shapes):
        raise ValueError(
            f"window={window!r:.80} does not suit {ndim}-dimensional data. Give per axis a "
            "(start, end) pair or a list of pairs. A polygon stands for the first two axes."
        )
    return polygon, [None if e is None else _flatten(e) for e in entries]


def _flatten(limits: Any) -> list[Any]:
    if hasattr(limits, "to_numpy"):
        limits = limits.to_numpy()
    if np.ndim(limits[0]) == 0:
        return list(limits)
    return [limit for pair in limits for limit in _flatten(pair)]


@dataclasses.dataclass(frozen=True, eq=False)
class Window:
    """Per axis a sorted (k, 2) array of intervals, cut by a polygon on the first two axes."""

    intervals: tuple[np.ndarray, ...]
    polygon: Any = None

    @classmethod
    def of(cls, window: Any, frame: Frame, default: Sequence[Any]) -> Window:
        """Read a user's window. `default` gives the limits of the axes that it leaves out."""
        polygon, limits = split(window, len(frame.axes))
        intervals = []
        flat: Any
        for axis, given, fallback in zip(frame.axes, limits, default):
            if given is not None and any(limit is None for limit in given):  # an open end
                ends = np.tile(fallback, len(given) // 2)
                flat = [end if g is None else axis.encode([g])[0] for g, end in zip(given, ends)]
            else:
                flat = fallback if given is None else axis.encode(given)
            pairs = np.reshape(flat, (-1, 2))
            if given is not None and not (np.isfinite(pairs).all() and (np.diff(pairs) > 0).all()):
                raise ValueError(
                    f"The window of {axis.name!r}, {given!r:.80}, must be finite, and each "
                    "interval must end after it starts."
                )
            pairs = pairs[np.argsort(pairs[:, 0])]
            if len(clash := np.flatnonzero(pairs[1:, 0] < pairs[:-1, 1] - slack(pairs))):
                raise ValueError(
                    f"Two observing intervals overlap at {axis.show(pairs[clash[0] + 1, 0])}. "
                    "Merge them into one."
                )
            intervals.append(pairs.astype(float))
        if polygon is None and (frame.centre is None or limits[0] is limits[1] is None):
            return cls(tuple(intervals))
        if polygon is None and any(end is None for pair in limits[:2] for end in pair or [None]):
            raise ValueError("A window in degrees needs all four limits, or a polygon.")
        import shapely

        from gpcox.data import polygons

        polygon = cls(tuple(intervals)).footprint() if polygon is None else polygon
        polygon = polygons.project(shapely.union_all(polygons.read(polygon, frame.crs)), frame)
        box = np.reshape(polygon.bounds, (2, 2)).T
        return cls((box[:1], box[1:], *intervals[2:]), polygon)

    @property
    def bounds(self) -> list[tuple[float, float]]:
        return [(float(pairs[0, 0]), float(pairs[-1, 1])) for pairs in self.intervals]

    def along(self, axis: int, start: float, stop: float) -> Window:
        """This window with one axis's intervals replaced."""
        intervals = list(self.intervals)
        intervals[axis] = np.array([[start, stop]])
        return Window(tuple(intervals), self.polygon)

    def footprint(self) -> Any:
        """The intervals of the first two axes, as a polygon."""
        import shapely

        (west, east), (south, north) = self.intervals[0].T, self.intervals[1].T
        return shapely.union_all(shapely.box(west[:, None], south, east[:, None], north))

    def contains(self, x: np.ndarray) -> np.ndarray:
        inside = np.ones(len(x), bool)
        if self.polygon is not None:
            from gpcox.data import polygons

            inside = polygons.contains(self.polygon, x)
        for axis in range(0 if self.polygon is None else 2, x.shape[1]):
            pairs, values = self.intervals[axis], x[:, axis]
            last = np.searchsorted(pairs[:, 0] - slack(pairs), values, side="right") - 1
            inside &= (last >= 0) & (values <= pairs[last, 1] + slack(pairs))
        return inside

    def elapsed(self, axis: int, x: np.ndarray) -> np.ndarray:
        """The length of the window that lies before each `x`."""
        pairs = self.intervals[axis]
        ends = np.cumsum(np.diff(pairs).ravel())
        return np.interp(x, pairs.ravel(), np.column_stack([np.r_[0, ends[:-1]], ends]).ravel())

    def measure(self, edges: Edges) -> np.ndarray:
        """The length, area or volume of the window in each box between `edges`."""
        factors = [np.diff(self.elapsed(axis, cuts)) for axis, cuts in enumerate(edges)]
        factors = [np.where(f > slack(cuts), f, 0.0) for f, cuts in zip(factors, edges)]
        if self.polygon is not None:
            from gpcox.data import polygons

            factors[:2] = [polygons.coverage(self.polygon, *edges[:2])]
        return functools.reduce(np.multiply.outer, factors)

    def overlap(self, bins: Edges, cells: Edges, regions: Any = None) -> Any:
        """A sparse matrix of the window's measure in each bin (row) and cell (column)."""
        from scipy import sparse

        if regions is not None:
            from gpcox.data import polygons

            cut = regions if self.polygon is None else polygons.clip(regions, self.polygon)
            rows = (polygons.coverage(region, *cells[:2]).reshape(1, -1) for region in cut)
            space = sparse.vstack([sparse.csr_array(row) for row in rows], "csr")
            if len(bins) == 2:
                return space
            time = Window(self.intervals[2:]).overlap(bins[2:], cells[2:])
            return sparse.kron(space, time, "csr")
        merged = [np.union1d(b, c[(c > b[0]) & (c < b[-1])]) for b, c in zip(bins, cells)]
        measure = self.measure(merged)
        pieces = np.nonzero(measure)
        shapes = [[len(cuts) - 1 for cuts in edges] for edges in (bins, cells)]
        index = [
            np.ravel_multi_index(
                [bin_index(e, midpoints(m))[p] for e, m, p in zip(edges, merged, pieces)], shape
            )
            for edges, shape in zip((bins, cells), shapes)
        ]
        return sparse.csr_array((measure[pieces], index), shape=np.prod(shapes, axis=1))


def pooled(values: np.ndarray, factors: Sequence[int]) -> np.ndarray:
    """Sums of so many neighbouring bins along each axis."""
    for axis, factor in enumerate(factors):
        values = np.add.reduceat(values, np.arange(0, values.shape[axis], factor), axis)
    return values
