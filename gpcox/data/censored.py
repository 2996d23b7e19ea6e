"""Counts that are known only to lie in a range, written as "<5", "<=4" or "1-4"."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

WIDEST = 200  # the likelihood sums over every count in a range
RANGE = re.compile("(<=|≤|<) *([0-9]+)|([0-9]+) *(?:-|\u2013|to) *([0-9]+)")
_TRIES = 12  # a draw that misses its range this often is moved to the nearest end


def split(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The values with NaN for the ranges, and each range's flat bin, least and most: (n, 3)."""
    if values.dtype.kind not in "OUT":
        return values, None
    rest: Any = values.astype(object)
    ranges = []
    for place, value in enumerate(values.flat):
        if not isinstance(value, str) or re.fullmatch(r"\s*[\d.]+\s*", value):
            continue
        low, high = 0, -1
        if found := RANGE.fullmatch(value.strip()):
            sign, limit, first, last = found.groups()
            low, high = (0, int(limit) - (sign == "<")) if sign else (int(first), int(last))
        if not 0 <= high - low < WIDEST:
            row = np.unravel_index(place, values.shape)
            raise ValueError(
                f"The count in row {', '.join(map(str, row))} is {str(value)!r}. Give a number, "
                f"NaN, or a range of under {WIDEST} such as '<5' or '1-4'."
            )
        ranges.append((place, low, high))
        rest.flat[place] = np.nan
    return rest, np.array(ranges) if ranges else None


def filled(counts: np.ndarray, ranges: Any, draw: Callable[[], np.ndarray]) -> np.ndarray:
    """Flat counts, in which each censored one is a `draw` (..., bins) that lies in its range.

    Leaving those bins out would keep only the high counts, and bias any test.
    """
    if ranges is None:
        return counts
    (bins, low, high), first = ranges.T, draw()
    values, result = first[..., bins], np.broadcast_to(counts, first.shape).copy()
    for _ in range(_TRIES):
        if not (outside := (values < low) | (values > high)).any():
            break
        values = np.where(outside, draw()[..., bins], values)
    result[..., bins] = np.clip(values, low, high)
    return result
