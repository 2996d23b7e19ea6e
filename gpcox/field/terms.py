"""Split a kernel into terms, and size each term's basis to suit its likely parameters."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpcox.arrays import Array
from gpcox.field.bases import Basis, Slope, Walk
from gpcox.field.grid import Grid, check_size
from gpcox.field.hartley import fast_size
from gpcox.field.rings import Cycle, Padded, Tiled, taps
from gpcox.field.spectral import Torus
from gpcox.kernels import AR1, Brownian, Constant, Linear, Periodic, SquaredExponential, WhiteNoise
from gpcox.kernels.algebra import DECAYS, FLAT, PERSISTS, Kernel, Leaf, Product, Sum
from gpcox.kernels.parameters import Slot, bind

TOLERANCE = 0.008  # of the variance, for wrap-around; the model promises 1%
Values = Sequence[Array]  # per free parameter, a sample of its likely values


@dataclasses.dataclass(frozen=True)
class Term:
    """One summand of a kernel. `grouped` terms have a copy for each group."""

    name: str
    kernel: Kernel
    grouped: bool = False
    whole: Kernel | None = None  # all stationary terms together, against which errors count
    trend: Any = None  # for a linear or Brownian term: its basis class, axis and origin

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
        # Short length scales are cheap to allow for, unless the grid is large.
        level = 0.97 if math.prod(grid.shape) < 4096 else 0.8
        return float(np.quantile(np.maximum(lost / 0.012, missed * per_node / 0.06), level))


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
) -> list[Term]:
    """The terms of a resolved kernel. What cannot go on the grid is refused by name."""
    terms, axes = [], range(len(bounds))
    for part in kernel.summands():
        leaves = part.leaves()
        name = next((leaf.name or "gp" for leaf in leaves), "constant")
        if part.far(0) is None:
            terms += [Term(name, part, grouped, trend=trend) for trend in _trends(part, bounds)]
            continue
        for axis in axes:
            if isinstance(part.far(axis), Slot):
                raise ValueError(
                    f"The Periodic kernel {name!r} has a prior on its period, which cannot go on "
                    "the grid. Give the period as a number, or multiply by a decaying kernel."
                )
            if part.far(axis) == PERSISTS:
                # Mixed periods close on no ring, so they fade, too slowly to show in the window.
                reach = 15.0 * (bounds[axis][1] - bounds[axis][0])
                part = Product((part, SquaredExponential(1.0, reach, dims=(axis,))))
        terms.append(Term(name, part, grouped))
    return terms


def together(terms: Sequence[Term], ndim: int) -> list[Term]:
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
    basis = Walk if isinstance(leaf, Brownian) else Slope
    return [(basis, axis, origin) for axis, origin in zip(axes, leaf.origin)]


@dataclasses.dataclass(frozen=True)
class Site:
    """Where terms are laid out, and what bears on their size."""

    grid: Grid
    groups: int = 1
    padding: Sequence[float] | None = None  # on each side; None for automatic
    widths: Sequence[float] | None = None  # of a bin along each axis, if it spans many cells
    density: float = 0.0  # events in a cell, where they are dense
    clock: Callable[[int, Array], Array] = lambda axis, x: x

    def basis(self, term: Term, values: Values, level: float | None = None) -> Basis:
        """Padded for a share `level` of the values. A long tail is cheap only in one dimension."""
        level = level or (0.9 if len(self.grid.shape) == 1 else 0.75)
        copies, grid = self.groups if term.grouped else 1, self.grid
        if term.trend is not None:
            kind, axis, origin = term.trend
            return kind(
                copies,
                origin,
                abs(grid.centres(axis) - origin) if kind is Walk else grid.centres(axis) - origin,
                axis,
                len(grid.shape),
            )
        axes = range(len(grid.shape))

        def torus(coarse: bool) -> Torus:
            return Torus(copies, tuple(self._ring(term, values, a, level, coarse) for a in axes))

        fine = torus(False)
        if fine.size < 256 or self.padding is not None:
            return fine
        # A long length scale needs much padding but few nodes.
        coarse = torus(True)
        return coarse if coarse.size < 0.55 * fine.size else fine

    def _ring(self, term: Term, values: Values, axis: int, level: float, coarse: bool) -> Any:
        grid, far = self.grid, term.kernel.far(axis)
        cells, step, centres = grid.shape[axis], grid.spacing[axis], grid.centres(axis)
        if far == FLAT:
            return None
        if far != DECAYS:
            return self._season(term, values, axis)
        stride = 1
        for wider in (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024) if coarse else ():
            if term.stride_error(values, axis, grid, wider, self.density) > 0.6:
                break
            stride = wider
        if self.padding is None:
            gaps = cells * step * 2 ** np.arange(-6, 10, 1 / 3)
            enough = (
                np.quantile(term.wrap_error(values, axis, grid, gaps), level, axis=0) < TOLERANCE
            )
            gap = gaps[enough.argmax() if enough.any() else -1]
        else:
            gap = 2 * self.padding[axis]
        size = fast_size(math.ceil((cells + gap / step) / stride - 1e-6) + 3 * (stride > 1))
        check_size(size / (1 if coarse or self.padding else 8), "The padded grid")
        response = self._response(axis, size, step * stride)
        return Padded(float(centres[0]), step * stride, response, size, cells, stride, stride > 1)

    def _season(self, term: Term, values: Values, axis: int) -> Any:
        period, clock = term.kernel.far(axis), self.clock(axis, self.grid.centres(axis))
        size = max(1, round(period / self.grid.spacing[axis]))
        nodes = (clock - clock[0]) / period * size
        starts = np.flatnonzero(np.diff(np.rint(nodes), prepend=-2) != 1)
        slip = abs(nodes - np.rint(nodes)).max() * period / size
        width = term.half_width(values, axis, self.grid)
        whole = abs(size * self.grid.spacing[axis] / period - 1) < 2e-4
        if (
            whole
            and 3 < size < len(clock)
            and len(starts) <= 16
            and slip < 0.15 * width
            and width > 1.4 * period / size
        ):
            runs = zip(
                (np.rint(nodes[starts]) % size).astype(int).tolist(),
                np.diff([*starts, len(clock)]).tolist(),
            )
            return Tiled(
                clock[0],
                period / size,
                self._response(axis, size, period / size),
                size,
                tuple(runs),
            )
        size = self._cycle_size(term, values, axis)
        left, share = np.divmod((clock - clock[0]) / period * size, 1)
        response = self._response(axis, size, period / size)
        return Cycle(clock[0], period / size, response, size, (left % size).astype(np.int32), share)

    def _cycle_size(self, term: Term, values: Values, axis: int) -> int:
        alone = sum(term.kernel.far(i) != FLAT for i in range(len(self.grid.shape))) == 1
        rough = not all(
            getattr(leaf, "smooth", True)
            for leaf in term.kernel.leaves()
            if isinstance(leaf, Periodic)
        )
        nodes = (
            (64 if rough else 16 if alone else 12)
            * term.kernel.far(axis)
            / term.half_width(values, axis, self.grid)
        )
        return int(np.clip(2 ** math.ceil(math.log2(nodes)), 256 if alone else 32, 4096))

    def _response(self, axis: int, size: int, spacing: float) -> Array:
        step = self.grid.spacing[axis]
        width = step if self.widths is None else self.widths[axis]
        return np.sinc(np.fft.fftfreq(size, spacing) * math.sqrt(max(width**2 - step**2, 0))) ** 2

    def wrap_error(self, term: Term, basis: Basis, values: Values) -> Array:
        """For each sample of the parameters, the largest error that wrap-around causes."""
        errors = [
            term.wrap_error(values, axis, self.grid, np.array([ring.gap]))[:, 0]
            for axis, ring in enumerate(getattr(basis, "rings", ()))
            if isinstance(ring, Padded)
        ]
        return np.max(errors, axis=0) if errors else np.zeros(1)

    def blur(self, term: Term, basis: Basis, values: Values) -> float:
        """The harm that interpolation does, 1 being the most allowed."""
        errors = [
            term.stride_error(values, axis, self.grid, ring.stride, self.density)
            for axis, ring in enumerate(getattr(basis, "rings", ()))
            if isinstance(ring, Padded) and ring.stride > 1
        ]
        return max(errors, default=0.0)

    def suits(self, term: Term, basis: Basis, values: Values) -> bool:
        """Whether a basis is good enough to keep. This asks less than `basis` provides."""
        for axis, ring in enumerate(getattr(basis, "rings", ())):
            if isinstance(ring, Cycle) and 2 * ring.size < self._cycle_size(term, values, axis):
                return False
        if self.blur(term, basis, values) > 1:
            return False
        typical, high = np.quantile(
            self.wrap_error(term, basis, values), [0.5, 0.9 if len(self.grid.shape) == 1 else 0.7]
        )
        return self.padding is not None or bool(typical < TOLERANCE and high < 0.05)
