"""The precision to which events were recorded. A date with no time of day stands for the day."""

from typing import Any

import numpy as np

from gpcox.data.axes import Axis, Frame
from gpcox.data.windows import Window, bin_index, slack

_CALENDAR = {"Y": "1 year", "M": "1 month", "D": "1 day", "h": "1 hour", "m": "1 minute"}
_TIED = (0.005, 0.1)  # the share of tied events from which a step matters, and is surely there
_SHORT_GAP = 0.25  # the quantile of the gaps over which a tie is spread


def tick(axis: Axis, x: np.ndarray) -> str | float | None:
    """The step to which `x` was rounded: a duration, a number, or None if it does not matter."""
    step = _lattice(x)
    if axis.dated and len(x):
        dates = axis.decode(x[:: max(1, len(x) // 100_000)], clock=True)
        for code, name in _CALENDAR.items():
            # A few round dates may be chance, so months and years need more evidence.
            enough = code not in "YM" or len(np.unique(dates)) >= 3 or len(dates) > 20
            if enough and (dates == dates.astype(f"M8[{code}]")).all():
                months = np.unique(dates.astype("M8[M]").astype(int))
                if (
                    code == "M"
                    and len(months) > 3
                    and (every := np.gcd.reduce(np.diff(months))) > 1
                ):
                    return f"{every} months"
                coarser = step is not None and code not in "YM" and step > 1.5 * axis.length(name)
                return step if coarser else name
    return step


def _lattice(x: np.ndarray) -> float | None:
    """The common step of values that are often tied."""
    values = np.unique(x)
    if len(values) < 5:
        return None
    gaps, ties = np.diff(values), len(x) - len(values)
    # A few ties come of rounding if gaps of one step are commoner still.
    by_chance = _TIED[0] * len(x) < ties < np.count_nonzero(gaps < 1.5 * gaps.min())
    if ties < _TIED[1] * len(x) and not by_chance:
        return None
    for divisor in range(1, 8):
        step = gaps.min() / divisor
        multiples = np.rint(gaps / step)
        step = gaps.sum() / multiples.sum()
        if step > 100 * slack(values) and abs(gaps / step - multiples).max() < 0.02:
            return float(step)
    return None


def _ends(axis: Axis, x: np.ndarray, step: str | float) -> np.ndarray:
    """Where the recording step that starts at each `x` ends."""
    if not str(step).endswith(("year", "month", "months", "day")):
        return x + axis.length(step)
    edges = axis.steps(x.min(), x.max() + 1.5 * axis.length(step), step, align=False)
    return edges[bin_index(edges, x) + 1]


def span(axis: Axis, x: np.ndarray, step: str | float | None) -> tuple[float, float]:
    """From the first event to the end of the last event's step."""
    if not len(x):
        return 0.0, 0.0
    last = x.max(keepdims=True)
    return float(x.min()), float((_ends(axis, last, step) if step else last)[0])


def include_last_step(window: Window, frame: Frame, x: np.ndarray, ticks: Any) -> Window:
    """An interval that ends on the date of an event runs to the end of that date."""
    intervals = [pairs.copy() for pairs in window.intervals]
    for axis, pairs, values, step in zip(frame.axes, intervals, x.T, ticks):
        if axis.dated and step:
            ends = pairs[:, 1]
            hit = np.isin(ends, values) & ~np.isin(ends, pairs[:, 0])
            if hit.any():
                limit = np.r_[pairs[1:, 0], np.inf][hit]
                ends[hit] = np.minimum(_ends(axis, ends[hit], step), limit)
    return Window(tuple(intervals), window.polygon)


def _untied(times: np.ndarray, end: float) -> np.ndarray:
    """Events at one instant came too quickly to tell apart. This puts them a short gap apart."""
    values, home = np.unique(times, return_inverse=True)
    if len(values) in (1, len(times)):
        return times
    gaps = np.diff(values, append=end)
    shifts = np.minimum(gaps, np.quantile(gaps[:-1], _SHORT_GAP))[home]
    order = np.argsort(home, kind="stable")
    rank = np.empty(len(times))
    rank[order] = np.arange(len(times)) - np.searchsorted(home[order], home[order])
    return times + shifts * rank / np.bincount(home)[home]


def spread(events: Any, untie: bool) -> np.ndarray:
    """Each event at a seeded random place within its step, and within the window."""
    rng, x = np.random.default_rng(0), events.x.copy()
    for i, (axis, step) in enumerate(zip(events.frame.axes, events.ticks)):
        if step is None:
            continue
        pairs, start, width = events.window.intervals[i], x[:, i], axis.length(step)
        end = _ends(axis, start, step)
        if not axis.dated and start.max() > pairs[-1, 1] - 0.01 * width:
            start, end = start - width / 2, end - width / 2  # rounded to the nearest, not down
        home = np.maximum(np.searchsorted(pairs[:, 0] - slack(pairs), x[:, i], "right") - 1, 0)
        start, end = np.maximum(start, pairs[home, 0]), np.minimum(end, pairs[home, 1])
        # An event dated at the very end of the window has only the step before it.
        start = np.where(end - start < 1e-6 * width, np.maximum(end - width, pairs[home, 0]), start)
        x[:, i] = start + (end - start) * rng.random(len(x))
    if untie and (time := events.frame.time) is not None and events.ticks[time] is None:
        x[:, time] = _untied(x[:, time], events.window.bounds[time][1])
    if untie or events.window.polygon is not None:
        return np.where(events.window.contains(x)[:, None], x, events.x)
    return x
