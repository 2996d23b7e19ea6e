"""The model, written once: the engine solves it, and NumPyro and the answers evaluate its parts."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gpcox.backend.arrays import Array, Module, doubled, namespace, static
from gpcox.backend.maps import join
from gpcox.inference.problem import Traits
from gpcox.observation.binning import Direct
from gpcox.observation.likelihoods import Measurement, NegativeBinomial, Poisson
from gpcox.observation.predictor import Predictor, Tangent
from gpcox.priors.parameters import bind, slots
from gpcox.priors.prior import Prior
from gpcox.terms.bases import Basis, Independent, OnCells, Scalars
from gpcox.terms.packets import Packets
from gpcox.terms.torus import Torus

_WATCHED_LEVELS = 32  # of a factor, whose convergence stands for all
# Single precision rounds a spectrum to 2e-7 of its peak, and a log rate to about 1e-6.
_ROUNDING, _ROUNDING_SHARE = 2e-7, 0.02  # that noise may add this share to a posterior variance
_SHARPEST = (1e5, 1e4)  # the most information about a mode, and about a bin, that hides it
_HOST = 30  # times the first is allowed where the spectra are exact


def _pieces(x: Array, ends: Sequence[int]) -> list[Array]:
    return [x[..., start:stop] for start, stop in itertools.pairwise(ends)]


def _ends(sizes: Any) -> tuple[int, ...]:
    return tuple(itertools.accumulate(sizes, initial=0))


class Model(Module):
    """Blocks, and data sets that see them. See `gpcox.inference.problem.Problem`."""

    bases: tuple[Basis, ...]
    kernels: tuple[Any, ...]  # one per basis
    priors: tuple[Prior, ...]  # of the free parameters
    predictors: tuple[Predictor, ...]  # one per data set
    measurements: tuple[Measurement, ...]  # in the order of the predictors' outputs
    outputs: tuple[int, ...] = static()  # where each predictor's start in eta
    traits: Traits = static()

    @classmethod
    def of(cls, blocks: Sequence[Any], priors: Sequence[Prior], observed: Sequence[Any]) -> Model:
        """`observed` holds for each data set its predictor and its measurements."""
        bases, kernels = zip(*((block.basis, block.kernel) for block in blocks))
        predictors = tuple(predictor for predictor, _ in observed)
        measurements = tuple(m for _, own in observed for m in own)
        outputs = _ends(sum(len(m.counts) for m in own) for _, own in observed)
        ends, scalars = _ends(b.size for b in bases), [b for b in bases if isinstance(b, Scalars)]
        watched = [
            index
            for basis, first in zip(bases, ends)
            if isinstance(basis, Scalars | Independent)
            for index in range(first, first + basis.size, -(-basis.size // _WATCHED_LEVELS))
        ]
        straight = all(prior.straight for basis in scalars for prior in basis.priors)
        held = [first + i for basis, first in zip(bases, ends) if basis.leaps for i in (0, 1)]
        linear = straight and all(predictor.linear for predictor in predictors)
        observers = any(predictor.stages for predictor in predictors)
        traits = Traits(
            size=ends[-1],
            bins=outputs[-1],
            width=max(ends[-1], outputs[-1], sum(math.prod(p.sum.shape) for p in predictors)),
            linear=linear,
            sheet=not (linear or held or observers),
            observers=observers,
            held=tuple(held),
            watched=tuple(watched),
            groups=max(basis.copies for basis in bases),
            grouped=tuple(e for b, e in zip(bases, itertools.pairwise(ends)) if b.copies > 1),
            noise_parameters=tuple(slots(measurements)),
            mean_parameters=tuple(
                slots([getattr(m.likelihood, "response", None) for m in measurements])
            ),
        )
        return cls(bases, kernels, tuple(priors), predictors, measurements, outputs, traits)

    def split(self, latents: Array) -> list[Array]:
        """Each block's part."""
        return _pieces(latents, _ends(basis.size for basis in self.bases))

    def values(self, t: Array) -> list[Array]:
        return [prior.value(t[..., i]) for i, prior in enumerate(self.priors)]

    def spectra(self, t: Array) -> tuple[Array, ...]:
        xp, spectra = namespace(t), []
        with jax.enable_x64(True) if xp is np else contextlib.nullcontext():
            values = self.values(doubled(t))
            for basis, kernel in zip(self.bases, self.kernels):
                spectrum = xp.asarray(basis.spectrum(kernel, values), t.dtype)
                fixed = () if slots(kernel) else t.shape[:-1]
                spectra.append(xp.broadcast_to(spectrum, fixed + spectrum.shape))
        return tuple(spectra)

    def amplitude(self, t: Array, spectra: tuple[Array, ...]) -> Array:
        xp, lead, parts = namespace(t), t.shape[:-1], []
        for basis, spectrum in zip(self.bases, spectra):
            whole = basis.amplitude(spectrum).reshape(*lead, 1, -1)
            whole = xp.broadcast_to(whole, (*lead, basis.copies, math.prod(basis.shape)))
            parts.append(whole.reshape(*lead, -1))
        return join(parts)

    def holding(self, values: Array, sizes: Any = True) -> Model:
        """Steps held at latents `values`. `sizes` may be False, or by step a size instead."""
        bases: list[Any] = list(self.bases)
        for step, index in enumerate(i for i, basis in enumerate(bases) if basis.leaps):
            size, time = (
                p.value(values[..., 2 * step + i]) for i, p in enumerate(bases[index].priors)
            )
            size = (size if sizes is True else sizes.get(step, size)) if sizes else None
            bases[index] = bases[index].replace(held=(size, time))
        return self.replace(bases=tuple(bases))

    def predict(self, parts: Sequence[Array]) -> tuple[Array, tuple[Tangent, ...]]:
        """`eta` from each block's coefficients, and each predictor's Jacobian."""
        etas, tangents = zip(*(predictor.linearise(parts) for predictor in self.predictors))
        return join(list(etas)), tangents

    def linearise(self, coefficients: Array) -> tuple[Array, Jacobian]:
        parts, slopes = zip(*(b.natural(x) for b, x in zip(self.bases, self.split(coefficients))))
        eta, tangents = self.predict(parts)
        ends = _ends(basis.size for basis in self.bases)
        return eta, Jacobian(tangents, slopes, ends, self.outputs, self.traits)

    def measured(self, eta: Array) -> list[tuple[Measurement, Array]]:
        """Each measurement with its part of `eta`."""
        ends = _ends(len(m.counts) for m in self.measurements)
        return list(zip(self.measurements, _pieces(eta, ends)))

    def _each(self, method: str, eta: Array, t: Array) -> Array:
        noisy = self.traits.noise_parameters
        values = [value[..., None] for value in self.values(doubled(t))] if noisy else []
        parts = []
        for m, own in self.measured(eta):
            likelihood = bind(m.likelihood, values) if noisy else m.likelihood
            parts.append(getattr(likelihood, method)(m.counts, own * m.observed) * m.observed)
        return join(parts)

    def energy(self, eta: Array, t: Array) -> Array:
        return self._each("energy", eta, t).sum(-1)

    def score(self, eta: Array, t: Array) -> Array:
        return self._each("score", eta, t)

    def gradients(self, eta: Array, t: Array) -> tuple[Array, Array]:
        xp, scores, by_t = namespace(eta, t), [], 0 * t
        if not self.traits.noise_parameters:
            return self.score(eta, t), by_t
        values, units = [v[..., None] for v in self.values(doubled(t))], np.eye(t.shape[-1])
        for m, own in self.measured(eta):
            likelihood, own = bind(m.likelihood, values), own * m.observed
            free = slots(m.likelihood)
            score, slopes = (
                likelihood.slopes(m.counts, own) if free else (likelihood.score(m.counts, own), ())
            )
            scores.append(score.astype(eta.dtype) * m.observed)
            for index, slope in zip(slots(m.likelihood, True), slopes):
                if index is not None:
                    total = xp.vecdot(slope, m.observed) * self.priors[index].slope(t[..., index])
                    by_t = by_t + (total[..., None] * units[index]).astype(t.dtype)
        return join(scores), by_t

    def fisher(self, eta: Array, t: Array) -> Array:
        return self._each("fisher", eta, t)

    def saturated(self) -> float:
        """What `energy` leaves out of the events' log density, as far as the cells change it."""
        starts = _ends(len(m.counts) for m in self.measurements)
        firsts = [self.measurements[starts.index(start)].counts for start in self.outputs[:-1]]
        pairs = zip(firsts, self.predictors)
        return float(sum(y @ (np.log(np.maximum(y, 1)) - p.log_effort) for y, p in pairs))

    def tolerates_float32(self, information: np.ndarray, weights: np.ndarray, host: bool) -> bool:
        pairs = zip(self.bases, self.split(information))
        modes = np.concatenate([[0.0], *(x for b, x in pairs if not isinstance(b, Scalars))])
        kinds = [m.likelihood for m in self.measurements]
        if modes.max() > _SHARPEST[0] * (_HOST if host else 1) or weights.max() > _SHARPEST[1]:
            return False
        if host:  # NumPy still does the spectra in double, and all that a dispersion touches
            noisy = [isinstance(f, NegativeBinomial) and bool(slots(f.dispersion)) for f in kinds]
            return all(free or f.rounds_well for f, free in zip(kinds, noisy))
        # Rounding gives a spectrum's weakest modes a floor. That noise must be small beside the
        # posterior variance even where events are densest.
        contrast = weights.max() / (weights.mean() + 1e-300)
        noise = np.maximum(_ROUNDING * modes.max() - modes, 0).sum() * contrast
        smooth = noise > _ROUNDING_SHARE * (modes / (1 + modes)).sum()
        return all(type(f) is Poisson for f in kinds) and not smooth  # Poisson's energy is small


