"""Covariates, given per bin, as rasters or as functions, turned into checked numbers."""

import math
from typing import Any

import numpy as np

from gpcox.observations.axes import Frame
from gpcox.observations.counts import Counts, refuse
from gpcox.observations.windows import Edges, Window, mesh, midpoints

NO_DATA = 1e30  # rasters mark missing pixels with numbers such as -3.4e38
_REMEDY = "Fill it in, or leave that place out of the data."


def is_field(covariate: Any) -> bool:
    """Whether a covariate has a value at every point, not one per bin."""
    return callable(covariate) or bool(getattr(covariate, "coords", None))


def per_bin(name: str, values: Any, data: Counts, complete: bool = False) -> np.ndarray:
    """A value per bin. Unless it must be `complete`, unobserved bins that lack one get the mean."""
    values = data.per_bin(f"covariate {name!r}", values)
    missing = ~(abs(values) < NO_DATA)
    refuse(f"covariate {name!r}", values, missing & (data.observed | complete), _REMEDY)
    return np.where(missing, values[~missing].mean(), values)


def at_points(name: str, covariate: Any, frame: Frame, x: np.ndarray, needed: Any) -> np.ndarray:
    """A raster's or function's values at (n, d) model coordinates. NaN where not `needed`."""
    places = frame.decode(x)
    pixels = None
    if callable(covariate):
        values = np.broadcast_to(np.asarray(covariate(*places.values()), float), len(x))
    else:
        values, pixels = _look_up(name, covariate, frame, x, needed)
    missing = ~(abs(values) < NO_DATA)
    if len(bad := np.flatnonzero(missing & needed)):
        place = ", ".join(f"{axis}={column[bad[0]]}" for axis, column in places.items())
        row = "" if pixels is None else f"in row {tuple(int(p[bad[0]]) for p in pixels)}, "
        raise ValueError(f"The covariate {name!r} is {values[bad[0]]:g} {row}at {place}. {_REMEDY}")
    return np.where(missing, np.nan, values)


def _look_up(name: str, raster: Any, frame: Frame, x: np.ndarray, needed: Any) -> tuple[Any, Any]:
    """The value of the pixel that holds each point. Numbers label the centres of pixels."""
    names = [axis.name for axis in frame.axes]
    aliases = {"x": 0, "lon": 0, "longitude": 0, "y": 1, "lat": 1, "latitude": 1}
    aliases |= {"time": frame.time or 0} | {key: i for i, key in enumerate(names)}
    x = np.column_stack([frame.project(x[:, :2], inverse=True), x[:, 2:]])
    pixels = []
    for dim in raster.dims:
        index = 0 if len(names) == 1 else aliases.get(dim)
        if index is None or dim not in raster.coords or raster.ndim > len(names):
            raise ValueError(
                f"The raster {name!r} has a dimension {dim!r} that is no axis of the data. "
                f"Name its dimensions from {names}, and give each its coordinates."
            )
        centres = frame.axes[index].encode(raster.indexes[dim])
        order = np.argsort(centres)
        centres, dated = centres[order], frame.axes[index].dated
        # A date labels the start of its period.
        borders = centres[1:] if dated else midpoints(centres)
        ends = centres[[0, -1]] + np.diff(centres)[[0, -1]] * (
            (-0.01, 1.12) if dated else (-1.01, 1.01)
        )
        if (needed & ((x[:, index] < ends[0]) | (x[:, index] > ends[1]))).any():
            raise ValueError(
                f"The raster {name!r} does not cover the window along {dim!r}. "
                "Extend the raster, or shrink the window."
            )
        pixels.append(order[np.searchsorted(borders, x[:, index], "right")])
    values = np.asarray(raster, float)[tuple(pixels)]
    for key in ("_FillValue", "nodata", "missing_value"):
        values[values == raster.attrs.get(key)] = np.nan
    return values, pixels


def on_cells(
    name: str, covariate: Any, frame: Frame, window: Window, cells: Edges
) -> tuple[np.ndarray, np.ndarray]:
    """The mean in each cell, and per axis the share of the variance that hides within cells."""
    watched = window.measure(cells) > 0
    ndim, shape = len(cells), watched.shape
    count = int(np.clip((4e6 / watched.size) ** (1 / ndim), 1, 7 if ndim == 1 else 4))
    offsets = (np.arange(count) + 0.5) / count
    x = mesh([(c[:-1, None] + np.diff(c)[:, None] * offsets).ravel() for c in cells])
    split = [n for size in shape for n in (size, count)]
    needed = np.broadcast_to(watched.reshape([n for s in shape for n in (s, 1)]), split).ravel()
    needed = needed.copy()
    needed[needed] = window.contains(x[needed])
    values = np.ma.masked_invalid(at_points(name, covariate, frame, x, needed)).reshape(split)
    inner = tuple(range(1, 2 * ndim, 2))
    inside = np.ma.masked_where(~needed.reshape(split), values)
    total = float(inside.var()) or math.inf
    hidden = np.array([float(inside.var(axis).mean()) / total for axis in inner])
    # A sliver of a cell may hold no sample point of the window.
    return inside.mean(inner).filled(values.mean(inner).filled(inside.mean())), hidden
