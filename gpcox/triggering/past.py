"""What earlier events add to the rate, for each of a response's fixed scales.

In time alone that is an exact recursion. In space, each point sums over the latest events and the
nearest, and over a stratified sample of all the rest. Either way the cost is in proportion.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from gpcox.backend import cores
from gpcox.data.counts import Counts
from gpcox.data.events import Events
from gpcox.data.windows import Window
from gpcox.triggering.response import Response

_LATEST, _NEAREST, _SAMPLED = 96, 160, 96  # parents that are summed for a point on a map
_PAIRS = 4e6  # up to this many, all pairs are
_PIECE = 50_000  # pairs at a time
_OFFSETS = 48  # by which a Gaussian's share inside a polygon is found


def decayed(times: np.ndarray, sizes: np.ndarray, rates: np.ndarray, at: np.ndarray) -> np.ndarray:
    """`sum(sizes * exp(-rate * lag))` over sorted `times` before each `at`: (at, rates, sizes)."""
    first, before = times[0] if len(times) else 0.0, np.searchsorted(times, at)
    with np.errstate(divide="ignore"):
        logs = np.log(np.vstack([np.zeros(sizes.shape[1]), sizes]))
    lags, found = np.r_[0, times - first][:, None], []
    for rate in rates:
        sums = np.logaddexp.accumulate(logs + rate * lags)[before]
        found.append(np.exp(sums - rate * (at - first)[:, None]))
    return np.stack(found, axis=1)


def released(
    times: np.ndarray, sizes: np.ndarray, rates: np.ndarray, window: Window, at: Any
) -> Any:
    """The offspring that fall in the watched time up to each `at`: (at, rates, sizes)."""
    pairs = window.intervals[-1]
    knots, index = np.unique(np.r_[pairs.ravel(), at], return_inverse=True)
    born = np.vstack([np.zeros(sizes.shape[1]), sizes.cumsum(axis=0)])[
        np.searchsorted(times, knots)
    ]
    steps = np.diff(born[:, None] - decayed(times, sizes, rates, knots), axis=0).clip(0)
    steps *= (np.diff(window.elapsed(-1, knots)) > np.diff(knots) / 2)[:, None, None]
    return np.concatenate([0 * steps[:1], steps.cumsum(axis=0)])[index[pairs.size :]]


def surviving(times: np.ndarray, rates: np.ndarray, start: float, end: float) -> np.ndarray:
    """Each event's share (events, rates) of offspring that falls between two times."""
    early, late = (np.exp(-np.outer(np.maximum(t - times, 0), rates)) for t in (start, end))
    return early - late


