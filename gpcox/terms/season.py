"""A season of any shape, which may drift from one period to the next.

Its shape is a sum of harmonics `h = 1, 2, ...` of the period, with sd in proportion to
`h^-smoothness`. Each one's coefficient follows an autoregression, written as cosines over the
window. So a season needs no padding, and has at most one latent for each bin.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, Self

import numpy as np
import numpyro.distributions as dist

from gpcox.backend.arrays import Array, Module, namespace, static
from gpcox.backend.hartley import hartley, unfold
from gpcox.backend.maps import Sparse, flat
from gpcox.priors.parameters import Values, bind
from gpcox.terms.base import Block, Context, Term
from gpcox.terms.bases import Basis, Independent, Seeds
from gpcox.terms.gp import OnGrid
from gpcox.terms.sizing import Plan
from gpcox.terms.trends import along, profile

_PRIORS = {  # the median, and the sd in logs
    "scale": (0.2, 1.3),
    "smoothness": (1.1, 0.3),  # 0.5 is nearly a value of its own for each phase, and 2 a sine
    "drift": (0.05, 0.8),  # a shape then lasts for some hundred periods
}
_MOST_PHASES = (366, 168)  # for counts, each day of the year; for events, each hour of the week
_MOST_STAGES = 24  # shapes across the window; a drift is slow, so more would add nothing
_GROWTH = 1.2  # of the steps between shapes beyond the window, so that any reach takes few


@dataclasses.dataclass(frozen=True, eq=False)
class Season(Term):
    """A pattern that repeats every `period`, and averages 0 in the log rate.

    `scale` is its sd. Harmonic `h` has an sd in proportion to `h^-smoothness`. `drift` is the
    share by which the shape changes in one period, and may be 0. Each of the three is a number, a
    NumPyro prior, or left out.
    """

    period: Any
    scale: Any = None
    smoothness: Any = None
    drift: Any = None
    only: Any = dataclasses.field(default=None, kw_only=True)

    def blocks(self, name: str, context: Context) -> list[Block]:
        axis = context.data(None).frame.time_for("A season")
        period = context.domain.length(self.period, axis)
        if isinstance(self.period, bool) or not 0 < period < math.inf:
            raise ValueError(f"The period {self.period!r} must be a length, such as '1 year'.")
        given = {}
        for key, (median, sd) in _PRIORS.items():
            value = getattr(self, key)
            if not (value is None or isinstance(value, dist.Distribution) or 0 <= value < math.inf):
                raise ValueError(f"{key}={value!r} must be 0 or more, or a NumPyro distribution.")
            value = dist.LogNormal(math.log(median), sd) if value is None else value
            given[key] = context.parameters.add(f"{name}_{key}", value)
        context.parameters.add(f"{name}_period", period)
        own = {"kernel": _Settings(**given), "only": context.limit(self.only), "period": period}
        return [Repeating(name=name, basis=Independent(1, 0), **own)]


class _Settings(Module):
    scale: Any
    smoothness: Any
    drift: Any


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Repeating(OnGrid):
    """A season on the grid. Its phases are the data's bins, so it needs no finer judgement."""

    period: float

    def sized(self, plan: Plan, values: Values) -> Self:
        assert plan.frame is not None
        grid, axis = plan.grid, plan.frame.time_for("A season")
        edges, step = grid.edges[axis], grid.spacing[axis]
        width = step if plan.widths is None else plan.widths[axis]
        phases = int(np.clip(round(self.period / width), 2, _MOST_PHASES[plan.widths is None]))
        span = float(np.ptp(edges))
        stages = int(np.clip(round(span / self.period), 2, _MOST_STAGES))
        stages = 1 if self.kernel.drift == 0 else stages
        clock = plan.frame.axes[axis].clock(np.r_[edges[0] + width / 2, grid.centres(axis)])
        place = (axis, len(grid.shape), (stages, phases))
        basis = Harmonics(1, self.period, float(clock[0]), float(edges[0]), span, None, *place)
        stage = np.clip(basis.stage(grid.centres(axis)), 0, stages - 1)
        return self.replace(basis=basis.replace(to_cells=basis.reader(stage, clock[1:], stages)))


@functools.cache
def _cosines(stages: int) -> np.ndarray:
    orders = np.arange(stages)
    return np.cos(math.pi * np.outer(orders + 0.5, orders) / stages) * np.sqrt(1 + (orders > 0))


