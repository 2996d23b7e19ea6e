"""A scalar prior as an increasing function of a standard normal `t`.

    value = bound(centre + spread * warp(t))

`bound` takes the real line to the prior's support. `warp` is the identity for the normal,
log-normal and logit-normal, and otherwise a table. So inference sees only standard normals.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions.transforms import AffineTransform, SigmoidTransform
from scipy.special import ndtr, ndtri, ndtri_exp

from gpcox.backend import devices
from gpcox.backend.arrays import Array, Module, namespace, static

# A quantile function and a log density spare the usual priors any compilation.
_CLOSED: dict[type, tuple[Callable[[Any, Array], Array], Callable[[Any, Array], Array]]] = {
    dist.HalfNormal: (
        lambda d, p: float(d.scale) * ndtri((1 + p) / 2),
        lambda d, x: -((x / float(d.scale)) ** 2) / 2,
    ),
    dist.Exponential: (
        lambda d, p: -np.log1p(-p) / float(d.rate),
        lambda d, x: -float(d.rate) * x,
    ),
    dist.Uniform: (
        lambda d, p: float(d.low) + p * (float(d.high) - float(d.low)),
        lambda d, x: np.zeros_like(x),
    ),
    dist.LogUniform: (
        lambda d, p: float(d.low) * (float(d.high) / float(d.low)) ** p,
        lambda d, x: -np.log(x),
    ),
}
_KNOTS = np.sinh(np.linspace(-17, 17, 9001))  # in spreads: dense near 0, and out to ten million
_LEVELS = ndtr(np.linspace(-3, 3, 601))  # of more knots, which follow a prior's every hump
_FURTHEST = 1000.0  # sd of the normal; the table ends there


@jax.jit
def _log_prob(distribution: Any, values: Array) -> Array:
    return distribution.log_prob(values)


class Prior(Module):
    distribution: Any  # None for a fixed number
    low: float
    high: float
    centre: float
    spread: float
    warp: tuple[Array, Array, Array] | None  # knots in t, the values there, and the slopes between
    bounded: tuple[bool, bool] = static()

    @classmethod
    def of(cls, name: str, given: Any, low: float = -math.inf, high: float = math.inf) -> Prior:
        """Check a user's number or distribution. A normal one is cut to the parameter's range."""
        if not isinstance(given, dist.Distribution):
            if np.ndim(given) or not np.isfinite(given):
                raise ValueError(
                    f"{name}={given!r} must be a finite number or a NumPyro distribution."
                )
            return cls(None, low, high, float(given), 0.0, None, (False, False))
        if given.shape() != () or given.support.is_discrete:
            raise ValueError(
                f"The prior of {name} must be a continuous distribution of one number, "
                f"not a {type(given).__name__} of shape {given.shape()}."
            )
        if type(given) is dist.Normal and low > -math.inf:
            top = high if high < math.inf else None
            given = dist.TruncatedNormal(given.loc, given.scale, low=low, high=top)
        least = float(getattr(given.support, "lower_bound", -math.inf))
        most = float(getattr(given.support, "upper_bound", math.inf))
        if least < low or most > high:
            raise ValueError(
                f"The {type(given).__name__} prior of {name} reaches outside {low} to "
                f"{high}. Choose one within that range, such as LogNormal or Uniform."
            )
        prior = cls(given, least, most, 0.0, 1.0, None, (least > -math.inf, most < math.inf))
        if normal := _underlying_normal(given):
            return prior.replace(centre=float(normal.loc), spread=float(normal.scale))
        with np.errstate(all="ignore"), numpyro.validation_enabled(False):
            return prior._tabulated()

    def _tabulated(self) -> Prior:
        """Integrate the density from both ends, in logs, so that the far tails stay exact."""
        d = self.distribution
        if type(d) in _CLOSED:
            quantiles, log_prob = _CLOSED[type(d)][0](d, _LEVELS), _CLOSED[type(d)][1]
        else:
            devices.require_jax()
            draws = np.asarray(d.sample(jax.random.key(0), (20_000,)), float)
            quantiles, log_prob = np.quantile(draws, _LEVELS), _log_prob
        quantiles = self.coordinate(quantiles)
        below, centre, above = np.interp(ndtr([-1, 0, 1]), _LEVELS, quantiles)
        spread = (above - below) / 2
        knots = np.union1d(_KNOTS, ((quantiles - centre) / spread).round(6))
        values, slopes = self._bound(centre + spread * knots)
        density = np.asarray(log_prob(d, values)) + np.log(slopes)
        kept = (abs(density) < _FURTHEST**2) & (values > self.low) & (values < self.high)
        knots, density = knots[kept], density[kept]
        # Each piece's mass, for a log density that is straight along it.
        fall = abs(np.diff(density)) + 1e-12
        pieces = np.maximum(density[1:], density[:-1])
        pieces += np.log(np.diff(knots) * -np.expm1(-fall) / fall)
        pieces -= np.logaddexp.reduce(pieces)
        left, right = np.logaddexp.accumulate(pieces), np.logaddexp.accumulate(pieces[::-1])[::-1]
        t = np.where(left[:-1] < right[1:], ndtri_exp(left[:-1]), -ndtri_exp(right[1:]))
        rising = np.diff(t, prepend=-np.inf) > 1e-6  # a gap in the prior is one steep piece
        t, knots = t[rising], knots[1:-1][rising]
        warp = (t, knots, np.diff(knots) / np.diff(t))
        return self.replace(centre=float(centre), spread=float(spread), warp=warp)

    @property
    def straight(self) -> bool:
        """Whether the value is `centre + spread * t`."""
        return self.warp is None and not any(self.bounded)

    def smooth(self) -> Prior:
        """The same support, reached without the table. For optimisers, which ignore the prior."""
        return self.replace(warp=None)

    def _bound(self, u: Array) -> tuple[Array, Array]:
        xp = namespace(u, self.centre)
        if all(self.bounded):
            up, down = (xp.exp(-xp.logaddexp(0.0, sign * u)) for sign in (-1, 1))
            return self.low + (self.high - self.low) * up, (self.high - self.low) * up * down
        if self.bounded[0]:
            return self.low + xp.exp(u), xp.exp(u)
        return (self.high - xp.exp(-u), xp.exp(-u)) if self.bounded[1] else (u, xp.ones_like(u))

    def _warped(self, t: Array) -> tuple[Array, Array]:
        """`warp` and its slope."""
        if self.warp is None:
            return t, 1.0
        xp = namespace(t, self.centre)
        knots, values, slopes = map(xp.asarray, self.warp)
        piece = xp.searchsorted(knots[1:-1], t)
        kind, slope = xp.result_type(t, 0.0), slopes[piece]
        return (values[piece] + slope * (t - knots[piece])).astype(kind), slope.astype(kind)

    def value(self, t: Array) -> Array:
        u = self.centre + self.spread * self._warped(t)[0]
        return self._bound(u)[0] if any(self.bounded) else u

    def slope(self, t: Array) -> Array:
        """The derivative of `value`."""
        u, slope = self._warped(t)
        return self._bound(self.centre + self.spread * u)[1] * self.spread * slope

    def log_density(self, t: np.ndarray) -> np.ndarray:
        """At the `value` of `t`."""
        return -(t**2 + math.log(2 * math.pi)) / 2 - np.log(self.slope(t) + 1e-300)

    def coordinate(self, value: Array) -> Array:
        """The inverse of `value`."""
        u = value
        if any(self.bounded):
            above = np.log(np.maximum(value - self.low, 1e-300)) if self.bounded[0] else 0.0
            below = np.log(np.maximum(self.high - value, 1e-300)) if self.bounded[1] else 0.0
            u = above - below
        u = (u - self.centre) / (self.spread or 1.0)
        return u if self.warp is None else np.interp(u, self.warp[1], self.warp[0])


def _underlying_normal(d: Any) -> Any:
    """The normal that `bound` takes to the distribution `d`, if there is one."""
    if type(d) in (dist.Normal, dist.LogNormal):
        return d
    if type(d) is dist.TransformedDistribution and type(d.base_dist) is dist.Normal:
        logit = [type(step) for step in d.transforms] == [SigmoidTransform, AffineTransform]
        if logit and d.transforms[1].scale > 0 and hasattr(d.support, "upper_bound"):
            return d.base_dist
    return None


def components(distribution: Any) -> tuple[Any, ...]:
    """Split a distribution over a vector of independent numbers into scalar ones."""
    (size,) = distribution.shape()
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    if not all(hasattr(distribution, key) for key in distribution.arg_constraints) or hasattr(
        distribution, "low"
    ):
        raise ValueError("Give this prior as a tuple, with one distribution for each axis.")
    return tuple(
        type(distribution)(
            **{
                key: float(np.broadcast_to(getattr(distribution, key), size)[i])
                for key in distribution.arg_constraints
            }
        )
        for i in range(size)
    )
