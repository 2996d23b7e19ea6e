"""Results for a GIS, in the coordinate system of the input."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from gpcox.data import gis, polygons, surfaces
from gpcox.data.windows import mesh, midpoints
from gpcox.files import atomic
from gpcox.posterior.answers import Answers
from gpcox.posterior.estimate import Estimate, quantiles
from gpcox.posterior.tables import BLOCK, region_names

_TIMES = 24  # over which a map in space and time is averaged


def by_region(fit: Answers, level: float, group: Any) -> Any:
    import pandas as pd

    data, expected = fit.data, fit.own_expected()
    if data.regions is None:
        raise ValueError("These data have no regions. Make them by Counts.in_regions.")

    def summed(values: np.ndarray) -> np.ndarray:
        own = (values * data.informative).reshape(
            -1, data.rows, len(data.regions), data.counts.size // data.rows // len(data.regions)
        )
        return fit.pick(own.sum(-1), group)

    counts, effort = fit.collect(lambda chunk: summed(expected(chunk))), summed(data.effort)[0]
    rate = counts / np.where(effort > 0, effort, np.nan)
    risk = rate if data.relative else rate / (counts.sum(1, keepdims=True) / effort.sum())
    table = {
        "observed": summed(np.nan_to_num(data.counts))[0].astype(int),
        "fitted": counts.mean(0),
    } | ({"expected": effort} if data.relative else {})
    for name, draws in {"rate": rate, "risk": risk}.items():
        low, high = Estimate(draws, name).interval(level)
        table |= {name: draws.mean(axis=0), f"{name}_low": low, f"{name}_high": high}
    table["exceedance"] = np.where(effort > 0, (risk > 1).mean(axis=0), np.nan)
    found = pd.DataFrame(table, pd.Index(region_names(data), name="region"))
    return found.drop(columns=["rate", "rate_low", "rate_high"] * data.relative)


def _check(fit: Answers) -> None:
    if len(fit.grid.shape) not in (2, 3) or fit.data.frame.time in (0, 1):
        raise ValueError("These data are no map. Use to_frame().")


def to_geopandas(fit: Any, level: float) -> Any:
    import shapely

    _check(fit)
    data, geopandas = fit.data, gis.require("geopandas")
    if data.regions is not None:
        table, shapes = by_region(fit, level, None).reset_index(), np.array(data.regions)
    else:
        table, watched = fit.to_frame(level), np.tile(data.volume.ravel() > 0, data.rows)
        x = np.tile(data.centres, (data.rows, 1))[watched]
        index = [np.searchsorted(cuts, own) for cuts, own in zip(data.cuts[:2], x.T)]
        shapes = shapely.box(
            *(cuts[i - side] for side in (1, 0) for cuts, i in zip(data.cuts, index))
        )
        shapes = (
            shapes if data.window.polygon is None else polygons.clip(shapes, data.window.polygon)
        )
    shapes = polygons.project(shapes, data.frame, inverse=True)
    return geopandas.GeoDataFrame(table, geometry=list(shapes), crs=data.frame.crs)


def to_raster(fit: Answers, like: Any, level: float, group: Any, time: Any) -> Any:
    import xarray as xr

    _check(fit)
    frame, window = fit.data.frame, fit.data.window
    if like is None:
        crs, axes = frame.crs, [midpoints(edges) for edges in fit.grid.edges[:2]]
        if frame.centre is not None:
            degrees = frame.project(polygons.outline(window.polygon), inverse=True)
            ends = zip(degrees.min(axis=0), degrees.max(axis=0), fit.grid.shape)
            axes = [midpoints(np.linspace(low, high, count + 1)) for low, high, count in ends]
        axes[1] = axes[1][::-1]  # north up
    else:
        like = gis.raster(like) if isinstance(like, str | os.PathLike) else like
        dims = {surfaces.axis_of(dim, frame): dim for dim in like.dims}
        if not dims.keys() >= {0, 1}:
            raise ValueError(f"The raster's dimensions {like.dims} should include x and y.")
        crs, axes = gis.crs_of(like) or frame.crs, [like[dims[i]].to_numpy() for i in (0, 1)]
    xy = frame.project(gis.transform(mesh(axes) * 1.0, crs, frame.crs))
    times = np.zeros((1, 0))
    if len(fit.grid.shape) == 3:
        own = fit.grid.centres(2)
        times = (own[:: 1 + len(own) // _TIMES] if time is None else frame.axes[2].encode([time]))[
            :, None
        ]
    inside = np.flatnonzero(
        window.contains(np.c_[xy, np.full((len(xy), times.shape[1]), window.bounds[-1][0])])
    )
    values = np.full((3, len(xy)), np.nan)
    for rows in np.array_split(inside, 1 + len(inside) * len(times) * fit.draws // BLOCK):
        x = np.c_[xy[rows].repeat(len(times), axis=0), np.tile(times, (len(rows), 1))]
        rates = fit.background.rate_at(x, group).reshape(fit.draws, -1, len(times)).mean(axis=2)
        values[:, rows] = rates.mean(axis=0), *quantiles(rates, [(1 - level) / 2, (1 + level) / 2])
    maps = values.reshape(3, *map(len, axes)).swapaxes(1, 2)
    layers = {name: (("y", "x"), own) for name, own in zip(("rate", "rate_low", "rate_high"), maps)}
    system = {} if crs is None else {"spatial_ref": ((), 0, {"crs_wkt": gis.system(crs).to_wkt()})}
    return xr.Dataset(
        layers, dict(zip("xy", axes)) | system, {"rate_unit": fit.unit, "level": level}
    )


def write(fit: Any, path: Path, options: dict[str, Any]) -> None:
    if (suffix := path.suffix.lower()) not in (".tif", ".tiff", ".gpkg"):
        raise ValueError(f"{path.name} must end in .tif for a GeoTIFF, or .gpkg for a GeoPackage.")
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, path.name)
        if suffix == ".gpkg":
            fit.to_geopandas(**options).to_file(draft)
        else:
            gis.require("rioxarray")
            layers = fit.to_raster(**options)
            layers.map(lambda own: own.rio.write_nodata(np.nan), keep_attrs=True).rio.to_raster(
                draft, compress="deflate"
            )
        atomic.write(path, draft.read_bytes())
