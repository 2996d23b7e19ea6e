"""The intercept and the covariates' coefficients."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import numpyro.distributions as dist

from gpcox.arrays import Array, Module, namespace, static
from gpcox.kernels.priors import KNOTS, Prior


class Effect(Module):
    """One coefficient, `loc + sd * latent`, times `values` on the cells or on the bins.

    A prior that is not normal enters as a correction to the normal of the same centre and width.
    """

    values: Array  # less `centre`; of shape (groups or 1, cells or bins)
    centre: float
    loc: float
    sd: float  # 0 for a fixed coefficient
    prior: Any
    name: str = static()
    on_bins: bool = static()

    @classmethod
    def of(cls, name: str, given: Any, values: Array, centre: float, on_bins: bool) -> Effect:
        prior, sd = None, 0.0
        if isinstance(given, dist.Distribution):
            prior = Prior.of(name, given, -math.inf, math.inf)
            below, given, above = prior.quantile(np.array([-1.0, 0.0, 1.0]))
            sd = float(above - below) / 2
        elif np.ndim(given) or not np.isfinite(given):
            raise ValueError(f"{name}={given!r} must be a finite number or a NumPyro distribution.")
        effect = cls(values - centre, centre, float(given), sd, prior, name, on_bins)
        if effect.normal:
            return effect
        offset, slope = effect.constrain(sd * KNOTS)
        return effect.replace(prior=effect.prior.tabulated(given + offset, np.log(slope + 1e-300)))

    @property
    def normal(self) -> bool:
        return self.prior is None or type(self.prior.distribution) is dist.Normal

    def constrain(self, offset: Array) -> tuple[Array, Array]:
        """Fold `loc + offset` into the prior's support. Return the new offset and its slope."""
        if self.normal:
            return offset, 1.0
        xp, soft = namespace(offset), 0.05 * self.sd
        value, log_slope = self.loc + offset, 0.0
        for bounded, bound, sign in zip(
            self.prior.bounded, (self.prior.low, self.prior.high), (1, -1)
        ):
            if bounded:
                depth = sign * (value - bound) / soft
                value = bound + sign * soft * (xp.logaddexp(0.0, depth) + 1e-9)
                log_slope -= xp.logaddexp(0.0, -depth)
        return value - self.loc, xp.exp(log_slope)

    def log_weight(self, offset: Array) -> Array:
        """The log ratio of the prior to the normal."""
        return self.prior.log_density(offset / self.sd) + (offset / self.sd) ** 2 / 2

    def weight_slope(self, offset: Array) -> Array:
        return (self.prior.slope(offset / self.sd) + offset / self.sd) / self.sd


def reported(effects: tuple[Effect, ...], coefficients: list[Array]) -> dict[str, Array]:
    """Coefficients by name, with the intercept moved to where every covariate is 0."""
    table = {effect.name: value for effect, value in zip(effects, coefficients)}
    table["intercept"] = table["intercept"] - sum(
        effect.centre * value for effect, value in zip(effects, coefficients)
    )
    return table
