"""The interface of a term of the log rate, and the terms that need no Fourier grid."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpcox.arrays import Array, Module, namespace, pad, static
from gpcox.field.hartley import hartley
from gpcox.kernels.algebra import Kernel
from gpcox.kernels.parameters import bind

Seeds = Sequence[tuple[int, ...]]  # one per draw, for the noise that continues it past the window


class Basis(Module):
    """A fixed linear map from coefficients to the cells, one copy for all groups or one each.

    A coefficient is an amplitude, which the kernel sets, times a standard-normal latent.
    """

    copies: int = static()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one copy's coefficients."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        return self.copies * math.prod(self.shape)

    @property
    def snapped(self) -> bool:
        """Whether `cells` rounds the centres' places, and so differs from `at` there."""
        return False

    def spectrum(self, kernel: Kernel, values: Sequence[Array] = ()) -> Array:
        """The amplitudes without repeats, (..., *compact), for parameters `values` of (...)."""
        raise NotImplementedError

    def amplitude(self, spectrum: Array) -> Array:
        """Spectra (..., *compact) as amplitudes that broadcast to (..., *shape)."""
        return spectrum

    def cells(self, coefficients: Array) -> Array:
        """From (..., copies, *shape) to values that broadcast to (..., copies, *grid)."""
        raise NotImplementedError

    def transpose(self, values: Array) -> Array:
        """The transpose of `cells`, from (..., copies, *grid)."""
        raise NotImplementedError

    def gain(self, weights: Array) -> Array:
        """Roughly `sum(weights * column^2)` for each coefficient, given weights (copies, *grid)."""
        raise NotImplementedError

    def at(self, latents: Array, spectrum: Array, x: Array, clock: Array, seeds: Seeds) -> Array:
        """Draws (draws, copies, n) at any points `x`, which the local `clock` shows otherwise."""
        raise NotImplementedError

    def coefficients(self, latents: Array, spectrum: Array) -> Array:
        """From flat latents (..., size) to (..., copies, *shape)."""
        latents = latents.reshape(*latents.shape[:-1], self.copies, *self.shape)
        amplitude = self.amplitude(spectrum)
        return latents * namespace(amplitude).expand_dims(amplitude, -1 - len(self.shape))


class Trend(Basis):
    """What the linear and Brownian terms share: an axis, and an origin along it."""

    origin: Any
    distance: Array  # of each cell centre from the origin
    axis: int = static()
    ndim: int = static()

    def spectrum(self, kernel: Kernel, values: Sequence[Array] = ()) -> Array:
        def unit(leaf: Any) -> Kernel:
            return leaf.replace(origin=None, dims=(0,)) if hasattr(leaf, "origin") else leaf

        variance = bind(kernel, values).map_leaves(unit).covariance([1.0], [1.0])
        return namespace(variance).sqrt(variance)[..., None]

    def _along(self, values: Array) -> Array:
        shape = [-1 if axis == self.axis else 1 for axis in range(self.ndim)]
        return values.reshape(*values.shape[:-1], *shape)

    def _profile(self, weights: Array) -> Array:
        return weights.sum(tuple(a - self.ndim for a in range(self.ndim) if a != self.axis))


class Slope(Trend):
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
        return self.coefficients(latents, spectrum) * (x[:, self.axis] - self.origin)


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
        path, knots = self._path(self.coefficients(latents, spectrum)), np.r_[0.0, self.distance]
        wanted, step = x[:, self.axis] - self.origin, knots[-1] - knots[-2]
        # Steps lengthen with the horizon, so that any horizon takes few of them.
        count = max(0, math.ceil(math.log1p(max(wanted.max() - knots[-1], 0) / step / 200) / 0.004))
        ahead = step * 1.005 ** np.arange(count + 1)
        knots = np.r_[knots, knots[-1] + np.cumsum(ahead)]
        values = np.empty((*path.shape[:2], len(x)))
        for i, seed in enumerate(seeds):
            noise = np.random.default_rng(seed).standard_normal((len(ahead), self.copies)).T
            future = path[i, :, -1:] + np.cumsum(spectrum[i] * np.sqrt(ahead) * noise, axis=-1)
            values[i] = [np.interp(wanted, knots, np.r_[0, p, f]) for p, f in zip(path[i], future)]
        return values
