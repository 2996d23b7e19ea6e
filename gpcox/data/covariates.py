"""Covariates, given per bin, as rasters or as functions, and checked where they are needed."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from gpcox.data import labels, surfaces
from gpcox.data.axes import Frame
from gpcox.data.counts import Counts
from gpcox.data.surfaces import Function, Raster, Surface, is_surface
from gpcox.data.windows import Window, bin_index, mesh, midpoints, slack

_TYPICAL = 20_000  # places at which a surface is read to find its range and spread
_REMEDY = "Fill in the missing value, or leave that place out of the data."


@dataclasses.dataclass(frozen=True, eq=False)
class PerBin:
    """A value (groups, bins) in each of some `bins`, or if `lasting`, in each at all times."""

    values: np.ndarray
    bins: Counts
    lasting: bool = False
    levels: tuple[Any, ...] | None = None  # if the values are places among these

    @classmethod
    def of(
        cls, name: str, source: Any, bins: Counts, levels: Any = None, needed: Any = None
    ) -> PerBin:
        """Bins where no value is `needed`, by default the unobserved, get a typical one."""
        values = bins.per_bin(f"covariate {name!r}", source, levels)
        missing = surfaces.no_data(values)
        needed = bins.informative if needed is None else needed
        labels.refuse(f"covariate {name!r}", values, missing & needed, _REMEDY)
        typical = 0.0 if levels is not None or missing.all() else values[~missing].mean()
        return cls(np.where(missing, typical, values).reshape(bins.rows, -1), bins, False, levels)

    def on(self, bins: Counts) -> np.ndarray | None:
        """The values (groups or 1, bins) of other bins, if each lies within one of these."""
        own, time = self.bins, self.bins.frame.time if self.lasting else None
        if bins.regions is not own.regions:
            return None
        index = []
        for axis, (mine, cuts) in enumerate(zip(own.cuts, bins.cuts)):
            rows, near = bin_index(mine, midpoints(cuts)), 4 * slack(mine)
            inside = (cuts[:-1] >= mine[rows] - near) & (cuts[1:] <= mine[rows + 1] + near)
            if axis != time and not inside.all():
                return None
            index.append(rows)
        if own.regions is not None:
            index[:2] = [np.arange(len(own.regions))]
        return self.values[:, np.ravel_multi_index(np.ix_(*index), own.bin_shape).ravel()]

    def extended(self, name: str, bins: Any, values: Any) -> np.ndarray:
        """As an array for `bins` that go on for longer, whose last periods take new `values`."""
        if values is None or not isinstance(bins, Counts):
            raise ValueError(
                f"The covariate {name!r} has a value per bin. Give the new rows' values too, as "
                f"covariates={{{name!r}: values}}; for events, build a new model."
            )
        place = bins.frame.time_for("An update") - len(bins.cuts)
        old = np.moveaxis(self.values.reshape(self.bins.shape), place, -1)
        old = old if self.levels is None else labels.column(self.levels)[old.astype(int)]
        new = np.atleast_1d(values)
        new = np.moveaxis(new, place, -1) if new.ndim > 1 else new
        kept = bins.shape[place] - new.shape[-1]
        if not 0 <= kept <= old.shape[-1]:
            raise ValueError(f"The covariate {name!r} needs a value for each new bin, and any gap.")
        new = np.broadcast_to(new, (*old.shape[:-1], new.shape[-1]))
        return np.moveaxis(np.concatenate([old[..., :kept], new], -1), -1, place)

    def covers(self, frame: Frame, x: np.ndarray) -> np.ndarray:
        spans = [cuts[None, [0, -1]] for cuts in self.bins.cuts]
        if self.lasting and frame.time is not None:
            spans[frame.time] = np.array([[-1e300, 1e300]])
            x = np.where(np.arange(x.shape[1]) == frame.time, 0.0, x)
        return Window(tuple(spans)).contains(x)

    def at(self, frame: Frame, x: np.ndarray) -> np.ndarray:
        return np.where(self.covers(frame, x), self.values[:, self.bins.locate(x)], np.nan)


Covariate = PerBin | Surface


def read(name: str, source: Any, bins: Counts, levels: Any = None) -> Covariate:
    if isinstance(source, PerBin):  # from a saved model
        values = source.on(bins)
        if values is None:
            raise ValueError(f"The covariate {name!r} belongs to other bins. Build a new model.")
        return dataclasses.replace(source, values=values, bins=bins)
    if isinstance(source, Surface):
        return source
    if is_surface(source, bins.frame, bins.groups):
        found = surfaces.read(f"covariate {name!r}", source, bins.frame, levels)
        return found.rimmed() if isinstance(found, Raster) else found
    return PerBin.of(name, source, bins, levels)


def per_point(name: str, source: Any, size: int, levels: Any = None) -> np.ndarray:
    """One value, or one for each point, as (groups or 1, points, 1)."""
    values = labels.numbers(f"covariate {name!r}", labels.as_array(source), levels)
    if values.shape[-1:] not in ((), (size,)) or surfaces.no_data(values).any():
        raise ValueError(f"The covariate {name!r} needs one finite value, or one for each point.")
    return np.broadcast_to(values, (*values.shape[:-1], size)).reshape(-1, size, 1)


def _places(data: Counts) -> np.ndarray:
    """Points spread evenly over the window."""
    side = round(_TYPICAL ** (1 / len(data.cuts)))
    axes = []
    for axis, pairs in enumerate(data.window.intervals):
        elapsed = data.window.elapsed(axis, pairs.ravel())
        axes.append(np.interp(elapsed[-1] * (np.arange(side) + 0.5) / side, elapsed, pairs.ravel()))
    x = mesh(axes)
    x = x[data.window.contains(x)]
    return x if len(x) > side else np.r_[x, data.centres[data.volume.ravel() > 0]]


def typical(name: str, covariate: Covariate, data: Counts) -> np.ndarray:
    """A fair sample of a covariate's values where there are data."""
    if isinstance(covariate, PerBin):
        return np.broadcast_to(covariate.values, (data.rows, covariate.values.shape[1]))[
            data.informative.reshape(data.rows, -1)
        ]
    x = _places(data)
    values = covariate.at(data.frame, x)
    if np.isnan(values).any():
        refuse_missing(name, covariate, data.frame, x[np.isnan(values)])
    return values


