"""Metropolis leaps for a size and a place, such as a step's, whose posterior has many peaks.

Hamiltonian steps hold both. A leap changes them, and moves the field's mean by what the Gaussian
says it would absorb of the difference, so that a far-off place stands a fair chance.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from gpcox.backend.arrays import Array, namespace
from gpcox.inference import settings


class Leap(NamedTuple):
    """What the Gaussian says of some places. Sizes and places are given by their latents."""

    prior: Any  # of the size
    places: Array
    sizes: Array  # the best at each place
    spreads: Array  # and its sd
    shares: Array  # the probability of the stretch from each place to the next
    sources: Array  # (places, latents): the change in the whitening's source, per unit of size
    offset: Array  # that for taking away the size and place at which the Gaussian was fitted

    def source(self, size: Array, place: Array) -> Array:
        xp = namespace(size, self)
        left = xp.searchsorted(self.places[1:-1], place)
        share = xp.clip((place - self.places[left]) / xp.diff(self.places)[left], 0, 1)[..., None]
        column = (1 - share) * self.sources[left] + share * self.sources[left + 1]
        return self.offset + self.prior.value(size)[..., None] * column

    def _log_chance(self, size: Array, place: Array) -> Array:
        """The density of a far leap's landing, over the prior's."""
        left = np.searchsorted(self.places[1:-1], place)
        score = (size - np.interp(place, self.places, self.sizes)) / self.spreads[left]
        density = self.shares[left] / np.diff(ndtr(self.places))[left] / self.spreads[left]
        return np.log(density) - 2.5 * np.log1p(score**2 / 4) + size**2 / 2  # Student's t, of 4

    def propose(self, old: Array, far: bool, rng: np.random.Generator) -> tuple[Array, Array]:
        """New pairs (chains, 2), and the log odds that they have apart from the energy."""
        count, levels = len(old), ndtr(self.places)
        if far:
            left = rng.choice(len(self.shares), count, p=self.shares)
            place = ndtri(rng.uniform(levels[left], levels[left + 1]))
            size = np.interp(place, self.places, self.sizes)
            new = np.column_stack([size + self.spreads[left] * rng.standard_t(4, count), place])
            return new, self._log_chance(*old.T) - self._log_chance(*new.T)
        usual = np.array([self.spreads[self.shares.argmax()], np.diff(self.places).min()])
        least, most = np.log(settings.LEAP_REACH).T
        reach = np.exp(rng.uniform(least, most, (count, 2)))
        new = old + usual * reach * rng.standard_normal((count, 2))
        return new, (old**2 - new**2).sum(axis=1) / 2


class Held(NamedTuple):
    """The latents that a Gaussian holds at `values`, in pairs if there are `leaps`."""

    indices: Array
    values: Array
    leaps: tuple[Leap, ...] = ()

    def bind(self, problem: Any, whitening: Any, values: Array) -> tuple[Any, Any]:
        """The problem and the coordinates for other values (..., held)."""
        pairs = enumerate(self.leaps)
        change = sum(leap.source(values[..., 2 * i], values[..., 2 * i + 1]) for i, leap in pairs)
        return problem.holding(values), whitening._replace(source=whitening.source + change)

    def filled(self, latents: np.ndarray, values: Any = None) -> np.ndarray:
        latents = np.array(latents)
        latents[..., self.indices] = self.values if values is None else values
        return latents
