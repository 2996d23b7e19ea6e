"""Split a kernel into the summands that go on a grid, and ask how each one behaves there."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpcox.backend.arrays import Array
from gpcox.data.grid import Grid
from gpcox.kernels import AR1, Brownian, Constant, Linear, Periodic, SquaredExponential, WhiteNoise
from gpcox.kernels.algebra import FLAT, PERSISTS, Kernel, Leaf, Product, Sum
from gpcox.priors.parameters import Slot, Values, bind
from gpcox.terms.rings import taps
from gpcox.terms.trends import Line, Walk

_LOST = 0.012  # the share of the variance that interpolation may lose
_MISSED = 0.06  # the variance of its error, over that which the densest data leave
_SMALL = 4096  # cells; under this, short length scales are cheap to allow for
_FADE = 15.0  # windows; a fade this slow changes the covariance within one by under 1%


@dataclasses.dataclass(frozen=True)
class Summand:
    """One summand of a kernel. `grouped` terms have a copy for each group."""

    name: str
    kernel: Kernel
    grouped: bool = False
    whole: Kernel | None = None  # all stationary terms together, against which errors count
    trend: Any = None  # for a linear or Brownian term: its basis class, axis and origin

    @property
    def seasonal(self) -> bool:
        return any(isinstance(leaf, Periodic) for leaf in self.kernel.leaves())

    def correlation(self, values: Values, axis: int, ndim: int, lags: Array) -> Array:
        """Of shape (samples, lags), along one axis."""
        covariance = along(self.kernel, values, axis, ndim, np.r_[0.0, lags])
        return covariance[:, 1:] / covariance[:, :1]

    def variance(self, values: Values, ndim: int) -> Array:
        return along(self.kernel, values, 0, ndim, np.zeros(1))

    def share(self, values: Values, ndim: int) -> Array:
        """This term's part (samples, 1) of the variance."""
        whole = along(self.whole or self.kernel, values, 0, ndim, np.zeros(1))
        return self.variance(values, ndim) / whole

    def wrap_error(self, values: Values, axis: int, grid: Grid, gaps: Array) -> Array:
        """The error (samples, gaps) in the correlation, if the ring closes over such a gap."""
        outline = dataclasses.replace(self, kernel=bind(self.kernel, values).map_leaves(_envelope))
        ndim, extent = len(grid.shape), float(np.ptp(grid.edges[axis]))
        near, far = (outline.correlation((), axis, ndim, lags) for lags in (gaps, gaps + extent))
        return (abs(near) + 2 * ndim * abs(far)) * self.share(values, ndim)

    def half_width(self, values: Values, axis: int, grid: Grid) -> float:
        """The typical distance over which the term changes. Infinite if it has none."""
        far = self.kernel.far(axis)
        if far in (None, FLAT) or any(isinstance(k, WhiteNoise) for k in self.kernel.leaves()):
            return math.inf
        lags = grid.spacing[axis] * 2 ** np.arange(-8, 24, 0.125)
        low = self.correlation(values, axis, len(grid.shape), lags) < 0.5
        width = float(np.median(np.where(low.any(axis=1), lags[low.argmax(axis=1)], lags[-1])))
        periods = [k.far(axis) for k in self.kernel.leaves() if isinstance(k, Periodic)]
        return min([width, *(period / 8 for period in periods if isinstance(period, float))])

    def stride_error(
        self, values: Values, axis: int, grid: Grid, stride: int, density: float
    ) -> float:
        """The harm, 1 being the most allowed, of interpolating between every `stride`-th cell."""
        ndim, step = len(grid.shape), stride * grid.spacing[axis]
        nodes, weights = np.array(list(taps(0.5, cubic=True).items())).T
        among, across = (
            along(self.kernel, values, axis, ndim, step * lags.ravel())
            for lags in (nodes[:, None] - nodes, nodes - 0.5)
        )
        # Midway between nodes: the variance that is lost, and that of the error.
        full, kept = among[:, 0], among @ np.outer(weights, weights).ravel()
        lost = ndim * abs(1 - kept / full) * self.share(values, ndim)[:, 0]
        missed = full + kept - 2 * across @ weights
        per_node = density * stride**ndim
        level = 0.97 if math.prod(grid.shape) < _SMALL else 0.8
        return float(np.quantile(np.maximum(lost / _LOST, missed * per_node / _MISSED), level))


