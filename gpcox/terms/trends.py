"""Linear and Brownian terms, which are not stationary and so need no Fourier grid."""

import math
from typing import Any

import numpy as np

from gpcox.backend.arrays import Array, namespace, pad, static
from gpcox.backend.hartley import hartley
from gpcox.kernels.algebra import Kernel
from gpcox.priors.parameters import Values, bind
from gpcox.terms.bases import Basis, Seeds

_GROWTH = 0.005  # of a walk's steps outside the window, which keeps its variance within 0.2%


def along(values: Array, axis: int, ndim: int) -> Array:
    """Values on one axis of a grid, shaped to broadcast over the others."""
    return values.reshape(*values.shape[:-1], *[-1 if a == axis else 1 for a in range(ndim)])


def profile(weights: Array, axis: int, ndim: int) -> Array:
    """The transpose of that broadcast."""
    return weights.sum(tuple(a - ndim for a in range(ndim) if a != axis)) if ndim > 1 else weights


class Trend(Basis):
    """What the linear and Brownian terms share: an axis, and an origin along it."""

    origin: Any
    distance: Array  # of each cell centre from the origin
    axis: int = static()
    ndim: int = static()

    def spectrum(self, kernel: Kernel, values: Values = ()) -> Array:
        def unit(leaf: Any) -> Kernel:
            return leaf.replace(origin=None, dims=(0,)) if hasattr(leaf, "origin") else leaf

        variance = bind(kernel, values).map_leaves(unit).covariance([1.0], [1.0])
        return namespace(variance).sqrt(variance)[..., None]

    def _along(self, values: Array) -> Array:
        return along(values, self.axis, self.ndim)

    def _profile(self, weights: Array) -> Array:
        return profile(weights, self.axis, self.ndim)


class Line(Trend):
    """A straight line along one axis."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (1,)

    def cells(self, coefficients: Array) -> Array:
        return self._along(coefficients * self.distance)

    def transpose(self, values: Array) -> Array:
        return self._profile(values) @ self.distance[:, None]

    def gain(self, weights: Array) -> Array:
        return (self._profile(weights) * self.distance**2).sum(-1, keepdims=True)

    def at(self, latents: Array, spectrum: Array, x: Array, clock: Array, seeds: Seeds) -> Array:
        return self.shaped(self.coefficients(latents, spectrum)) * (x[:, self.axis] - self.origin)


class Walk(Trend):
    """A Brownian path. Its steps are held by frequency, where the metric is nearly diagonal."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.distance.shape

    @property
    def _lengths(self) -> Array:
        xp = namespace(self.distance)
        return xp.sqrt(xp.diff(pad(self.distance, -1, 1, 0)) / len(self.distance))

    def _path(self, coefficients: Array) -> Array:
        return (self._lengths * hartley(coefficients, 1)).cumsum(-1)

    def cells(self, coefficients: Array) -> Array:
        return self._along(self._path(coefficients))

    def transpose(self, values: Array) -> Array:
        return hartley(self._lengths * self._profile(values)[..., ::-1].cumsum(-1)[..., ::-1], 1)

    def gain(self, weights: Array) -> Array:
        size = len(self.distance)
        bend = 4 * np.sin(np.pi * np.maximum(abs(np.fft.fftfreq(size)), 0.25 / size)) ** 2
        return self._profile(weights).mean(-1, keepdims=True) * self.distance[-1] / size / bend

    def at(self, latents: Array, spectrum: Array, x: Array, clock: Array, seeds: Seeds) -> Array:
        path = self._path(self.shaped(self.coefficients(latents, spectrum)))
        knots, wanted = np.r_[0.0, self.distance], x[:, self.axis] - self.origin
        step = knots[-1] - knots[-2]
        ahead, behind = _strides(wanted.max() - knots[-1], step), _strides(-wanted.min(), step)
        knots = np.r_[-np.cumsum(behind)[::-1], knots, knots[-1] + np.cumsum(ahead)]
        values = np.empty((*path.shape[:2], len(x)))
        for i, seed in enumerate(seeds):
            future, past = (
                spectrum[i] * np.cumsum(np.sqrt(steps) * noise.T, axis=-1)
                for steps, key in ((ahead, seed), (behind, (*seed, 1)))
                for noise in [np.random.default_rng(key).standard_normal((len(steps), self.copies))]
            )
            whole = np.hstack([past[:, ::-1], 0 * past[:, :1], path[i], path[i, :, -1:] + future])
            values[i] = [np.interp(wanted, knots, row) for row in whole]
        return values


def _strides(reach: float, step: float) -> np.ndarray:
    """Steps that go past `reach`. They lengthen as they go, so that any reach takes few."""
    count = math.ceil(math.log1p(max(reach, 0) / step * _GROWTH) / math.log1p(_GROWTH))
    return step * (1 + _GROWTH) ** np.arange(count + 1)
