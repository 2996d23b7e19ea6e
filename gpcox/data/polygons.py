"""Polygons: reading them, and their exact area in each cell of a grid."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import shapely
from shapely.geometry import shape

from gpcox.data.axes import Frame


def read(source: Any) -> list[Any]:
    """The polygons in a Shapely geometry, GeoJSON, a `__geo_interface__`, or a list of those."""
    source = getattr(source, "__geo_interface__", source)
    if not isinstance(source, Mapping):
        return [shapely.union_all(read(part)) for part in source]
    if source.get("type") == "FeatureCollection":
        return [polygon for feature in source["features"] for polygon in read(feature)]
    polygon = shape(source.get("geometry", source))
    if polygon.geom_type not in ("Polygon", "MultiPolygon") or polygon.is_empty:
        raise ValueError(f"A {polygon.geom_type} without area cannot hold events. Give a polygon.")
    if not polygon.is_valid:
        raise ValueError(
            f"A polygon is invalid: {shapely.is_valid_reason(polygon)}. "
            "Repair it with shapely.make_valid."
        )
    return [polygon]


def project(polygon: Any, frame: Frame) -> Any:
    if frame.centre is None:
        return polygon
    # A straight side in degrees bends on the plane, so it needs points along the way.
    dense = shapely.segmentize(polygon, 0.1)
    return shapely.make_valid(shapely.transform(dense, frame.project))


def refuse_overlaps(regions: list[Any]) -> None:
    """Shared borders are fine, and so are the slivers that rounding leaves along them."""
    shapes = np.array(regions)
    first, second = shapely.STRtree(shapes).query(shapes, "intersects")
    first, second = first[first < second], second[first < second]
    shared = shapely.area(shapely.intersection(shapes[first], shapes[second]))
    share = shared / np.minimum(shapely.area(shapes[first]), shapely.area(shapes[second]))
    if len(share) and share.max() > 1e-3:
        worst = share.argmax()
        raise ValueError(
            f"Regions {first[worst]} and {second[worst]} overlap by {share[worst]:.1%} of the "
            "smaller, so events there would count twice. Cut the overlap out of one of them, "
            "or if they are plots that were surveyed separately, pass overlap=True."
        )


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