def along(kernel: Kernel, values: Values, axis: int, ndim: int, lags: Array) -> Array:
    """A stationary kernel's covariance (samples, lags) along one axis."""
    offsets = [lags[:, None] if i == axis else 0.0 for i in range(ndim)]
    covariance = np.asarray(bind(kernel, values).at_lag(offsets))
    return np.broadcast_to(covariance, np.broadcast_shapes(covariance.shape, (len(lags), 1))).T


def _envelope(leaf: Leaf) -> Kernel:
    if isinstance(leaf, Periodic):
        return Constant(1.0).replace(scale=leaf.scale)
    return leaf.replace(rho=abs(leaf.rho)) if isinstance(leaf, AR1) else leaf


def split(
    kernel: Kernel, bounds: Sequence[tuple[float, float]], grouped: bool = False
) -> list[Summand]:
    """The terms of a resolved kernel. What cannot go on the grid is refused by name."""
    terms, axes = [], range(len(bounds))
    for part in kernel.summands():
        leaves = part.leaves()
        name = next((leaf.name or "gp" for leaf in leaves), "constant")
        if part.far(0) is None:
            terms += [Summand(name, part, grouped, trend=trend) for trend in _trends(part, bounds)]
            continue
        for axis in axes:
            if isinstance(part.far(axis), Slot):
                raise ValueError(
                    f"The Periodic kernel {name!r} has a prior on its period, which cannot go on "
                    "the grid. Give the period as a number, or multiply by a decaying kernel."
                )
            if part.far(axis) == PERSISTS:
                # Mixed periods close on no ring, so they fade, too slowly to show in the window.
                reach = _FADE * (bounds[axis][1] - bounds[axis][0])
                part = Product((part, SquaredExponential(1.0, reach, dims=(axis,))))
        terms.append(Summand(name, part, grouped))
    return terms


def together(terms: Sequence[Summand], ndim: int) -> list[Summand]:
    """The terms of one model, each aware of the others that vary."""
    varying = [
        t.kernel for t in terms if any(t.kernel.far(a) not in (None, FLAT) for a in range(ndim))
    ]
    return [dataclasses.replace(term, whole=Sum(tuple(varying))) for term in terms]


def _factors(kernel: Kernel) -> list[Kernel]:
    return (
        [f for p in kernel.parts for f in _factors(p)] if isinstance(kernel, Product) else [kernel]
    )


def _trends(kernel: Kernel, bounds: Sequence[tuple[float, float]]) -> list[Any]:
    factors = _factors(kernel)
    varying = [f for f in factors if any(f.far(axis) != FLAT for axis in range(len(bounds)))]
    leaf = varying[0]
    if len(varying) > 1 or type(leaf) not in (Linear, Brownian) or not isinstance(leaf, Linear):
        raise ValueError(
            f"{' * '.join(type(f).__name__ for f in varying)} is not stationary, so it cannot go "
            "on the grid. A CoxProcess takes stationary kernels, plus Linear and Brownian terms. "
            "Use gpcox.exact for other kernels."
        )
    axes = leaf.axes(len(bounds))
    if isinstance(leaf, Brownian) and (len(axes) > 1 or leaf.origin[0] > bounds[axes[0]][0]):
        raise ValueError(
            "Brownian goes on the grid along one axis, from an origin not after the window's "
            "start. Choose the axis with dims=, and leave origin out."
        )
    basis = Walk if isinstance(leaf, Brownian) else Line
    return [(basis, axis, origin) for axis, origin in zip(axes, leaf.origin)]
