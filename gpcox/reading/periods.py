"""From the labels of rows to the edges of the bins that they stand for."""

import math
import re
from typing import Any

import numpy as np

from gpcox.data.axes import Axis
from gpcox.data.events import MAX_BINS
from gpcox.reading.request import Request

_DAY = np.timedelta64(1, "D")
_BUSINESS = 4  # days from a month's end within which its last working day lies
_RUN = 4  # equal wider gaps in a row, which are a change of spacing and no chance


def centred(name: str, x: np.ndarray) -> np.ndarray:
    """Edges of equal bins, of which the sorted values `x` are some of the centres."""
    if (edges := _lattice(x)) is None:
        raise ValueError(f"With count=, the values of {name!r} must be the centres of equal bins.")
    return edges - (edges[1] - edges[0]) / 2


def _lattice(x: np.ndarray) -> np.ndarray | None:
    gaps = np.diff(x)
    multiples = np.rint(gaps / gaps.min())
    if abs(gaps / gaps.min() - multiples).max() >= 0.05 or multiples.sum() >= MAX_BINS:
        return None
    return x[0] + np.ptp(x) / multiples.sum() * np.arange(multiples.sum() + 2)


def _months(axis: Axis, x: np.ndarray, ends: bool | None) -> np.ndarray | None:
    """Edges of whole months, if the times are all on one date of the month or at its end."""
    clock = axis.decode(x, clock=True)
    months, days = clock.astype("M8[M]"), clock.astype("M8[D]")
    step, date = int(np.gcd.reduce(np.diff(months).astype(int))), (days - months).astype(int)
    last = ((days + _BUSINESS * _DAY).astype("M8[M]") > months).all()
    weeks = np.ptp(np.diff(days)) == np.timedelta64(0) and np.diff(days)[0].astype(int) == 28
    if not step or weeks or np.diff(x).min() < axis.length("25 days"):
        return None
    if not (last or np.ptp(date) == 0 or date.max() < _BUSINESS):
        return None
    back = np.timedelta64((step - 1) * bool(last if ends is None else ends), "M")
    first, stop = axis.from_clock(months[[0, -1]] - back)
    return axis.steps(first, stop + axis.length("1 hour"), f"{step} months", align=False)


def timed(axis: Axis, x: np.ndarray, name: str, request: Request) -> tuple[np.ndarray, float]:
    """The edges for the sorted times `x`, and a shift that puts each time inside its bin."""
    gaps, ends = np.diff(x), request.period_end
    if ends is None and re.search(r"(\b|week|month|year|period)end(ing|ed)?(\b|date)", name):
        request.notes.append(
            f"Took {name!r} as the end of each period. If not, pass period_end=False."
        )
        ends = True
    if axis.dated and (edges := _months(axis, x, ends)) is not None:
        return edges, 0.01 * gaps.min()
    clock = axis.decode(x, clock=True)
    daily = axis.dated and (clock == clock.astype("M8[D]")).all()
    if axis.dated and not daily and axis.zone is None and gaps.min() > axis.length("22 hours"):
        hours = set(np.rint(gaps / axis.length("hour")) % 24)
        if hours - {0} and hours <= {0, 1, 23}:
            raise ValueError("The rows cross a clock change. Name their zone with timezone=.")
    multiples = np.rint(gaps / gaps.min())
    runs = np.lib.stride_tricks.sliding_window_view(np.r_[multiples, [1] * _RUN], _RUN)
    changes = ((np.ptp(runs, axis=1) == 0) & (runs[:, 0] > 1)) & (request.missing is None)
    if changes.any() and ends is None:
        raise ValueError(
            f"The rows' spacing changes at {axis.show(x[changes.argmax()])}. If each counts all "
            "since the row before, pass period_end=True, and if all until the next, "
            "period_end=False. If the bins between have no rows, pass "
            "missing='unobserved' or missing='zero'."
        )
    if daily and ends:  # a period runs to the end of its last day
        x = axis.from_clock(clock + _DAY)
    edges = None if changes.any() else _lattice(x)
    if daily and not changes.any():
        days = np.diff(clock.astype("M8[D]")).astype(int)
        if days.min() < 2 * (step := int(np.gcd.reduce(days))):
            start = axis.from_clock(axis.decode(x[:1], clock=True) - step * bool(ends) * _DAY)[0]
            edges = axis.steps(
                start, x[-1] + (not ends) * axis.length("1 hour"), f"{step} days", align=False
            )
    elif edges is not None and ends:
        edges = edges - (edges[1] - edges[0])
    if edges is None:
        edges = np.r_[x[0] - gaps[0], x] if ends else np.r_[x, x[-1] + gaps[-1]]
    return edges, (-0.01 if ends and not daily else 0.01) * gaps.min()


def extended(axis: Axis, cuts: np.ndarray, start: float, end: float) -> np.ndarray:
    """Continue the rows' bins to fill the window, whose start or end may be NaN."""
    step = axis.step_of(cuts)
    width = axis.length(step)
    before = math.floor(np.fmax((cuts[0] - start) / width + 0.1, 0))
    # Calendar steps start from the month or day that holds the given time.
    nudge = axis.length("3 days" if "month" in step else "3 hours") if isinstance(step, str) else 0
    earlier = axis.steps(cuts[0] - before * width + nudge, cuts[0] + width, step, align=False)
    later: Any = (
        axis.steps(cuts[-1], end, step, align=False)[1:] if end > cuts[-1] + 0.5 * width else []
    )
    return np.r_[earlier[earlier < cuts[0] - width / 2], cuts, later]
