"""The posterior covariance of a torus's latents, roughly, where it varies from place to place.

One variance for each mode ignores that events are dense in places, and absent from the padding.
So the informed modes are split into two smooth ranges, and each is weighted node by node.
"""

from __future__ import annotations

import math

import numpy as np
import scipy.fft

from gpcox.backend.arrays import Array, Module, static
from gpcox.backend.hartley import hartley

_KNOTS = np.log([0.02, 3.0, 500.0])  # the information at which each range peaks, after the rest


class Packets(Module):
    """Arrays have shape (copies, *nodes), after the range in `filters` and `profiles`."""

    rest: Array  # by mode, the variance that is left to no range
    filters: Array
    profiles: Array
    ndim: int = static()

    @classmethod
    def of(cls, information: np.ndarray, weights: np.ndarray) -> Packets:
        """From each mode's mean `information`, and the Fisher `weights` on the nodes."""
        shape, axes = weights.shape[1:], tuple(range(1, weights.ndim))
        waves = scipy.fft.rfftn(weights / (weights.sum(axes, keepdims=True) + 1e-300), axes=axes)
        level, variance = np.log(information + 1e-300), 1 / (1 + information)
        shares = [np.sin(np.pi / 2 * np.interp(level, _KNOTS, peak)) ** 2 for peak in np.eye(3)]
        filters, profiles = [], []
        for share in shares[1:]:
            # The metric's diagonal, for this range's wave packet at each node.
            packet = hartley(np.sqrt(share * variance * information), len(shape)) ** 2
            data = scipy.fft.irfftn(scipy.fft.rfftn(packet, axes=axes) * waves, shape, axes)
            diagonal = (share * variance).sum(axes, keepdims=True) + np.maximum(data, 0)
            filters.append(np.sqrt(share * variance))
            profiles.append(share.mean(axes, keepdims=True) / (diagonal + 1e-300))
        return cls(shares[0] * variance, np.stack(filters), np.stack(profiles), len(shape))

    @property
    def size(self) -> int:
        return math.prod(self.rest.shape)

    def diagonal(self) -> Array:
        totals = self.profiles.sum(tuple(range(-self.ndim, 0)), keepdims=True)
        return (self.rest + (self.filters**2 * totals).sum(0)).ravel()

    def __call__(self, x: Array) -> Array:
        modes = x.reshape(*x.shape[:-1], *self.rest.shape)
        total = self.rest * modes
        for chosen, profile in zip(self.filters, self.profiles):
            total += chosen * hartley(profile * hartley(chosen * modes, self.ndim), self.ndim)
        return total.reshape(x.shape)