def watched(times: np.ndarray, rates: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """`surviving`, summed over any number of intervals: the same recursion, backwards in time."""

    def born_before(limits: np.ndarray) -> np.ndarray:
        later = decayed(-limits[::-1], np.ones((len(limits), 1)), rates, -times)[..., 0]
        return np.searchsorted(-limits[::-1], -times)[:, None] - later

    return (born_before(pairs[:, 1]) - born_before(pairs[:, 0])).clip(0)


@dataclasses.dataclass(frozen=True, eq=False)
class Past:
    """One group's events in order of time, with any that were not watched."""

    x: np.ndarray
    shares: np.ndarray  # in the marks' knots
    response: Response

    @classmethod
    def of(cls, response: Response, group: int, *parts: Events) -> Past:
        rows = [own for e in parts for own in ((e.x, e.member, e.marks), e.unwatched) if own]
        x = np.vstack([x[member == group] for x, member, _ in rows])
        marks = None
        if len(response.knots) > 1:
            if any(own[2] is None for own in rows):
                raise ValueError("The model's events have marks, so these need marks= too.")
            marks = np.concatenate([own[member == group] for _, member, own in rows])
        shares = response.shares(marks, len(x))
        if response.unseen:
            start = np.nextafter(parts[0].window.bounds[0][0], -np.inf)
            x, shares = np.r_[x, [[start]]], np.r_[shares, np.eye(shares.shape[1])[-1:]]
        order = np.argsort(x[:, -1], kind="stable")
        return cls(x[order], shares[order], response)

    @property
    def times(self) -> np.ndarray:
        return self.x[:, -1]

    @functools.cached_property
    def rates(self) -> np.ndarray:
        return np.exp(self.response.log_rates)

    @functools.cached_property
    def sds(self) -> np.ndarray:
        return np.exp(self.response.log_variances / 2)

    def along(self, axis: int, edges: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        """Each Gaussian's share (events, variances, bins) between `edges`."""
        return np.diff(ndtr((edges - self.x[rows, axis, None, None]) / self.sds[:, None]))

    def inside(self, window: Window) -> np.ndarray:
        """Each event's share (events, variances) of offspring that fall in the window's area."""
        if self.x.shape[1] == 1:
            return np.ones((len(self.x), 1))
        across, up = (self.along(a, window.intervals[a].ravel())[..., ::2].sum(-1) for a in (0, 1))
        if window.polygon is None:
            return across * up
        import shapely

        shapely.prepare(window.polygon)
        order = np.arange(_OFFSETS) + 0.5
        offsets = ndtri(np.c_[order / _OFFSETS, order * 0.618034 % 1])  # an even spread of normals
        shares = 1.0 * shapely.contains_xy(window.polygon, *self.x[:, :2].T)[:, None] + 0 * self.sds
        border = shapely.distance(
            window.polygon.boundary.simplify(np.sqrt(window.polygon.area) / 1e3),
            shapely.points(self.x[:, :2]),
        )
        rows, scales = np.nonzero(border[:, None] < 3 * self.sds)
        points = self.x[rows, None, :2] + self.sds[scales, None, None] * offsets
        sampled = shapely.contains_xy(window.polygon, points[..., 0], points[..., 1]).mean(axis=1)
        boxed = (
            ((points > np.array(window.bounds)[:2, 0]) & (points < np.array(window.bounds)[:2, 1]))
            .all(-1)
            .mean(axis=1)
        )
        shares[rows, scales] = (across * up)[rows, scales] * (sampled + 1e-9) / (boxed + 1e-9)
        return shares

    def reach(self, window: Window) -> np.ndarray:
        """The offspring in the window, (rates, knots * variances)."""
        timely = watched(self.times, self.rates, window.intervals[-1])
        sized = self.shares[:, :, None] * self.inside(window)[:, None]
        return timely.T @ sized.reshape(len(timely), self.shares.shape[1] * len(self.sds))

    def at(self, x: np.ndarray) -> np.ndarray:
        """The rate (points, scales) at unit weights."""
        size = len(self.rates) * self.shares.shape[1] * len(self.sds)
        if not len(self.x) or not len(x):
            return np.zeros((len(x), size), np.float32)
        if x.shape[1] == 1:
            found = decayed(self.times, self.shares, self.rates, x[:, 0]) * self.rates[:, None]
            return found.reshape(-1, size).astype(np.float32)
        from scipy.spatial import KDTree

        latest = int(min(max(_LATEST, _PAIRS / len(x)), len(self.x)))
        tree, found = KDTree(self.x[:, :2]), np.empty((len(x), size), np.float32)

        def fill(first: int) -> None:
            own = x[first : first + step]
            parents, weights = self._parents(own, latest, tree, np.random.default_rng(first))
            offsets = own[:, None] - self.x[parents]
            lags, squares = (
                a.astype(np.float32)[..., None]
                for a in (offsets[..., 2].clip(0), np.vecdot(offsets[..., :2], offsets[..., :2]))
            )
            rates, variances = (a.astype(np.float32) for a in (self.rates, 2 * self.sds**2))
            timely = (
                rates
                * np.exp(-np.minimum(lags * rates, 30))
                * weights[..., None].astype(np.float32)
            )
            near = np.exp(-np.minimum(squares / variances, 30)) / (np.pi * variances)
            sized = self.shares[parents].astype(np.float32)[..., None] * near[..., None, :]
            found[first : first + step] = (timely.mT @ sized.reshape(*parents.shape, -1)).reshape(
                -1, size
            )

        step = 1 + _PIECE // (latest + _NEAREST + _SAMPLED)
        with cores.quiet():
            cores.each(fill, range(0, len(x), step))
        return found

    def _parents(self, x: np.ndarray, latest: int, tree: Any, rng: Any) -> tuple[Any, Any]:
        """Rows of earlier events, with weights by which their sum stands for that of all."""
        before = np.searchsorted(self.times, x[:, 2])[:, None]
        recent, old = before - 1 - np.arange(latest), np.maximum(before - latest, 0)
        distances, near = tree.query(x[:, :2], list(range(1, min(_NEAREST, len(self.x)) + 1)))
        # Strata widen with age, and large marks take more room in them.
        knots = self.response.knots
        sizes = self.shares @ np.exp(np.minimum(self.response.tilt * (knots - knots[0]), 12))
        ends = np.r_[0, sizes.cumsum()]
        strata = latest * ((1 + ends[old] / latest) ** np.linspace(0, 1, _SAMPLED + 1) - 1)
        spots = ends[old] - strata[:, :-1] - np.diff(strata) * rng.random((len(x), _SAMPLED))
        sampled = np.clip(np.searchsorted(ends, spots) - 1, 0, len(self.x) - 1)
        far = np.linalg.norm(self.x[sampled, :2] - x[:, None, :2], axis=-1) > distances[:, -1:] * (
            1 + 1e-9
        )
        weights = [recent >= 0, near < old, far * np.diff(strata) / sizes[sampled]]
        return np.hstack([recent.clip(0), near, sampled]), np.hstack(weights)


def lagged(data: Counts, response: Response) -> np.ndarray:
    """For counts: each bin's (flat) expected offspring of its own earlier bins, (bins, rates)."""
    cuts, rates = data.cuts[-1], np.exp(response.log_rates)
    sums = decayed(cuts[1:] - 1e-9 * np.diff(cuts), known(data).T, rates, cuts[:-1])
    shares = -np.expm1(-np.outer(np.diff(cuts), rates)) * coverage(data)[..., None]
    return (np.moveaxis(sums, -1, 0) * shares).reshape(-1, len(rates))


def coverage(bins: Counts) -> np.ndarray:
    """The effort (series, periods) per unit of time. Parents and offspring are seen in step."""
    return np.nan_to_num(bins.effort).reshape(-1, bins.shape[-1]) / np.diff(bins.cuts[-1])


def known(data: Counts) -> np.ndarray:
    """The counts over their `coverage`. One that was not observed takes its neighbours' level."""
    counts, seen = (a.reshape(-1, data.shape[-1]) for a in (data.rough_counts, data.informative))
    steps, rows = np.arange(counts.shape[1]), zip(counts / np.where(seen, coverage(data), 1), seen)
    return np.array([np.interp(steps, steps[s], row[s]) if s.any() else row for row, s in rows])
