"""The likelihood of a background's log expected counts, given what the past adds to them.

Given the past, bins are independent. So to the engine this is one more likelihood with parameters.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from gpcox.backend.arrays import Array, namespace, static
from gpcox.backend.maps import Sparse
from gpcox.data.counts import Counts
from gpcox.data.events import Events
from gpcox.observation.likelihoods import Likelihood
from gpcox.priors.parameters import Values, bind
from gpcox.triggering.past import Past, lagged
from gpcox.triggering.response import SIGNED, Response

_DIFFERENCE = 1e-6  # the relative step by which the weights are differentiated
_POOLED = 0.5  # events' worth of the overall share, in a cell's share of background


class Excited(Likelihood):
    response: Response
    features: Array  # what the past adds, at unit weights
    tied: bool = static()  # see `Cascade`

    joint = True

    def background(self, eta: Array) -> Array:
        """The log of its expected counts."""
        offset = namespace(eta, self).log1p(-self.response.branching * self.tied)
        return eta + offset.astype(eta.dtype)

    def _triggered(self) -> Array:
        return self.response.weights().astype(self.features.dtype) @ self.features.T

    def _slopes(self, score: Array, by_weights: Array, like: Array) -> list[Array]:
        """The energy's derivative in each parameter, as an equal part for every bin."""
        own, slopes, weights = self.response, [], self.response.weights()
        for key in own.PARAMETERS:
            if not np.ndim(getattr(own, key)):  # fixed, or unused
                slopes.append(0 * like)
                continue
            step = _DIFFERENCE * (abs(value := getattr(own, key)) + 1e-3 * (key in SIGNED))
            change = own.replace(**{key: value + step}).weights() - weights
            slopes.append((change * by_weights).sum(-1, keepdims=True) / step * like)
        slopes[0] = slopes[0] + score * self.tied / (1 - own.branching)
        return slopes

    def sample(self, rng: np.random.Generator, mean: Array) -> Array:
        raise ValueError("Triggered events are not independent. Use simulate() or forecast().")


class ExcitedEvents(Excited):
    """For each cell, `exp(eta)`, less the log of the whole rate at each of its events."""

    placement: Sparse  # from the cells' expected counts to the background rate at the events
    share: Array  # 1 over the number of watched cells

    rounds_well = True

    def _rates(self, eta: Array) -> tuple[Array, Array, Array]:
        mean = namespace(eta, self).exp(self.background(eta))
        background = self.placement.apply(mean)
        return mean, background, background + self._triggered() + 1e-30

    def energy(self, counts: Array, eta: Array) -> Array:
        xp, (mean, _, whole) = namespace(eta, self), self._rates(eta)
        logs = xp.log(whole).sum(-1, keepdims=True, dtype=xp.result_type(float))
        return mean + (self.response.branching * whole.shape[-1] - logs) * self.share

    def log_density(self, counts: Array, eta: Array) -> Array:
        return -self.energy(counts, eta)

    def score(self, counts: Array, eta: Array) -> Array:
        mean, _, whole = self._rates(eta)
        return mean * (self.placement.transpose(1 / whole) - 1)

    def fisher(self, counts: Array, eta: Array) -> Array:
        """The expected count, times the usual chance that an event of the cell is background."""
        mean, background, whole = self._rates(eta)
        chance = background / whole
        usual = (chance**2).sum(-1, keepdims=True) / (chance.sum(-1, keepdims=True) + 1e-30)
        first, second = (mean * self.placement.transpose(a / whole) for a in (1, chance))
        return mean * (second + _POOLED * usual) / (first + _POOLED)

    def slopes(self, counts: Array, eta: Array) -> tuple[Array, Iterable[Array]]:
        mean, _, whole = self._rates(eta)
        inverse, each = 1 / whole, self.share + 0 * counts
        score = mean * (self.placement.transpose(inverse) - 1)
        slopes = self._slopes(score, -inverse.astype(self.features.dtype) @ self.features, each)
        slopes[0] = slopes[0] + whole.shape[-1] * each
        return score, slopes


