"""The log rate as a sum of terms, binned and observed: the problem that inference solves."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from gpcox.arrays import Array, Module, namespace, static
from gpcox.field.bases import Basis
from gpcox.field.effects import Effect
from gpcox.field.grid import Binning, Direct
from gpcox.field.likelihoods import Poisson
from gpcox.field.spectral import Torus
from gpcox.kernels.algebra import Kernel
from gpcox.kernels.parameters import bind
from gpcox.kernels.priors import Prior


class Field(Module):
    """The linear part of a model. Its coefficients are the effects', then each basis's in turn."""

    effects: tuple[Effect, ...]
    bases: tuple[Basis, ...]
    shape: tuple[int, ...] = static()  # (groups, *cells)

    @property
    def size(self) -> int:
        return len(self.effects) + sum(basis.size for basis in self.bases)

    def split(self, flat: Array) -> tuple[list[Array], list[Array]]:
        """A vector (..., size) as one number per effect and one vector per basis."""
        count = len(self.effects)
        ends = list(itertools.accumulate([count, *(basis.size for basis in self.bases)]))
        parts = [flat[..., start:stop] for start, stop in itertools.pairwise(ends)]
        return [flat[..., i] for i in range(count)], parts

    def log_rate(self, slopes: Sequence[Array], parts: Sequence[Array], binning: Binning) -> Array:
        """The log mean rate (..., groups, bins), from the effects' and the bases' coefficients."""
        xp, lead = namespace(slopes, parts), jnp.shape(slopes[0])
        cells: Any = sum(basis.cells(part) for basis, part in zip(self.bases, parts))
        cells = xp.broadcast_to(cells, (*lead, *self.shape)).reshape(*lead, self.shape[0], -1)
        bins = 0.0
        for effect, slope in zip(self.effects, slopes):
            term = xp.asarray(slope)[..., None, None] * effect.values
            cells, bins = (cells, bins + term) if effect.on_bins else (cells + term, bins)
        return binning.log_mean(cells) + bins


class Model(Module):
    """A field with its kernels, priors and data. See `gpcox.inference.problem.Problem`."""

    field: Field
    kernels: tuple[Kernel, ...]  # one per basis
    likelihood: Poisson
    priors: tuple[Prior, ...]
    binning: Binning
    counts: Array  # flat, like the next two
    observed: Array
    log_effort: Array

    @property
    def size(self) -> int:
        return self.field.size

    @property
    def bins(self) -> int:
        return len(self.counts)

    @property
    def gaussian_suffices(self) -> bool:
        plain = type(self.likelihood) is Poisson and isinstance(self.binning, Direct)
        return plain and all(effect.normal for effect in self.field.effects)

    def tolerates_float32(self, information: Array, weights: Array) -> bool:
        # A spectrum is rounded relative to its peak, and a log rate to about 1e-6.
        peak = information[len(self.field.effects) :].max(initial=0)
        return type(self.likelihood) is Poisson and peak < 1e5 and weights.max() < 1e4

    def _bound(self, tree: Any, t: Array) -> Any:
        return bind(tree, [prior.value(t[i]) for i, prior in enumerate(self.priors)])

    def spectra(self, t: Array) -> tuple[Array, ...]:
        return tuple(b.spectrum(k) for b, k in zip(self.field.bases, self._bound(self.kernels, t)))

    def amplitude(self, spectra: tuple[Array, ...]) -> Array:
        parts = [
            jnp.broadcast_to(basis.amplitude(spectrum), (basis.copies, *basis.shape)).ravel()
            for basis, spectrum in zip(self.field.bases, spectra)
        ]
        return jnp.concatenate([jnp.array([effect.sd for effect in self.field.effects]), *parts])

    def log_expected(self, coefficients: Array) -> Array:
        offsets, parts = self.field.split(coefficients)
        slopes = [effect.loc + offset for effect, offset in zip(self.field.effects, offsets)]
        parts = [p.reshape(b.copies, *b.shape) for b, p in zip(self.field.bases, parts)]
        return self.field.log_rate(slopes, parts, self.binning).ravel() + self.log_effort

    def energy(self, eta: Array, t: Array) -> Array:
        eta = jnp.where(self.observed, eta, 0.0)
        return -self._bound(self.likelihood, t).log_ratio(self.counts, eta) * self.observed

    def fisher(self, eta: Array, t: Array) -> Array:
        return jnp.where(self.observed, self._bound(self.likelihood, t).fisher(eta), 0.0)

    def log_prior(self, t: Array) -> Array:
        return sum((prior.log_density(t[i]) for i, prior in enumerate(self.priors)), 0.0)

    def constrain(self, coefficients: Array) -> tuple[Array, Array]:
        total = 0.0
        for i, effect in enumerate(self.field.effects):
            if not effect.normal:
                offset, weight = effect.constrain(coefficients[i])
                coefficients, total = coefficients.at[i].set(offset), total + weight
        return coefficients, total

    def gain(self, weights: Array) -> Array:
        bins = weights.reshape(self.field.shape[0], -1)
        cells = self.binning.spread(bins)
        gains = [
            ((bins if effect.on_bins else cells) * effect.values**2).sum()[None]
            for effect in self.field.effects
        ]
        cells = cells.reshape(self.field.shape)
        for basis in self.field.bases:
            gains.append(basis.gain(cells if basis.copies > 1 else cells.sum(0, keepdims=True)))
        return jnp.concatenate([gain.ravel() for gain in gains])

    @property
    def probed(self) -> int:
        last = self.field.bases[-1] if self.field.bases else None
        if isinstance(last, Torus) and isinstance(self.binning, Direct) and last.copies == 1:
            others = self.size - math.prod(last.shape)
            if last.shape and others <= 32 and not any(last.cubic):
                return others
        return self.size

    def gram(self, weights: Array, modes: Array) -> Array:
        last: Any = self.field.bases[-1]
        return last.gram(weights.reshape(self.field.shape).sum(0), modes - self.probed)