def _raw(source: Any, data: Counts) -> Any:
    return Function(source, "").raw(data.frame, _places(data)) if callable(source) else source


def levels_of(source: Any, data: Counts) -> tuple[Any, ...]:
    """The classes of a factor."""
    if isinstance(source, PerBin | Raster):
        return source.levels or ()
    raster = not callable(source) and is_surface(source, data.frame, data.groups)
    return surfaces.levels_of(source) if raster else labels.levels_of(_raw(source, data))


def is_factor(source: Any, data: Counts) -> bool:
    """Whether a covariate holds labels, and not measurements."""
    kinds = list(source.dtypes) if hasattr(source, "columns") else [getattr(source, "dtype", "")]
    if str(kinds[0]) == "category":
        return True
    values = labels.as_array(_raw(source, data))
    return values.dtype.kind in "OUT" and any(isinstance(value, str) for value in values.flat)


def refuse_missing(name: str, covariate: Covariate, frame: Frame, x: np.ndarray) -> None:
    """Say why a covariate has no value at the first of the points `x`."""
    x = x[:1]
    place = ", ".join(f"{axis}={column[0]}" for axis, column in frame.decode(x).items())
    if isinstance(covariate, PerBin | Raster) and not covariate.covers(frame, x)[0]:
        raise ValueError(
            f"The covariate {name!r} is not known outside the range in which it was given, so it "
            f"does not cover {place}. Extend it, shrink the window, or pass its values there as "
            f"covariates={{{name!r}: ...}}."
        )
    row = ""
    if isinstance(covariate, Raster) and len(covariate.axes) == 1:
        row = f"in row {covariate.rows(frame, x)[0][0]}, "
    raise ValueError(f"The covariate {name!r} is missing {row}at {place}. {_REMEDY}")
