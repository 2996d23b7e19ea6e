"""Put a data set into the coordinates of another, so that both can inform one rate."""

import copy
import dataclasses
from typing import Any

import numpy as np

from gpcox.data import gis
from gpcox.data.axes import Frame
from gpcox.data.counts import Counts
from gpcox.data.events import Events
from gpcox.data.surfaces import Function, Raster, exposure
from gpcox.data.windows import Window


def reframe(name: str, data: Any, frame: Frame) -> Events | Counts:
    """Dates may differ in their origin and unit, and degrees in their projection."""
    old = data.frame
    if old == frame:
        return data
    kinds = [([a.dated for a in f.axes], f.centre is None) for f in (old, frame)]
    known = None not in (old.crs, frame.crs)
    moved = (old.centre, old.cylinder) != (frame.centre, frame.cylinder)
    moved = moved or (known and old.crs != frame.crs)
    units = [(a.unit, b.unit) for a, b in zip(old.axes, frame.axes) if not a.dated]
    if moved and isinstance(data, Counts) and data.regions is None:
        raise ValueError(f"The grid of the data set {name!r} has its own projection. Put it first.")
    if kinds[0][0] != kinds[1][0] or (
        not known and (kinds[0] != kinds[1] or any(a and b and a != b for a, b in units))
    ):
        raise ValueError(
            f"The data set {name!r} has other axes than the first: {data!r}. Give all of them "
            "the same coordinates, in the same order and unit."
        )

    def along(index: int, x: np.ndarray) -> np.ndarray:
        source, target = old.axes[index], frame.axes[index]
        return target.encode(source.decode(x.ravel())).reshape(x.shape) if source.dated else x

    def across(xy: np.ndarray) -> np.ndarray:
        return frame.project(gis.transform(old.project(xy, inverse=True), old.crs, frame.crs))

    new = copy.copy(data)
    new.frame, polygon = frame, data.window.polygon
    intervals = [along(index, pairs) for index, pairs in enumerate(data.window.intervals)]
    if moved:
        import shapely

        polygon = shapely.make_valid(shapely.transform(polygon or data.window.footprint(), across))
        intervals[:2] = np.reshape(polygon.bounds, (2, 1, 2)).T
    new.window = Window(tuple(intervals), polygon)
    if isinstance(data.density, Function):
        new.density = exposure(data.density.function, frame, new.window.bounds)
    elif isinstance(raster := data.density, Raster):
        edges = tuple(map(along, raster.axes, raster.edges))
        reach = np.array(list(map(along, raster.axes, raster.reach)))
        new.density = dataclasses.replace(raster, edges=edges, reach=reach)
        if moved and known:
            new.density = dataclasses.replace(new.density, degrees=True, crs=raster.crs or old.crs)
    if isinstance(data, Events):
        new.x = np.column_stack([along(index, x) for index, x in enumerate(data.x.T)])
        new.x[:, :2] = across(new.x[:, :2]) if moved else new.x[:, :2]
        new.ticks = tuple(
            b.length(f"{tick:f} {a.unit}") if a.dated and isinstance(tick, float) else tick
            for a, b, tick in zip(old.axes, frame.axes, data.ticks)
        )
        return new
    cuts, regions = [along(index, c) for index, c in enumerate(data.cuts)], data.regions
    if moved and regions is not None:
        cuts[:2] = [pairs[0] for pairs in intervals[:2]]
        regions = tuple(shapely.make_valid(shapely.transform(regions, across)))
    new = new.replace(cuts=tuple(cuts), regions=regions)
    if data.relative:  # expected counts stay what they are, in any unit
        new = new.replace(exposure=data.exposure * data.volume / np.maximum(new.volume, 1e-300))
    return new
