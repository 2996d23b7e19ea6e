"""The log rate as a sum of terms, binned and observed: the problem that inference solves."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gpcox.arrays import Array, Module, namespace, static, with_columns
from gpcox.field.bands import Bands
from gpcox.field.bases import Basis
from gpcox.field.binning import Binning, Direct
from gpcox.field.effects import Effect
from gpcox.field.likelihoods import Poisson
from gpcox.field.spectral import Torus
from gpcox.kernels.algebra import Kernel
from gpcox.kernels.parameters import Slot, bind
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

    def _terms(self, slopes: Sequence[Array], parts: Sequence[Array]) -> tuple[Array, Array]:
        """The sum of the terms on the cells, and of those on the bins."""
        xp, lead = namespace(slopes, parts), np.shape(slopes[0])
        grids = [basis.cells(part) for basis, part in zip(self.bases, parts)]
        cells = sum(grids[1:], grids[0]) if grids else xp.zeros((), xp.result_type(slopes[0]))
        if cells.shape != (*lead, *self.shape):
            cells = xp.broadcast_to(cells, (*lead, *self.shape))
        cells, bins = cells.reshape(*lead, self.shape[0], -1), 0.0
        for effect, slope in zip(self.effects, slopes):
            term = xp.asarray(slope)[..., None, None] * effect.values
            cells, bins = (cells, bins + term) if effect.on_bins else (cells + term, bins)
        return cells, bins

    def log_rate(
        self, slopes: Sequence[Array], parts: Sequence[Array], binning: Binning
    ) -> tuple[Array, Binning]:
        """The log mean rate (..., groups, bins), and the binning's tangent there."""
        cells, bins = self._terms(slopes, parts)
        log_mean, tangent = binning.log_mean(cells)
        return log_mean + bins, tangent

    def unpack(self, flat: Array) -> tuple[list[Array], list[Array]]:
        """As `split`, with each basis's part in its own shape."""
        slopes, parts = self.split(flat)
        lead = flat.shape[:-1]
        return slopes, [p.reshape(*lead, b.copies, *b.shape) for b, p in zip(self.bases, parts)]

    def push(self, tangent: Binning, change: Array) -> Array:
        """The change in the flat log mean rate that a change in the coefficients makes."""
        cells, bins = self._terms(*self.unpack(change))
        return (tangent.mean(cells) + bins).reshape(*change.shape[:-1], -1)

    def pull(self, tangent: Binning, weights: Array, squared: bool = False) -> Array:
        """The transpose of `push`. If `squared`, roughly that of its entries' squares."""
        xp, lead = namespace(weights), weights.shape[:-1]
        bins = weights.reshape(*lead, self.shape[0], -1)
        cells, parts = tangent.spread(bins), []
        for effect in self.effects:
            values = bins if effect.on_bins else cells
            column = xp.broadcast_to(effect.values ** (1 + squared), values.shape[-2:])
            parts.append(xp.einsum("...gb,gb->...", values, column))
        cells = cells.reshape(*lead, *self.shape)
        for basis in self.bases:
            shared = basis.copies < self.shape[0]
            values = cells.sum(len(lead), keepdims=True) if shared else cells
            parts.append(basis.gain(values) if squared else basis.transpose(values))
        return xp.concatenate([part.reshape(*lead, -1) for part in parts], -1)


def _slots(tree: Any) -> list[int]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Slot))
    return [leaf.index for leaf in leaves if isinstance(leaf, Slot)]


