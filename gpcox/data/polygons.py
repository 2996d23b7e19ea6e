"""Polygons: reading them, and their exact area in each cell of a grid."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.geometry import shape

from gpcox.data import gis
from gpcox.data.axes import Frame

_SLIVER = 0.05  # of a region may overlap its neighbour, as when borders were simplified apart
_STRETCHES = 256  # across an outline, which bends when it is projected


def opened(source: Any) -> Any:
    return gis.vectors(Path(source)) if isinstance(source, str | os.PathLike) else source


def read(source: Any, crs: str | None = None) -> list[Any]:
    """The polygons in a geometry, GeoJSON, a GIS table or file, or a list: in the system `crs`."""
    source = opened(source)
    shapes, own = _shapes(source), gis.crs_of(source)
    if crs is None or own in (None, crs):
        return shapes
    return list(_valid(shapely.transform(_dense(shapes), lambda xy: gis.transform(xy, own, crs))))


def _shapes(source: Any) -> list[Any]:
    source = (
        source["geometry"]
        if hasattr(source, "columns") and not hasattr(type(source), "crs")
        else source
    )
    source = source.geometry if hasattr(type(source), "crs") else source
    if source is None:
        raise ValueError("A region has no geometry. Leave out its row.")
    if hasattr(source, "iloc") or not (
        hasattr(source, "__geo_interface__") or isinstance(source, Mapping)
    ):
        return [shapely.union_all(_shapes(part)) for part in source]
    if not isinstance(source, shapely.Geometry):
        source = getattr(source, "__geo_interface__", source)
        if source.get("type") == "FeatureCollection":
            return [polygon for feature in source["features"] for polygon in _shapes(feature)]
        return _shapes((geometry := source.get("geometry", source)) and shape(geometry))
    if source.area == 0 and source.is_valid:
        raise ValueError(f"A {source.geom_type} without area cannot hold events. Give a polygon.")
    if not source.is_valid:
        raise ValueError(
            f"A polygon is invalid: {shapely.is_valid_reason(source)}. "
            "Repair it with shapely.make_valid."
        )
    if source.geom_type == "GeometryCollection":
        source = shapely.union_all([part for part in source.geoms if part.area])
    return [shapely.force_2d(source)]


def _dense(shapes: Any) -> Any:
    """A straight side bends in another system, so it needs points along the way."""
    left, bottom, right, top = shapely.total_bounds(shapes)
    return shapely.segmentize(shapes, max(right - left, top - bottom) / _STRETCHES)


def _valid(shapes: Any) -> Any:
    return shapely.make_valid(shapes, method="structure", keep_collapsed=False)


def outline(shapes: Any) -> np.ndarray:
    return shapely.get_coordinates(_dense(shapes))


def project(shapes: Any, frame: Frame, inverse: bool = False) -> Any:
    if frame.centre is None:
        return shapes
    if frame.cylinder and not inverse:  # what crosses the map's seam comes in at the other side
        sheet = shapely.box(frame.centre[0] - 180, -90, frame.centre[0] + 180, 90)
        turns = [
            shapely.transform(shapes, lambda xy, a=a: xy + np.array([a, 0])) for a in (-360, 0, 360)
        ]
        shapes = _valid(shapely.union_all(shapely.intersection(turns, sheet), axis=0))
    return _valid(shapely.transform(_dense(shapes), lambda xy: frame.project(xy, inverse)))


def separated(regions: list[Any]) -> list[Any]:
    """Without the slivers that rounding leaves along shared borders. More overlap is an error."""
    shapes = np.array(regions)
    first, second = shapely.STRtree(shapes).query(shapes, "intersects")
    first, second = first[first < second], second[first < second]
    shared = shapely.area(shapely.intersection(shapes[first], shapes[second]))
    share = shared / np.minimum(shapely.area(shapes[first]), shapely.area(shapes[second]))
    if len(share) and share.max() > _SLIVER:
        worst = share.argmax()
        raise ValueError(
            f"Regions {first[worst]} and {second[worst]} overlap by {share[worst]:.1%} of the "
            "smaller, so events there would count twice. Cut the overlap out of one of them, "
            "or if they are plots that were surveyed separately, pass overlap=True."
        )
    for kept, cut in zip(first[share > 1e-3], second[share > 1e-3]):
        shapes[cut] = shapes[cut] - shapes[kept]
    return list(shapes)


def clip(regions: Any, polygon: Any) -> np.ndarray:
    """The part of each region that lies in the polygon."""
    regions = np.array(regions)
    shapely.prepare(polygon)
    cut = ~shapely.covers(polygon, regions)
    regions[cut] = shapely.intersection(regions[cut], polygon)
    return regions


def coverage(polygon: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The polygon's area in each rectangle between edges `x` and `y`."""
    area = np.zeros((len(x) - 1, len(y) - 1))
    if polygon.is_empty:
        return area
    left, bottom, right, top = polygon.bounds
    rows = np.flatnonzero((y[1:] > bottom) & (y[:-1] < top))
    for i in np.flatnonzero((x[1:] > left) & (x[:-1] < right)):
        # Cutting a strip first leaves each cell only a few vertices to clip.
        strip = polygon.intersection(shapely.box(x[i], bottom, x[i + 1], top))
        shapely.prepare(strip)
        boxes = shapely.box(x[i], y[rows], x[i + 1], y[rows + 1])
        inside = shapely.contains(strip, boxes)
        cut = shapely.intersects(strip, boxes) & ~inside
        area[i, rows[inside]] = shapely.area(boxes[inside])
        area[i, rows[cut]] = shapely.area(shapely.intersection(strip, boxes[cut]))
    return area


def contains(polygon: Any, xy: np.ndarray) -> np.ndarray:
    """Whether each point lies in the polygon, or within rounding of its border."""
    shapely.prepare(polygon)
    inside = shapely.intersects_xy(polygon, xy[:, 0], xy[:, 1])
    near = shapely.dwithin(polygon, shapely.points(xy[~inside]), 1e-5 * np.sqrt(polygon.area))
    inside[~inside] = near
    return inside


def nearest(regions: Any, xy: np.ndarray) -> np.ndarray:
    """The index of the region that holds each point, or else lies closest to it."""
    return shapely.STRtree(regions).nearest(shapely.points(xy))
