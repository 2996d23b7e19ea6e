"""Bases: how many latents a block has, how its kernel scales them, and their shapes on a grid."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpcox.backend.arrays import Array, Module, namespace, static
from gpcox.backend.maps import LinearMap, flat, sum_to
from gpcox.kernels.algebra import Kernel
from gpcox.priors.parameters import Values, bind
from gpcox.priors.prior import Prior

Seeds = Sequence[tuple[int, ...]]  # one per draw, for the noise that continues it past the window


class Basis(Module):
    """Coefficients, in one copy for all groups or one each.

    A coefficient is an amplitude, which the kernel sets, times a standard-normal latent. The last
    four methods are for bases that are functions of the grid's coordinates.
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
    def leaps(self) -> bool:
        """Whether it is a size and an unknown place."""
        return False

    @property
    def snapped(self) -> bool:
        """Whether `cells` rounds the centres' places, and so differs from `at` there."""
        return False

    def spectrum(self, kernel: Kernel, values: Values = ()) -> Array:
        """The amplitudes without repeats, (..., *compact), for parameters `values` of (...)."""
        raise NotImplementedError

    def amplitude(self, spectrum: Array) -> Array:
        """Spectra (..., *compact) as amplitudes that broadcast to (..., *shape)."""
        return spectrum

    def coefficients(self, latents: Array, spectrum: Array) -> Array:
        """From latents to coefficients, both flat: (..., size)."""
        amplitude, ndim = self.amplitude(spectrum), 1 + len(self.shape)
        return flat(self.shaped(latents) * namespace(amplitude).expand_dims(amplitude, -ndim), ndim)

    def shaped(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], self.copies, *self.shape)

    def natural(self, x: Array) -> tuple[Array, Array]:
        """The coefficients on the scale of their own priors, and that map's slope if not 1."""
        return x, None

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


class OnCells(LinearMap):
    """A basis on every cell of a grid."""

    basis: Basis
    grid: tuple[int, ...] = static()

    def apply(self, x: Array) -> Array:
        return self.everywhere(x) if self.basis.shape else x[..., None]

    def everywhere(self, x: Array) -> Array:
        values = self.basis.cells(self.basis.shaped(x))
        if values.shape[-len(self.grid) :] != self.grid:
            values = namespace(x).broadcast_to(
                values, (*x.shape[:-1], self.basis.copies, *self.grid)
            )
        return flat(values, len(self.grid))

    def gathered(self, y: Array) -> Array:
        """From (..., groups, cells) to (..., copies, *grid)."""
        y = sum_to(y, (self.basis.copies, y.shape[-1]))
        return y.reshape(*y.shape[:-1], *self.grid)

    def transpose(self, y: Array) -> Array:
        return self.basis.transpose(self.gathered(y)).reshape(*y.shape[:-2], -1)

    def gain(self, weights: Array) -> Array:
        return self.basis.gain(self.gathered(weights)).ravel()


class Independent(Basis):
    """`count` normals that share one sd, the scale of a `Constant` kernel."""

    count: int = static()

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count,)

    def spectrum(self, kernel: Any, values: Values = ()) -> Array:
        scale = bind(kernel.scale, values)
        return namespace(scale).asarray(scale)[..., None]


class Scalars(Basis):
    """Named numbers, each with a prior of its own."""

    priors: Any  # None in a posterior, which holds the numbers themselves
    names: tuple[str, ...] = static()
    placed: bool = static(default=False)  # whether the second is an unknown place
    held: Any = (None, None)  # if so, any values at which the two are held

    @property
    def leaps(self) -> bool:
        return self.placed

    @classmethod
    def of(cls, priors: Mapping[str, Prior]) -> Scalars:
        return cls(1, tuple(priors.values()), tuple(priors))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.names),)

    def spectrum(self, kernel: Any, values: Values = ()) -> Array:
        return np.ones(1)

    def natural(self, x: Array) -> tuple[Array, Array]:
        xp = namespace(x, self)
        if len(self.priors) == 1 and (prior := self.priors[0]).straight:  # the usual, kept quick
            return prior.centre + prior.spread * x, prior.spread
        pairs = [(p.value(x[..., i]), p.slope(x[..., i])) for i, p in enumerate(self.priors)]
        for i, value in enumerate(self.held):
            if value is not None:
                pairs[i] = value + 0 * x[..., i], 0 * x[..., i]
        return tuple(xp.stack(column, -1) for column in zip(*pairs))