class Jacobian(Module):
    """Of a model's `eta` in its coefficients. See `gpcox.inference.problem.Jacobian`."""

    tangents: tuple[Tangent, ...]
    slopes: tuple[Any, ...]  # per block, of its priors' transforms, or None
    ends: tuple[int, ...] = static()  # of the blocks
    outputs: tuple[int, ...] = static()
    traits: Traits = static()

    def apply(self, change: Array) -> Array:
        parts = [x if s is None else s * x for s, x in zip(self.slopes, _pieces(change, self.ends))]
        return join([tangent.apply(parts) for tangent in self.tangents])

    def transpose(self, weights: Array, squared: bool = False) -> Array:
        pulled = [
            t.transpose(y, squared) for t, y in zip(self.tangents, _pieces(weights, self.outputs))
        ]
        parts = []
        for slope, found, size in zip(self.slopes, zip(*pulled), np.diff(self.ends).tolist()):
            first, *rest = [part for part in found if part is not None] or [
                namespace(weights).zeros((*weights.shape[:-1], size), weights.dtype)
            ]
            total = sum(rest, first)
            parts.append(total if slope is None else slope ** (1 + squared) * total)
        return namespace(weights).concatenate(parts, -1)

    def gain(self, weights: np.ndarray) -> np.ndarray:
        return self.transpose(weights, squared=True)

    def _largest(self, weights: np.ndarray) -> tuple[Any, Array]:
        """The last block if it is a plain torus, and the cells' weights for each of its copies."""
        maps = [tangent.maps[-1] for tangent in self.tangents]
        if not all(
            isinstance(f, OnCells) and isinstance(f.basis, Torus) and f.basis.shape for f in maps
        ):
            return None, weights
        cells = sum(t.on_cells(w) for t, w in zip(self.tangents, _pieces(weights, self.outputs)))
        return maps[0].basis, maps[0].gathered(cells)

    def grams(self, weights: np.ndarray, modes: np.ndarray) -> list[tuple[Array, Array]]:
        direct = all(isinstance(t.sum.binning, Direct) and not t.observed for t in self.tangents)
        last, weights = self._largest(weights) if direct else (None, weights)
        if last is None:
            return []
        copies, places = np.divmod(modes - self.ends[-2], math.prod(last.shape))
        return [
            (np.flatnonzero(copies == copy), last.gram(own, places[copies == copy]))
            for copy, own in enumerate(weights)
            if copy in copies
        ]

    def packets(self, weights: np.ndarray, information: np.ndarray) -> Packets | None:
        last, weights = self._largest(weights)
        if last is None:
            return None
        nodes = last.from_cells(weights)
        return Packets.of(information[-last.size :].reshape(nodes.shape), nodes)
