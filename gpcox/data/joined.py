"""A data set with later rows added."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from gpcox.data.counts import Counts
from gpcox.data.events import Events
from gpcox.data.future import future_bins
from gpcox.data.reframe import reframe
from gpcox.data.windows import Window, slack


def joined(old: Events | Counts, new: Any) -> Events | Counts:
    """`new` is of the same kind, or for `Counts`, the counts of the next bins."""
    time = old.frame.time_for("An update")
    if isinstance(old, Counts) and not isinstance(new, Events | Counts):
        new = _continued(old, new, time)
    if isinstance(new, Events) and new.groups and set(new.groups) <= set(old.groups or ()):
        places = np.array([old.groups.index(group) for group in new.groups])  # type: ignore[union-attr]
        new = copy.copy(new)
        new.groups, new.member = old.groups, places[new.member]
    if type(new) is not type(old) or new.groups != old.groups:
        raise ValueError(
            f"The new rows {new!r:.80} must be {type(old).__name__} with the groups {old.groups}."
        )
    new = reframe("of new rows", new, old.frame)
    return _events(old, new, time) if isinstance(old, Events) else _counts(old, new, time)


def _continued(old: Counts, values: Any, time: int) -> Counts:
    place, width = time - len(old.cuts), float(np.median(np.diff(old.cuts[time])))
    if hasattr(values, "columns") and np.asarray(values).dtype == object:
        raise TypeError("Give just the new counts, or read a table of new rows with gpcox.read.")
    values = [values] if np.ndim(values) == 0 else values
    bins = future_bins(old, width * (np.shape(values)[place] + 1.5))
    cuts = list(bins.cuts)
    cuts[time] = cuts[time][: np.shape(values)[place] + 1]
    new = Counts.blank(old, cuts, old.window.along(time, *cuts[time][[0, -1]]), old.regions)
    new = new.replace(names=bins.names, weighted=old.weighted, relative=old.relative)
    new._count(values)
    return new.replace(exposure=bins.exposure.take(range(len(cuts[time]) - 1), place))


def _window(old: Any, new: Any, time: int) -> Window:
    """Watched whenever either was."""
    pairs = np.vstack([old.window.intervals[time], new.window.intervals[time]])
    pairs = pairs[pairs[:, 0].argsort()]
    ends = np.maximum.accumulate(pairs[:, 1])
    opens = np.r_[True, pairs[1:, 0] > ends[:-1] + slack(pairs.ravel())]
    intervals = list(old.window.intervals)
    intervals[time] = np.column_stack([pairs[opens, 0], ends[np.r_[opens[1:], True]]])
    return Window(tuple(intervals), old.window.polygon)


def _events(old: Events, new: Any, time: int) -> Events:
    axis, end = old.frame.axes[time], old.window.bounds[time][1]
    if (start := new.window.bounds[time][0]) < end - slack(np.array(old.window.bounds[time])):
        raise ValueError(
            f"The new events start at {axis.show(start)}, before the old end at {axis.show(end)}. "
            "Give only later events, with a window from that end."
        )
    whole = copy.copy(old)
    if len(new) and start == new.x[:, time].min():  # no window was given: the watch went on
        new = copy.copy(new)
        new.window = old.window.along(time, end, new.window.bounds[time][1])
    whole.window = _window(old, new, time)
    if not whole.window.contains(new.x).all() or new.trials != old.trials:
        raise ValueError("The new events must lie in the same area, and have as many trials.")
    if (old.marks is None) != (new.marks is None):
        raise ValueError("The new events must have marks if the old do, and otherwise none.")
    marks = None if old.marks is None else np.r_[old.marks, new.marks]
    whole._store(np.vstack([old.x, new.x]), np.r_[old.member, new.member], marks)
    return whole


def _counts(old: Counts, new: Any, time: int) -> Counts:
    """Bins that both hold take the new count. Any between the two are unobserved."""
    axis, place, near = old.frame.axes[time], time - len(old.cuts), 4 * slack(old.cuts[time])
    others = [pair for i, pair in enumerate(zip(old.cuts, new.cuts)) if i != time]
    if any(a.shape != b.shape or not np.allclose(a, b) for a, b in others) or (
        old.regions != new.regions or (old.weighted, old.relative) != (new.weighted, new.relative)
    ):
        raise ValueError("The new counts must have the same places, and an exposure if the old do.")
    edges = np.union1d(old.cuts[time], new.cuts[time])
    edges = edges[np.r_[True, np.diff(edges) > near]]
    cuts = [edges if i == time else own for i, own in enumerate(old.cuts)]
    whole = Counts.blank(old, cuts, _window(old, new, time), old.regions)
    numbers, ranges = np.arange(whole.counts.size).reshape(whole.shape), np.zeros((0, 3), int)
    whole.exposure *= np.nan if old.weighted else 1
    for part in (old, new):
        first = np.searchsorted(edges, part.cuts[time] - near)
        if (np.diff(first) != 1).any():
            raise ValueError(
                f"The new bins, from {axis.show(new.cuts[time][0])}, overlap the old ones with "
                "other edges. Give them the same edges."
            )
        bins = numbers.take(first[:-1], place).ravel()
        for key in ("counts", "exposure", "live"):
            getattr(whole, key).flat[bins] = getattr(part, key).ravel()
        ranges = ranges[~np.isin(ranges[:, 0], bins)]
        if part.ranges is not None:
            ranges = np.vstack([ranges, np.c_[bins[part.ranges[:, 0]], part.ranges[:, 1:]]])
    names = tuple(None if i == len(old.names) + place else n for i, n in enumerate(old.names))
    kept = {"weighted": old.weighted, "relative": old.relative, "names": names}
    return whole.replace(ranges=ranges if len(ranges) else None, **kept)
