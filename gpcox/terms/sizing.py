"""Size the basis of a kernel's summand to suit its likely parameters, and measure its flaws."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpcox.backend.arrays import Array
from gpcox.backend.hartley import fast_size
from gpcox.data.axes import Frame
from gpcox.data.grid import Grid, check_size
from gpcox.kernels import Periodic
from gpcox.kernels.algebra import DECAYS, FLAT
from gpcox.priors.parameters import Values
from gpcox.terms.bases import Basis
from gpcox.terms.rings import Cycle, Padded, Tiled
from gpcox.terms.summands import Summand
from gpcox.terms.torus import Torus
from gpcox.terms.trends import Walk

WRAP = 0.008  # of the variance, for wrap-around; the model promises 1%
# On one axis and on several. A long tail is cheap to pad for only on one.
_PADDED_FOR = (0.9, 0.75)  # the share of the likely values for which a new basis is padded
_TAIL = (0.9, 0.7)  # the quantile at which an old one's wrap-around is judged
_FEW_NODES = 256  # not worth thinning
_LIGHTER = 0.55  # thinned nodes must save this much to repay their interpolation
_STRIDE_MARGIN = 0.6  # a new stride leaves room for the length scale to shorten
# A season is copied from cell to cell, not interpolated, if
_PERIOD_ERROR = 2e-4  # its period is this near to a whole number of cells,
_CLOCK_CHANGES = 16  # the clock changes at most this often,
_SLIP = 0.15  # no cell is further from its node than this share of the season's features,
_TILE_RESOLUTION = 1.4  # and those features span this many cells.


class Flaws(NamedTuple):
    """The errors of a discretisation, at some likely values of the parameters."""

    wrap: float = 0.0  # the share of the variance that wraps round, typically
    wrap_tail: float = 0.0  # and for the longer length scales
    blur: float = 0.0  # the harm of interpolating between nodes, 1 being the most allowed


@dataclasses.dataclass(frozen=True)
class Plan:
    """Where terms are laid out, and what bears on their size."""

    grid: Grid
    groups: int = 1
    padding: Sequence[float] | None = None  # on each side; None for automatic
    widths: Sequence[float] | None = None  # of a bin along each axis, if it spans many cells
    density: float = 0.0  # events in a cell, where they are dense
    frame: Frame | None = None  # whose local clock the seasons follow
    coarsen: bool = True  # whether a smooth term may have fewer nodes than cells
    tail: float | None = None  # the share of the likely values to pad for, if not the usual

    def basis(self, term: Summand, values: Values) -> Basis:
        level = self.tail or _PADDED_FOR[len(self.grid.shape) > 1]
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
        if fine.size < _FEW_NODES or self.padding is not None or not self.coarsen:
            return fine
        # A long length scale needs much padding but few nodes.
        coarse = torus(True)
        return coarse if coarse.size < _LIGHTER * fine.size else fine

    def _ring(self, term: Summand, values: Values, axis: int, level: float, coarse: bool) -> Any:
        grid, far = self.grid, term.kernel.far(axis)
        cells, step, centres = grid.shape[axis], grid.spacing[axis], grid.centres(axis)
        if far == FLAT:
            return None
        if far != DECAYS:
            return self._season(term, values, axis)
        if self._closes(axis):
            return Padded(
                float(centres[0]), step, self._response(axis, cells, step), cells, cells, 1, False
            )
        stride = 1
        for wider in (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024) if coarse else ():
            if term.stride_error(values, axis, grid, wider, self.density) > _STRIDE_MARGIN:
                break
            stride = wider
        if self.padding is None:
            gaps = cells * step * 2 ** np.arange(-6, 10, 1 / 3)
            enough = np.quantile(term.wrap_error(values, axis, grid, gaps), level, axis=0) < WRAP
            gap = gaps[enough.argmax() if enough.any() else -1]
        else:
            gap = 2 * self.padding[axis]
        size = fast_size(math.ceil((cells + gap / step) / stride - 1e-6) + 3 * (stride > 1))
        check_size(size / (1 if coarse or self.padding else 8), "The padded grid")
        response = self._response(axis, size, step * stride)
        return Padded(float(centres[0]), step * stride, response, size, cells, stride, stride > 1)

    def _closes(self, axis: int) -> bool:
        """Whether an axis goes all round the globe, so that its ends must meet."""
        length = np.inf if axis or self.frame is None else self.frame.circumference
        return bool(np.ptp(self.grid.edges[axis]) > length - self.grid.spacing[axis] / 2)

    def _season(self, term: Summand, values: Values, axis: int) -> Any:
        period, clock = term.kernel.far(axis), self.grid.centres(axis)
        clock = clock if self.frame is None else self.frame.axes[axis].clock(clock)
        size = max(1, round(period / self.grid.spacing[axis]))
        nodes = (clock - clock[0]) / period * size
        starts = np.flatnonzero(np.diff(np.rint(nodes), prepend=-2) != 1)
        slip = abs(nodes - np.rint(nodes)).max() * period / size
        width = term.half_width(values, axis, self.grid)
        whole = abs(size * self.grid.spacing[axis] / period - 1) < _PERIOD_ERROR
        if (
            whole
            and 3 < size < len(clock)
            and len(starts) <= _CLOCK_CHANGES
            and slip < _SLIP * width
            and width > _TILE_RESOLUTION * period / size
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

    def _cycle_size(self, term: Summand, values: Values, axis: int) -> int:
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

    def flaws(self, term: Summand, basis: Basis, values: Values) -> Flaws:
        wraps, blurs, grid = [np.zeros(1)], [0.0], self.grid
        for axis, ring in enumerate(getattr(basis, "rings", ())):
            if isinstance(ring, Cycle):
                blurs.append(self._cycle_size(term, values, axis) / ring.size / 2)
            if isinstance(ring, Padded) and not self._closes(axis):
                wraps.append(term.wrap_error(values, axis, grid, np.array([ring.gap]))[:, 0])
                if ring.stride > 1:
                    blurs.append(term.stride_error(values, axis, grid, ring.stride, self.density))
        worst = np.max(np.broadcast_arrays(*wraps), axis=0)
        wrap, tail = np.quantile(worst, [0.5, _TAIL[len(grid.shape) > 1]]).tolist()
        return Flaws(wrap, tail, max(blurs))
