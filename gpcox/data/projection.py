"""From degrees to km and back, with true areas."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

_CAP = 60.0  # degrees from its centre, where the azimuthal map stretches shapes by a third
_TRUE = 30.0  # the latitude at which a map of the world keeps shapes
_ALL_ROUND = 20.0  # degrees; longitudes that leave no wider gap go all round the globe


def checked(xy: np.ndarray) -> np.ndarray:
    if len(bad := np.flatnonzero((abs(xy) > (360 + 1e-9, 90 + 1e-9)).any(axis=1))):
        raise ValueError(
            f"Row {bad[0]} holds {xy[bad[0]].tolist()}, which is no longitude and latitude. "
            "Give longitude first, in degrees, or pass lonlat=False."
        )
    return xy


def longitudes(lon: np.ndarray) -> tuple[float, float]:
    """The shortest arc that holds them all. Its east end may lie past 180."""
    ring = np.unique(lon % 360)
    gaps = np.diff(ring, append=ring[0] + 360)
    if gaps.max() < _ALL_ROUND:
        return (0.0, 360.0) if lon.max() > 180 else (-180.0, 180.0)
    west = float(lon[abs((lon - ring[(gaps.argmax() + 1) % len(ring)] + 1) % 360 - 1).argmin()])
    return west, west + 360 - float(gaps.max())


def choose(xy: np.ndarray, gridded: bool = False) -> tuple[tuple[float, float], bool]:
    """The centre for some places, and whether the map is a cylinder, as a grid's must be."""
    (west, east), lat = longitudes(checked(xy)[:, 0]), xy[:, 1]
    middle = ((west + east) / 2, float(lat.min() + lat.max()) / 2)
    centres = [middle, (middle[0], 90.0), (middle[0], -90.0)]
    x, y = np.radians(xy.T)
    reach = [
        (np.sin(y) * np.sin(b) + np.cos(y) * np.cos(b) * np.cos(x - a)).min()
        for a, b in np.radians(centres)
    ]
    if gridded or max(reach) < np.cos(np.radians(_CAP)):
        return (middle[0], abs(middle[1]) if np.ptp(lat) < _CAP else _TRUE), True
    return centres[int(np.argmax(reach))], False


@functools.cache
def _map(centre: tuple[float, ...], cylinder: bool) -> Any:
    import pyproj

    own: dict = (
        {"proj": "cea", "lat_ts": centre[1], "over": True}
        if cylinder
        else {"proj": "laea", "lat_0": centre[1]}
    )
    return pyproj.Proj(lon_0=centre[0], ellps="WGS84", units="km", **own)


def project(xy: np.ndarray, centre: tuple[float, ...], cylinder: bool, inverse: bool) -> np.ndarray:
    """Longitudes come back within 180 degrees of the centre."""

    def near(lon: np.ndarray) -> np.ndarray:
        return np.where(
            abs(lon - centre[0]) > 180 + 1e-9, (lon - centre[0] + 180) % 360 - 180 + centre[0], lon
        )

    plane = _map(centre, cylinder)
    if not inverse:
        return np.column_stack(plane(near(checked(xy)[:, 0]), xy[:, 1].clip(-90, 90)))
    pole = plane(centre[0], 90.0)[1] * (1 - 1e-12) if cylinder else np.inf
    lon, lat = plane(xy[:, 0], xy[:, 1].clip(-pole, pole), inverse=True)
    with np.errstate(invalid="ignore"):  # a corner of the plane may lie off the globe
        return np.column_stack([near(lon), lat])
