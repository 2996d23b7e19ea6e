"""The bins that continue some counts in time."""

from typing import Any

import numpy as np

from gpcox.data.axes import is_duration
from gpcox.data.counts import Counts
from gpcox.data.windows import slack


def future_bins(data: Counts, horizon: Any, step: Any = None) -> Counts:
    """Unobserved bins from the end of the data to `horizon`, with the last known exposure."""
    index = data.frame.time_for("A forecast")
    axis, start = data.frame.axes[index], data.window.bounds[index][1]
    try:
        stop = start + axis.length(horizon)
    except (TypeError, ValueError):
        if not axis.dated or (is_duration(horizon) and not str(horizon)[:4].isdigit()):
            raise
        stop = float(axis.encode([horizon])[0])
    if not start < stop < np.inf:
        raise ValueError(f"horizon={horizon!r} must end after the data, at {axis.show(start)}.")
    first = start
    if step is None:  # continue the data's own edges, from the last before the window's end
        own, step = data.cuts[index], axis.step_of(data.cuts[index])
        first = own[own <= start + slack(own)][-1]
    edges = axis.steps(first, stop, step, align=False)
    edges = edges[max(0, np.searchsorted(edges, start + slack(edges), "right") - 1) :]
    # Months and years vary in length, so a horizon very near an edge means that edge.
    near = np.flatnonzero(abs(edges[1:] - stop) < 0.1 * axis.length(step))
    if len(near) and is_duration(horizon):
        edges, stop = edges[: near[0] + 2], edges[near[0] + 1]
    cuts = [np.clip(edges, start, stop) if i == index else c for i, c in enumerate(data.cuts)]
    bins = Counts.blank(data, cuts, data.window.along(index, start, stop), data.regions)
    place = index - len(cuts)
    latest = data.shape[place] - 1 - np.flip(data.exposure > 0, place).argmax(place, keepdims=True)
    last = np.take_along_axis(data.exposure, latest, place)
    timeless = len(data.names) + place
    names = tuple(None if axis == timeless else n for axis, n in enumerate(data.names))
    return bins.replace(
        exposure=bins.exposure * last, weighted=data.weighted, relative=data.relative, names=names
    )
