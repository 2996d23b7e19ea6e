"""Line transects: the strips that were searched, and the sightings in each."""

from typing import Any

import numpy as np
import shapely
from shapely.geometry import shape

_PIECES = 200  # long lines are cut into about this many in all, so that the rate varies along them


def _segments(lines: Any) -> np.ndarray:
    """The ends (n, 2, 2) of the straight stretches of any lines."""
    lines = getattr(lines, "__geo_interface__", lines)
    if isinstance(lines, dict):
        lines = [shape(f.get("geometry", f)) for f in lines.get("features", [lines])]
    if not any(hasattr(line, "geom_type") for line in np.asarray(lines, object).flat):
        ends = np.asarray(lines, float)
        if ends.shape[1:] not in ((4,), (2, 2)) or not np.isfinite(ends).all():
            raise ValueError(
                f"The lines have shape {ends.shape}, or a missing value. Give LineStrings, or a "
                "row of x0, y0, x1, y1 for each straight stretch."
            )
        return ends.reshape(-1, 2, 2)
    paths = [shapely.get_coordinates(line) for line in shapely.get_parts(lines)]
    return np.concatenate([np.stack([path[:-1], path[1:]], axis=1) for path in paths])


def strips(lines: Any, width: float, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The strips within `width` of the lines, and the strip in which each point `x` was seen."""
    ends = _segments(lines)
    lengths = np.linalg.norm(ends[:, 1] - ends[:, 0], axis=1)
    longest = max(lengths.sum() / _PIECES, 2 * width)
    pieces = []
    for (start, stop), length in zip(ends[lengths > 0], lengths[lengths > 0]):
        knots = np.linspace(start, stop, int(np.ceil(length / longest)) + 1)
        pieces += list(shapely.linestrings(np.stack([knots[:-1], knots[1:]], axis=1)))
    (_, nearest), distance = shapely.STRtree(pieces).query_nearest(
        shapely.points(x), return_distance=True, all_matches=False
    )
    if len(far := np.flatnonzero(distance > 2 * width)):  # positions are rougher than distances
        raise ValueError(
            f"The sighting in row {far[0]} lies {distance[far[0]]:g} from the nearest line, but "
            f"width={width:g}. Give points, lines and width in the same unit."
        )
    return shapely.buffer(pieces, width, cap_style="flat"), nearest
