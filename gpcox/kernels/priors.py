"""A scalar prior, seen in the standardised, unbounded coordinate in which inference works."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions.transforms import SigmoidTransform
from scipy.special import expit, ndtr, ndtri

from gpcox.arrays import Array, Module, namespace, static

# Closed forms spare the usual priors the compilation that drawing from them would cost.
_QUANTILES: dict[type, Callable[[Any, Array], Array]] = {
    dist.Normal: lambda d, p: float(d.loc) + float(d.scale) * ndtri(p),
    dist.LogNormal: lambda d, p: np.exp(float(d.loc) + float(d.scale) * ndtri(p)),
    dist.HalfNormal: lambda d, p: float(d.scale) * ndtri((1 + p) / 2),
    dist.Exponential: lambda d, p: -np.log1p(-p) / float(d.rate),
    dist.Uniform: lambda d, p: float(d.low) + p * (float(d.high) - float(d.low)),
    dist.LogUniform: lambda d, p: float(d.low) * (float(d.high) / float(d.low)) ** p,
}
_LOG_DENSITIES: dict[type, Callable[[Any, Array], Array]] = {
    dist.HalfNormal: lambda d, x: -((x / float(d.scale)) ** 2) / 2,
    dist.Exponential: lambda d, x: -float(d.rate) * x,
    dist.Uniform: lambda d, x: np.zeros_like(x),
    dist.LogUniform: lambda d, x: -np.log(x),
}
KNOTS = np.sinh(np.linspace(-17, 17, 9001))  # of a tabulated density, out to ten million sd
_SCORES = np.linspace(-4, 4, 161)


@jax.jit
def _log_prob(distribution: Any, values: Array) -> Array:
    return distribution.log_prob(values)


class Prior(Module):
    """`value(t)` maps a roughly standard-normal `t` onto the distribution's support."""

    distribution: Any
    low: float
    high: float
    centre: float
    spread: float
    quantiles: Array
    densities: Array  # the log density at KNOTS, or None if it is the standard normal's
    bounded: tuple[bool, bool] = static()

    @classmethod
    def of(cls, name: str, distribution: Any, low: float, high: float) -> Prior:
        """Check a user's distribution. A normal one is cut to the parameter's range."""
        if distribution.shape() != () or distribution.support.is_discrete:
            raise ValueError(
                f"The prior of {name} must be a continuous distribution of one number, "
                f"not a {type(distribution).__name__} of shape {distribution.shape()}."
            )
        if type(distribution) is dist.Normal and low > -math.inf:
            top = high if high < math.inf else None
            distribution = dist.TruncatedNormal(
                distribution.loc, distribution.scale, low=low, high=top
            )
        least = float(getattr(distribution.support, "lower_bound", -math.inf))
        most = float(getattr(distribution.support, "upper_bound", math.inf))
        if least < low or most > high:
            raise ValueError(
                f"The {type(distribution).__name__} prior of {name} reaches outside {low} to "
                f"{high}. Choose one within that range, such as LogNormal or Uniform."
            )
        if type(distribution) in _QUANTILES:
            values = _QUANTILES[type(distribution)](distribution, ndtr(_SCORES))
        elif type(getattr(distribution, "base_dist", None)) is dist.Normal and hasattr(
            distribution, "transforms"
        ):
            values = _QUANTILES[dist.Normal](distribution.base_dist, ndtr(_SCORES))
            for transform in distribution.transforms:
                logistic = type(transform) is SigmoidTransform
                values = expit(values) if logistic else transform(values)
            values = np.sort(np.asarray(values))
        else:
            draws = np.asarray(distribution.sample(jax.random.key(0), (50_000,)), float)
            values = np.quantile(draws, ndtr(_SCORES))
        bounded = (least > -math.inf, most < math.inf)
        prior = cls(distribution, least, most, 0.0, 1.0, values, None, bounded)
        below, centre, above = prior.coordinate(prior.quantile(np.array([-1.0, 0.0, 1.0])))
        prior = prior.replace(centre=float(centre), spread=float(above - below) / 2)
        if low == -math.inf or np.allclose(prior.coordinate(values), _SCORES):
            return prior  # a coefficient has a coordinate of its own, and tabulates in that
        with np.errstate(over="ignore"):
            return prior.tabulated(*prior._transform(KNOTS))

    def tabulated(self, values: Array, log_jacobian: Array) -> Prior:
        """With the density of a coordinate that takes `KNOTS` to `values`."""
        closed = _LOG_DENSITIES.get(type(self.distribution))
        with np.errstate(all="ignore"), numpyro.validation_enabled(False):
            densities = np.asarray((closed or _log_prob)(self.distribution, values)) + log_jacobian
        # Where a value has rounded to its bound or overflowed, go on falling.
        finite = abs(densities) < 1e20
        beyond = abs(KNOTS - np.clip(KNOTS, *KNOTS[finite][[0, -1]]))
        densities = np.interp(KNOTS, KNOTS[finite], densities[finite]) - beyond
        return self.replace(densities=densities - densities.max())

    def quantile(self, score: Array) -> Array:
        """The value that lies as far into the prior as `score` lies into a standard normal."""
        return np.interp(score, _SCORES, self.quantiles)

    def _transform(self, t: Array) -> tuple[Array, Array]:
        xp = namespace(t)
        u = self.centre + self.spread * t
        if all(self.bounded):
            up, down = -xp.logaddexp(0.0, -u), -xp.logaddexp(0.0, u)
            return self.low + (self.high - self.low) * xp.exp(up), up + down
        return self.low + xp.exp(u), u  # every kernel parameter has a lower bound

    def value(self, t: Array) -> Array:
        return self._transform(t)[0]

    def coordinate(self, value: Array) -> Array:
        """The inverse of `value`."""
        u = value
        if any(self.bounded):
            above = np.log(np.maximum(value - self.low, 1e-300)) if self.bounded[0] else 0.0
            below = np.log(np.maximum(self.high - value, 1e-300)) if self.bounded[1] else 0.0
            u = above - below if self.bounded[0] else below
        return (u - self.centre) / self.spread

    def log_density(self, t: Array) -> Array:
        """The log density of `t`, up to a constant."""
        if self.densities is None:
            return -(t**2) / 2
        return namespace(t).interp(t, KNOTS.astype(t.dtype), self.densities).astype(t.dtype)

    def slope(self, t: Array) -> Array:
        """The derivative of `log_density`."""
        if self.densities is None:
            return -t
        return (self.log_density(t + 0.02) - self.log_density(t - 0.02)) / 0.04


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
