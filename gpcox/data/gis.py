"""Coordinate systems, and the files of a GIS. The heavy libraries are an extra."""

from __future__ import annotations

import functools
import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np

VECTORS = (".geojson", ".json", ".gpkg", ".shp", ".fgb", ".zip")
RASTERS = (".tif", ".tiff", ".nc")
DEGREES = "EPSG:4326"


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(
            f'This needs {module}. In the clone of gpcox, run: pip install ".[gis]"'
        ) from None


@functools.cache
def system(crs: str) -> Any:
    import pyproj

    try:
        return pyproj.CRS(crs)
    except pyproj.exceptions.CRSError:
        raise ValueError(f"crs={crs!r:.60} is no coordinate system. Try 'EPSG:27700'.") from None


def named(crs: Any) -> str | None:
    """A coordinate system as text, which a file can hold."""
    if crs is None:
        return None
    return system(f"EPSG:{crs}" if isinstance(crs, int) else str(crs)).to_string()


def crs_of(source: Any) -> str | None:
    """That of a GeoPandas object, a raster, GeoJSON or a table read here, if it has one."""
    if isinstance(source, dict) and "type" in source:
        return named(source.get("crs", {}).get("properties", {}).get("name"))
    if hasattr(source, "dims") and hasattr(source, "coords"):
        found = (own.attrs.get("crs_wkt") for own in source.coords.values())
        return named(next(filter(None, found), None))
    own = source.crs if hasattr(type(source), "crs") else None
    return named(own or getattr(source, "attrs", {}).get("crs"))


def in_degrees(crs: Any) -> bool:
    return crs is not None and system(named(crs)).is_geographic


def unit(crs: str | None) -> str | None:
    name = None if crs is None else system(crs).axis_info[0].unit_name
    return {"metre": "m", "kilometre": "km", "degree": None}.get(name or "", name)


@functools.cache
def _transformer(source: str, target: str) -> Any:
    import pyproj

    return pyproj.Transformer.from_crs(source, target, always_xy=True)


def transform(xy: np.ndarray, source: str | None, target: str | None) -> np.ndarray:
    """Points (n, 2) in another system. If either is unknown, they are taken to be the same."""
    if source is None or target is None or source == target:
        return xy
    return np.column_stack(_transformer(source, target).transform(xy[:, 0], xy[:, 1]))


def vectors(path: Path) -> Any:
    """A pandas table with a column `geometry`, and its coordinate system in `attrs`."""
    import pandas as pd
    import shapely
    from shapely.geometry import shape

    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        if path.suffix.lower() in VECTORS[:2]:
            content = json.loads(path.read_bytes())
            features = content.get("features", [content])
            table = pd.DataFrame(
                [f.get("properties") or {} for f in features], range(len(features))
            )
            table["geometry"] = [(g := f.get("geometry", f)) and shape(g) for f in features]
            # GeoJSON should be in degrees, but planar files that name no system are common.
            degrees = (abs(shapely.total_bounds(table["geometry"])) <= [360, 90] * 2).all()
            crs = crs_of(content) or (DEGREES if degrees else None)
            table.attrs["assumed"] = "crs" not in content
        else:
            layer = require("geopandas").read_file(path)
            table, crs = pd.DataFrame(layer.to_wkb()), crs_of(layer)
            table["geometry"] = np.asarray(layer.geometry)
    except (
        ValueError,
        AttributeError,
        LookupError,
        RuntimeError,
        shapely.errors.ShapelyError,
    ) as e:
        raise ValueError(f"{path.name} is no readable map: {e}") from None
    table.attrs["crs"] = crs
    return table


def raster(path: Any) -> Any:
    """A GeoTIFF, or a netCDF file of one variable, as xarray."""
    import xarray as xr

    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if Path(path).suffix.lower() == ".nc":
        return xr.load_dataarray(path, decode_coords="all")
    with require("rioxarray").open_rasterio(path, masked=True) as opened:
        return opened.load()
