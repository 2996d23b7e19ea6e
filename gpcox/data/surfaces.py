"""Rasters and functions: quantities that have a value at every place."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpcox.data import gis, labels
from gpcox.data.axes import Frame
from gpcox.data.windows import Edges, bin_index, mesh, midpoints, slack

NO_DATA = 1e30  # rasters mark missing pixels with numbers such as -3.4e38
_CODES = (-99999, -32768, -9999, -999, 9999, 65535, 99999)  # and tables with these
_CODE_DISTANCE = 3.0  # a code lies this many times the range of the other values away from them
_PIXELS = 100_000  # at which a function is sampled in order to integrate it
_ALIASES = {"x": 0, "lon": 0, "longitude": 0, "y": 1, "lat": 1, "latitude": 1}


def no_data(values: np.ndarray) -> np.ndarray:
    """Where a value is NaN, or a code for a missing value that is unlike all real ones."""
    missing, coded = ~(abs(values) < NO_DATA), np.isin(values, _CODES)
    if coded.any() and len(rest := values[~missing & ~coded]):
        beyond = np.maximum(values - rest.max(), rest.min() - values)
        missing |= coded & (beyond > _CODE_DISTANCE * np.ptp(rest))
    return missing


class Surface:
    def at(self, frame: Frame, x: np.ndarray) -> np.ndarray:
        """The values at model coordinates (n, d), with NaN where there is none."""
        raise NotImplementedError

    def pixels(self, frame: Frame, bounds: Sequence[Any]) -> Raster:
        """As a raster in model coordinates, which covers `bounds`."""
        side = round(_PIXELS ** (1 / len(bounds)))
        return self.sampled(frame, [np.linspace(low, high, side + 1) for low, high in bounds])

    def sampled(self, frame: Frame, edges: Edges) -> Raster:
        values = self.at(frame, mesh([midpoints(e) for e in edges]))
        shape = [len(e) - 1 for e in edges]
        reach = np.array([e[[0, -1]] + 4 * slack(e) * np.array([-1, 1]) for e in edges])
        return Raster(values.reshape(shape), tuple(range(len(edges))), tuple(edges), reach, False)


@dataclasses.dataclass(frozen=True, eq=False)
class Function(Surface):
    """A user's function of the coordinates, each in the user's own terms."""

    function: Callable[..., Any]
    name: str
    levels: tuple[Any, ...] | None = None  # for a function that gives labels
    raster: Raster | None = None  # its pixels over the data's window, if it is an exposure

    def pixels(self, frame: Frame, bounds: Sequence[Any]) -> Raster:
        if self.raster is not None and self.raster.covers(frame, np.array(bounds).T).all():
            return self.raster
        return super().pixels(frame, bounds)

    def raw(self, frame: Frame, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # it may be undefined outside the window
            values = self.function(*frame.decode(x).values())
        return np.broadcast_to(labels.as_array(values), len(x))

    def at(self, frame: Frame, x: np.ndarray) -> np.ndarray:
        values = labels.numbers(self.name, self.raw(frame, x), self.levels)
        return np.where(abs(values) < NO_DATA, values, np.nan)


@dataclasses.dataclass(frozen=True, eq=False)
class Raster(Surface):
    values: np.ndarray
    axes: tuple[int, ...]  # the data's axis along which each dimension runs
    edges: tuple[np.ndarray, ...]  # of the pixels
    reach: np.ndarray  # (dimensions, 2): the outermost pixels hold this far
    degrees: bool  # whether the edges are in degrees, or otherwise not the model's coordinates
    levels: tuple[Any, ...] | None = None  # if the values are places among these
    crs: str | None = None  # its own, if that is not the data's

    @classmethod
    def of(cls, name: str, raster: Any, frame: Frame, levels: Any = None) -> Raster:
        """From xarray. Numbers label the centres of pixels, and dates their starts."""
        crs = gis.crs_of(raster)
        raster = raster.squeeze(
            [d for d in raster.dims if axis_of(d, frame) is None and raster.sizes[d] == 1]
        )
        values, axes, edges, reach = _raw(raster), [], [], []
        for position, dim in enumerate(raster.dims):
            index = axis_of(dim, frame)
            if index is None or dim not in raster.coords or len(raster.indexes[dim]) < 2:
                raise ValueError(
                    f"The raster of the {name} has a dimension {dim!r} that is no axis of the "
                    f"data. Name its dimensions from {[a.name for a in frame.axes]}, and give "
                    "each two or more coordinates."
                )
            x = frame.axes[index].encode(raster.indexes[dim])
            values, x = values.take(np.argsort(x), position), np.sort(x)
            steps, dated = np.diff(x)[[0, -1]], frame.axes[index].dated
            outer = x[[0, -1]] + steps * ((0, 1) if dated else (-0.5, 0.5))
            edges.append(np.r_[outer[0], x[1:] if dated else midpoints(x), outer[1]])
            # The last month may be longer than the one before, and a window may overhang a little.
            reach.append(outer + steps * ((-0.01, 0.12) if dated else (-0.51, 0.51)))
            axes.append(index)
        values = labels.numbers(name, values, levels)
        if gis.in_degrees(crs) and frame.crs is None and len(frame.axes) > 1:
            raise ValueError(
                f"The raster of the {name} is in degrees, and the data name no coordinate system. "
                "Pass lonlat=True if they are in degrees too, or else their crs=."
            )
        crs = crs if frame.crs not in (None, crs) else None
        degrees = frame.centre is not None or crs is not None
        return cls(values, tuple(axes), tuple(edges), np.array(reach), degrees, levels, crs)

    def rimmed(self) -> Raster:
        """A map clipped to the window lacks pixels on its border. They take the nearest."""
        from scipy import ndimage

        missing = np.isnan(self.values)
        if self.values.ndim != 2 or missing.all() or not missing.any():
            return self
        distance, nearest = ndimage.distance_transform_edt(missing, return_indices=True)
        rim = (distance < 2) & ~ndimage.binary_fill_holes(~missing)
        return dataclasses.replace(
            self, values=np.where(rim, self.values[tuple(nearest)], self.values)
        )

    def _coordinates(self, frame: Frame, x: np.ndarray) -> np.ndarray:
        if self.degrees:
            xy = gis.transform(frame.project(x[:, :2], inverse=True), frame.crs, self.crs)
            x = np.column_stack([xy, x[:, 2:]])
            if 0 in self.axes and (gis.in_degrees(self.crs) if self.crs else frame.centre):
                middle = self.reach[self.axes.index(0)].mean()
                x[:, 0] = (x[:, 0] - middle + 180) % 360 - 180 + middle
        return x[:, list(self.axes)]

    def covers(self, frame: Frame, x: np.ndarray) -> Any:
        x = self._coordinates(frame, x)
        return ((x >= self.reach[:, 0]) & (x <= self.reach[:, 1])).all(axis=1)

    def rows(self, frame: Frame, x: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(map(bin_index, self.edges, self._coordinates(frame, x).T))

    def at(self, frame: Frame, x: np.ndarray) -> np.ndarray:
        return np.where(self.covers(frame, x), self.values[self.rows(frame, x)], np.nan)

    def cut(self, cells: Edges) -> list[np.ndarray]:
        """The edges of some cells, and within them those of the pixels."""
        pieces = list(cells)
        for axis, edges in zip(self.axes, self.edges):
            inside = (edges > cells[axis][0]) & (edges < cells[axis][-1])
            pieces[axis] = np.union1d(cells[axis], edges[inside])
        return pieces

    def pixels(self, frame: Frame, bounds: Sequence[Any]) -> Raster:
        return super().pixels(frame, bounds) if self.degrees else self


def _raw(raster: Any) -> np.ndarray:
    """A raster's values, with its marks for missing ones as NaN."""
    values = np.asarray(raster)
    if values.dtype.kind not in "fiu":
        return values
    marks = [raster.attrs.get(key, np.nan) for key in ("_FillValue", "nodata", "missing_value")]
    return np.where(np.isin(values, marks) | no_data(values.astype(float)), np.nan, values)