class Harmonics(Basis):
    """A shape for each of a few stages of the window, with straight lines between them."""

    period: float
    phase: float  # the local clock at the first phase
    start: float  # of the window
    span: float
    to_cells: Any  # from the stages' shapes to the cells along the axis
    axis: int = static()
    ndim: int = static()
    sizes: tuple[int, int] = static()  # stages and phases

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes

    def spectrum(self, kernel: Any, values: Values = ()) -> Array:
        """The rate of forgetting over the window, each cosine's sd, and each harmonic's."""
        own, (stages, phases) = bind(kernel, values), self.sizes
        xp = namespace(own, self)
        scale, smoothness, drift = (
            a[..., None] for a in xp.broadcast_arrays(own.scale, own.smoothness, own.drift * 1.0)
        )
        decay = drift**2 * self.span / self.period / 2
        waves = 2 * decay / (decay**2 + (math.pi * np.arange(1, stages)) ** 2)
        slow = xp.sqrt(xp.concatenate([1 / (1 + decay / 2), waves], -1))
        orders = np.arange(phases // 2 + 1)
        harmonics = np.maximum(orders, 1.0) ** -smoothness * np.maximum(orders > 0, 1e-9)
        harmonics *= scale / xp.sqrt((unfold(harmonics, (phases,)) ** 2).sum(-1, keepdims=True))
        return xp.concatenate([decay, slow, harmonics], -1)

    def _harmonics(self, spectrum: Array) -> Array:
        return unfold(spectrum[..., 1 + self.sizes[0] :], self.sizes[1:])

    def amplitude(self, spectrum: Array) -> Array:
        return spectrum[..., 1 : 1 + self.sizes[0], None] * self._harmonics(spectrum)[..., None, :]

    def _cosines(self, like: Array) -> np.ndarray:
        return _cosines(self.sizes[0]).astype(like.dtype)

    def _shapes(self, coefficients: Array) -> Array:
        return self._cosines(coefficients) @ hartley(coefficients, 1)

    def stage(self, x: np.ndarray) -> np.ndarray:
        return (x - self.start) / self.span * self.sizes[0] - 0.5

    def reader(self, stage: np.ndarray, clock: np.ndarray, stages: int) -> Sparse:
        """The map from `stages` shapes to points, each between two stages and two phases."""
        phases, ends = self.sizes[1], np.array([0, 1])
        (first, late), (left, right) = (
            np.divmod(a[:, None].round(6), 1)
            for a in (stage, (clock - self.phase) / self.period * phases)
        )
        nodes = np.minimum(first + ends, stages - 1)[..., None] * phases
        nodes = (nodes + ((left + ends) % phases)[:, None]).astype(int)
        shares = abs(1 - ends - late)[..., None] * abs(1 - ends - right)[:, None]
        rows = np.arange(len(stage))[:, None, None]
        return Sparse.of(rows, nodes, shares, (len(stage),), stages * phases)

    def cells(self, coefficients: Array) -> Array:
        return along(self.to_cells.apply(flat(self._shapes(coefficients), 2)), self.axis, self.ndim)

    def transpose(self, values: Array) -> Array:
        shapes = self.to_cells.transpose(profile(values, self.axis, self.ndim))
        return hartley(self._cosines(shapes).T @ shapes.reshape(*shapes.shape[:-1], *self.sizes), 1)

    def gain(self, weights: Array) -> Array:
        return np.full(self.sizes, weights.sum())

    def at(self, latents: Array, spectrum: Array, x: Array, clock: Array, seeds: Seeds) -> Array:
        shapes = self._shapes(self.shaped(self.coefficients(latents, spectrum)))[:, 0]
        stage, last = self.stage(x[:, self.axis]), self.sizes[0] - 1
        # The window's last half stage keeps its shape, as in the fit.
        (back, past), (ahead, future) = (
            self._onward(shapes[:, end], reach - 0.5, spectrum, [(*s, -end) for s in seeds])
            for end, reach in ((0, -stage.min()), (-1, stage.max() - last))
        )
        knots = np.r_[-0.5 - back[::-1], np.arange(last + 1), last + 0.5 + ahead]
        shapes = np.concatenate([past[:, ::-1], shapes, future], axis=1)
        place = np.interp(stage, knots, np.arange(len(knots)))
        return self.reader(place, clock[:, self.axis], len(knots)).apply(flat(shapes, 2))[:, None]

    def _onward(self, shape: Array, reach: float, spectrum: Array, seeds: Seeds) -> Any:
        """Distances in stages that go past `reach`, and the shapes there, from fresh noise."""
        stages, phases = self.sizes
        first = self.period / self.span * stages
        count = math.ceil(math.log1p(max(reach, 0) / first * (_GROWTH - 1)) / math.log(_GROWTH))
        steps, shapes = first * _GROWTH ** np.arange(count), [shape]
        if count:
            noise = [np.random.default_rng(seed).standard_normal((count, phases)) for seed in seeds]
            fresh = hartley(np.swapaxes(noise, 0, 1) * self._harmonics(spectrum), 1)
            for step, new in zip(steps, fresh):
                kept = np.exp(-spectrum[:, :1] * step / stages)
                shapes.append(kept * shapes[-1] + np.sqrt(1 - kept**2) * new)
        return np.r_[0, np.cumsum(steps)], np.stack(shapes, axis=1)