class ExcitedCounts(Excited):
    """Another likelihood, whose mean is `exp(eta)` plus what earlier bins add."""

    inner: Likelihood
    observed: Array

    def _whole(self, eta: Array) -> tuple[Array, Array]:
        """The log of the whole mean, and the background's share of it."""
        xp, eta = namespace(eta, self), self.background(eta)
        whole = xp.logaddexp(eta, xp.log(self._triggered() + 1e-30))
        return whole, xp.exp(eta - whole)

    def energy(self, counts: Array, eta: Array) -> Array:
        return self.inner.energy(counts, self._whole(eta)[0])

    def log_density(self, counts: Array, eta: Array) -> Array:
        return self.inner.log_density(counts, self._whole(eta)[0])

    def score(self, counts: Array, eta: Array) -> Array:
        whole, share = self._whole(eta)
        return self.inner.score(counts, whole) * share

    def fisher(self, counts: Array, eta: Array) -> Array:
        whole, share = self._whole(eta)
        return self.inner.fisher(counts, whole) * share**2

    def slopes(self, counts: Array, eta: Array) -> tuple[Array, Iterable[Array]]:
        whole, share = self._whole(eta)
        score, inner = self.inner.slopes(counts, whole)
        by_weights = -(score * namespace(whole).exp(-whole) * self.observed) @ self.features
        own = self._slopes(score * share, by_weights, self.observed / self.observed.sum())
        # One slope for each leaf, in their order: the parameters, the fixed arrays, the inner ones.
        fixed = len(jax.tree.leaves((self.response, self.features))) - len(own)
        return score * share, [*own, *[0.0] * fixed, *inner]


@dataclasses.dataclass(frozen=True, eq=False)
class Cascade:
    """A data set with its response. What the past adds is worked out once, when it is needed.

    If `tied`, the engine's level is that of all events, of which the background is the share that
    `branching` leaves. That level hardly moves with `branching`, which makes the chains quick.
    """

    data: Any  # Events, spread over their recording step, or Counts
    response: Response
    tied: bool = False

    @classmethod
    def of(cls, data: Events | Counts, response: Response, tied: bool) -> Cascade:
        own = cls(data, response)
        if isinstance(data, Events):
            reach = sum(past.reach(data.window) for past in own.pasts) / len(data)
        else:
            reach = (own.features.T @ data.informative.ravel())[:, None] / data.rough_counts.sum()
        return cls(data, response.replace(reach=reach), tied)

    def offset(self, values: Values) -> Array:
        """From the engine's level to the background's."""
        share = bind(self.response.branching, values)
        return namespace(share).log1p(-share * self.tied)

    @functools.cached_property
    def pasts(self) -> list[Past]:
        return [
            Past.of(self.response, row, self.data) for row in range(len(self.data.groups or [0]))
        ]

    @functools.cached_property
    def features(self) -> np.ndarray:
        """A row for each event, or each bin."""
        if isinstance(self.data, Counts):
            return lagged(self.data, self.response)
        rows = [np.flatnonzero(self.data.member == row) for row in range(len(self.pasts))]
        found = [past.at(self.data.x[own]) for past, own in zip(self.pasts, rows)]
        return np.vstack(found)[np.argsort(np.concatenate(rows))] if found[1:] else found[0]

    def likelihood(self, inner: Likelihood, bins: Counts) -> Excited:
        if isinstance(events := self.data, Counts):
            return ExcitedCounts(
                self.response, self.features, self.tied, inner, 1.0 * bins.informative.ravel()
            )
        from scipy.spatial import KDTree

        cells, mass = bins.locate(events.x), bins.mass.ravel()
        if (stranded := mass[cells] == 0).any():  # on the window's very border
            nearest = KDTree(bins.centres[mass > 0]).query(events.x[stranded])[1]
            cells[stranded] = np.flatnonzero(mass > 0)[nearest]
        density = 1.0 if events.density is None else events.density.at(events.frame, events.x)
        columns, shape = cells + len(mass) * events.member.astype(int), (len(events),)
        placement = Sparse.of(
            np.arange(len(events)), columns, density / mass[cells], shape, bins.counts.size
        )
        return ExcitedEvents(
            self.response, self.features, self.tied, placement, 1 / bins.informative.sum()
        )