def levels_of(raster: Any) -> tuple[Any, ...]:
    found = labels.levels_of(_raw(raster))
    return tuple(int(v) if isinstance(v, float) and v.is_integer() else v for v in found)


def axis_of(dim: str, frame: Frame) -> int | None:
    names = _ALIASES | {"time": frame.time or 0} | {a.name: i for i, a in enumerate(frame.axes)}
    return 0 if len(frame.axes) == 1 else names.get(dim)


def is_surface(source: Any, frame: Frame, groups: Any = None) -> bool:
    """Whether a user's values hold at every place, and not once for each bin."""
    if callable(source) or not getattr(source, "coords", None):
        return callable(source)
    labelled = [set(labels.plain_labels(i)) for i in source.indexes.values() if groups is not None]
    per_group = any(found == set(groups) for found in labelled)
    per_region = source.ndim == 1 and axis_of(source.dims[0], frame) is None
    return not (per_group or per_region or "region" in source.dims)


def read(name: str, source: Any, frame: Frame, levels: Any = None) -> Surface:
    if callable(source):
        return Function(source, name, levels)
    return Raster.of(name, source, frame, levels)


def exposure(source: Any, frame: Frame, bounds: Sequence[Any]) -> Surface:
    found = read("exposure", source, frame)
    if isinstance(found, Function):
        return dataclasses.replace(found, raster=found.pixels(frame, bounds))
    return found


def overlap(density: Surface, bins: Any, cells: Edges) -> Any:
    """A sparse matrix of an exposure's integral over each of the `bins` (row) and cell (column)."""
    from scipy import sparse

    # Cut the cells along the pixels, within which the exposure is constant.
    raster = density.pixels(bins.frame, bins.window.bounds)
    pieces = raster.cut(cells)
    matrix = bins.window.overlap(bins.cuts, pieces, bins.regions).tocoo()
    x = mesh([midpoints(edges) for edges in pieces])[matrix.col]
    values = np.nan_to_num(raster.at(bins.frame, x))  # nobody lives in a pixel without data
    for bad, fault in ((~raster.covers(bins.frame, x), "not known"), (values < 0, "negative")):
        if bad.any():
            place = ", ".join(str(c[0]) for c in bins.frame.decode(x[bad][:1]).values())
            raise ValueError(
                f"The exposure is {fault} at {place}. Give an exposure= of 0 or more that "
                "covers the window."
            )
    shape = [len(edges) - 1 for edges in cells]
    column = np.ravel_multi_index(tuple(map(bin_index, cells, x.T)), shape)
    size = (matrix.shape[0], int(np.prod(shape)))
    result = sparse.csr_array((matrix.data * values, (matrix.row, column)), size)
    result.eliminate_zeros()
    return result
