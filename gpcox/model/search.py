"""Find the Gaussian approximation, on a layout that suits it and at the better optimum."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpcox.inference import nested, optima, settings
from gpcox.inference.gaussian import Gaussian
from gpcox.inference.problem import Report
from gpcox.model import starts, timing
from gpcox.model.layout import Layout

_ENLARGEMENTS, _TRIMS = 6, 3  # changes of layout in one fit, at most
_LONG_TAILS = 1.5  # along one axis, it is cheap to allow for tails this much longer than normal
_COSTLY = 20_000  # latents; a larger fit looks for a lighter layout as it goes,
_FAR = 0.9  # whenever its parameters have moved this far
_SHORT_STEPS = 0.3  # from a second start; long ones would jump its basin


class Attempt(NamedTuple):
    layout: Layout
    t: np.ndarray
    fit: Any = None  # the Gaussian
    history: tuple[dict[str, Any], ...] = ()
    enlargements: int = 0
    trims: int = 0
    rival: tuple[np.ndarray, float] | None = None  # another optimum's `t`, and its share


def _likely(fit: Gaussian, widen: float = 1.0) -> np.ndarray:
    t, root = fit.centre.t, np.linalg.cholesky(fit.marginal.covariance)
    return t + widen * starts.scores(len(t)) @ root.T


@dataclasses.dataclass(frozen=True)
class Search:
    rng: np.random.Generator
    limit: int  # of the iterations on one layout
    report: Report = lambda text: None
    affordable: Callable[[Layout], bool] = lambda layout: True
    precise: bool = False

    def revised(self, attempt: Attempt, t: np.ndarray, drawn: bool = False) -> Attempt:
        """On a better layout if the parameters `t` call for one, or else this very attempt."""
        layout = attempt.layout.revised(attempt.layout.model.values(t), drawn)
        spent = attempt.enlargements >= _ENLARGEMENTS
        if layout is attempt.layout or spent or not self.affordable(layout):
            return attempt
        return attempt._replace(layout=layout, enlargements=attempt.enlargements + 1)

    def _trimmed(self, attempt: Attempt, fit: Gaussian) -> Attempt:
        if attempt.trims >= _TRIMS:
            return attempt
        t = _likely(fit, _LONG_TAILS if len(attempt.layout.cells.grain) == 1 else 1.0)
        layout = attempt.layout.trimmed(attempt.layout.model.values(t))
        lighter = attempt._replace(layout=layout, trims=attempt.trims + 1)
        return attempt if layout is attempt.layout else lighter

    def gaussian(
        self,
        layout: Layout,
        t: np.ndarray,
        radius: float = _SHORT_STEPS,
        interrupt: Callable[[Gaussian], bool] = lambda fit: False,
    ) -> Gaussian:
        """At the optimum nearest to `t`, on this very layout."""
        climb = functools.partial(
            nested.approximate, rng=self.rng, limit=self.limit, report=self.report
        )
        start = nested.Start(t, 0.0, radius)
        return timing.approximate(layout, start, climb, interrupt, self.precise)

    def climb(
        self,
        attempt: Attempt,
        futile: Callable[[np.ndarray], bool] = lambda t: False,
        radius: float = 1.0,
    ) -> Attempt:
        """To the nearest optimum, changing the layout as need be."""
        looked, layout = [attempt.t], attempt.layout

        def astray(fit: Gaussian) -> bool:
            moved = abs(fit.centre.t - looked[-1]).max(initial=0) >= _FAR
            if moved and layout.model.traits.size >= _COSTLY:
                looked.append(fit.centre.t)
                return futile(looked[-1]) or self._trimmed(attempt, fit) is not attempt
            return futile(fit.centre.t)

        fit = self.gaussian(layout, attempt.t, radius, astray)
        reached = attempt._replace(t=fit.centre.t, fit=fit, history=attempt.history + fit.history)
        finished = fit.converged or len(fit.history) == self.limit
        if futile(reached.t) or (finished and not fit.converged and self.limit < 20):
            return reached
        better = self.revised(reached, _likely(fit)) if finished else reached
        if better is reached and not (finished and fit.narrow):
            better = self._trimmed(reached, fit)
        return reached if better is reached else self.climb(better, futile, radius)

    def best(self, attempt: Attempt) -> Attempt:
        """At the better optimum, if a slow and a fast rate both explain the data."""
        first = self.climb(attempt)
        t = starts.shorter(first.layout, first.fit) if first.fit.converged else None
        precision = np.linalg.inv(first.fit.marginal.covariance)

        def returned(t: np.ndarray) -> bool:
            """Whether `t` lies within the bulk of the first optimum's Gaussian."""
            return bool((t - first.t) @ precision @ (t - first.t) < 4 + len(t))

        if t is None or returned(t):
            return first
        second = self.revised(first._replace(t=t, history=()), t[None])
        second = self.climb(second, returned, _SHORT_STEPS)
        if returned(second.t) or not second.fit.converged:
            return first
        lead = self.log_mass(second) - self.log_mass(first)
        winner, loser = (second, first) if lead > 0 else (first, second)
        if abs(lead) > settings.RIVAL or self.precise:
            return winner
        spec, t = first.layout.spec, np.vstack([_likely(first.fit), _likely(second.fit)])
        cells = max(first.layout.cells, second.layout.cells, key=lambda cells: cells.size)
        both = Layout.of(spec, cells, spec.parameters.values(t))
        return winner._replace(layout=both, rival=(loser.t, 1 / (1 + math.exp(abs(lead)))))

    def log_mass(self, attempt: Attempt) -> float:
        return optima.log_mass(attempt.fit, self.rng) + attempt.layout.model.saturated()