class Model(Module):
    """A field with its kernels, priors and data. See `gpcox.inference.problem.Problem`."""

    field: Field
    kernels: tuple[Kernel, ...]  # one per basis
    likelihood: Poisson
    priors: tuple[Prior, ...]
    binning: Binning
    counts: Array  # flat, like the next two
    observed: Array  # 1 or 0
    log_effort: Array

    @property
    def size(self) -> int:
        return self.field.size

    @property
    def bins(self) -> int:
        return len(self.counts)

    @property
    def width(self) -> int:
        return max(self.size, self.bins, math.prod(self.field.shape))

    @property
    def noise_parameters(self) -> list[int]:
        return _slots(self.likelihood)

    @property
    def linear(self) -> bool:
        return isinstance(self.binning, Direct)

    @property
    def gaussian_suffices(self) -> bool:
        plain = type(self.likelihood) is Poisson and self.linear
        return plain and all(effect.normal for effect in self.field.effects)

    def tolerates_float32(self, information: Array, weights: Array) -> bool:
        # A spectrum is rounded relative to its peak, which gives its weakest modes a floor. That
        # noise must be small beside the posterior variance even where events are densest.
        modes = information[len(self.field.effects) :]
        peak, contrast = modes.max(initial=0), weights.max() / (weights.mean() + 1e-300)
        noise = np.maximum(2e-7 * peak - modes, 0).sum() * contrast
        smooth = noise > 0.02 * (modes / (1 + modes)).sum()
        # A log rate is rounded to about 1e-6.
        sharp = peak > 1e5 or weights.max() > 1e4
        return type(self.likelihood) is Poisson and not (smooth or sharp)

    def _values(self, t: Array) -> list[Array]:
        return [prior.value(t[..., i]) for i, prior in enumerate(self.priors)]

    def _noise(self, t: Array) -> Poisson:
        if not self.noise_parameters:
            return self.likelihood
        return bind(self.likelihood, [value[..., None] for value in self._values(t)])

    def spectra(self, t: Array) -> tuple[Array, ...]:
        xp, values, spectra = namespace(t), self._values(t), []
        for basis, kernel in zip(self.field.bases, self.kernels):
            spectrum = xp.asarray(basis.spectrum(kernel, values), t.dtype)
            fixed = () if _slots(kernel) else t.shape[:-1]
            spectra.append(xp.broadcast_to(spectrum, fixed + spectrum.shape))
        return tuple(spectra)

    def amplitude(self, t: Array, spectra: tuple[Array, ...]) -> Array:
        xp, lead = namespace(t), t.shape[:-1]
        parts = [xp.full((*lead, 1), effect.sd, t.dtype) for effect in self.field.effects]
        for basis, spectrum in zip(self.field.bases, spectra):
            whole = basis.amplitude(spectrum).reshape(*lead, 1, -1)
            whole = xp.broadcast_to(whole, (*lead, basis.copies, math.prod(basis.shape)))
            parts.append(whole.reshape(*lead, -1))
        return xp.concatenate(parts, -1)

    def log_expected(self, coefficients: Array) -> tuple[Array, Any]:
        offsets, parts = self.field.unpack(coefficients)
        slopes = [effect.loc + offset for effect, offset in zip(self.field.effects, offsets)]
        log_rate, tangent = self.field.log_rate(slopes, parts, self.binning)
        return log_rate.reshape(*coefficients.shape[:-1], -1) + self.log_effort, tangent

    def push(self, tangent: Any, change: Array) -> Array:
        return self.field.push(tangent, change)

    def pull(self, tangent: Any, weights: Array) -> Array:
        return self.field.pull(tangent, weights)

    def gain(self, weights: Array) -> Array:
        return self.field.pull(self.binning, weights, squared=True)

    def energy(self, eta: Array, t: Array) -> Array:
        return -(self._noise(t).log_ratio(self.counts, eta * self.observed) * self.observed).sum(-1)

    def saturated(self) -> float:
        """What `energy` leaves out of the events' log density, as far as the cells change it."""
        return float(self.counts @ (np.log(np.maximum(self.counts, 1)) - self.log_effort))

    def score(self, eta: Array, t: Array) -> Array:
        return self._noise(t).score(self.counts, eta * self.observed) * self.observed

    def fisher(self, eta: Array, t: Array) -> Array:
        return self._noise(t).fisher(eta * self.observed) * self.observed

    def log_prior(self, t: Array) -> Array:
        return sum((prior.log_density(t[..., i]) for i, prior in enumerate(self.priors)), 0.0)

    def hyper_gradient(self, eta: Array, t: Array) -> Array:
        xp, columns = namespace(t), [t[..., :0]]
        for i, prior in enumerate(self.priors):
            slope = -prior.slope(t[..., i])
            if i in self.noise_parameters:
                step = 1e-4 * np.eye(len(self.priors))[i]
                slope += (self.energy(eta, t + step) - self.energy(eta, t - step)) / 2e-4
            columns.append(slope[..., None])
        return xp.concatenate(columns, -1)

    def constrain(self, coefficients: Array) -> tuple[Array, Array]:
        total = 0.0
        for i, effect in self._skewed():
            offset = coefficients[..., i]
            total += effect.log_weight(offset)
            coefficients = with_columns(coefficients.copy(), i, effect.constrain(offset)[0])
        return coefficients, total

    def pull_constraints(self, scale: Array, latents: Array, gradient: Array) -> Array:
        for i, effect in self._skewed():
            offset = scale[..., i] * latents[..., i]
            slope = gradient[..., i] * effect.constrain(offset)[1] - effect.weight_slope(offset)
            gradient = with_columns(gradient, i, slope)
        return gradient

    def _skewed(self) -> list[tuple[int, Effect]]:
        return [(i, effect) for i, effect in enumerate(self.field.effects) if not effect.normal]

    def _largest(self, weights: Array) -> tuple[Any, Array]:
        """The largest term, if it is a torus, and the cells' weights for each of its copies."""
        last = self.field.bases[-1] if self.field.bases else None
        if not (isinstance(last, Torus) and last.shape):
            return None, weights
        cells = self.binning.spread(weights.reshape(self.field.shape[0], -1))
        cells = cells.reshape(self.field.shape)
        return last, cells if last.copies > 1 else cells.sum(0, keepdims=True)

    def grams(self, weights: Array, modes: Array) -> list[tuple[Array, Array]]:
        last, weights = self._largest(weights)
        if last is None or not self.linear:
            return []
        copies, places = np.divmod(modes - (self.size - last.size), math.prod(last.shape))
        return [
            (np.flatnonzero(copies == copy), last.gram(own, places[copies == copy]))
            for copy, own in enumerate(weights)
            if copy in copies
        ]

    def bands(self, weights: Array, information: Array) -> Bands | None:
        last, weights = self._largest(weights)
        if last is None:
            return None
        nodes = last.from_cells(weights)
        return Bands.of(information[-last.size :].reshape(nodes.shape), nodes)
