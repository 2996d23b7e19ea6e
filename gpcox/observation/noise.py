"""Each bin's own effect: a gamma factor of mean 1 on its rate, which is integrated out."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import numpyro.distributions as dist

from gpcox.backend.arrays import Array, namespace
from gpcox.observation.likelihoods import (
    Likelihood,
    NegativeBinomial,
    Poisson,
    Presence,
    ZeroInflated,
    logistic,
)
from gpcox.priors.parameters import Parameters


class Noise(NegativeBinomial):
    """The negative binomial, with each bin's factor taken as a real part of its expected count.

    `dispersion` is the variance of that factor: a number, a NumPyro prior, or left out.
    """

    automatic: ClassVar = {"dispersion": lambda: dist.LogNormal(math.log(0.02), 2.5)}


class Outliers(Noise):
    """`Noise`, where a share `outlier_share` of the bins have `outlier_dispersion` more of it.

    `dispersion` is that of the other bins. Each is a number, a NumPyro prior, or left out.
    """

    outlier_share: Any = None
    outlier_dispersion: Any = None
    automatic: ClassVar = Noise.automatic | {
        "outlier_share": lambda: dist.TransformedDistribution(
            dist.Normal(-4.0, 0.8), dist.transforms.SigmoidTransform()
        ),
        "outlier_dispersion": lambda: dist.LogNormal(math.log(0.5), 1.0),
    }

    def resolve(self, parameters: Parameters, prefix: str) -> Likelihood:
        share = self.outlier_share
        top = getattr(share.support, "upper_bound", 2) if hasattr(share, "support") else share
        if top is not None and top > 1:
            raise ValueError(f"outlier_share={share!r} must lie between 0 and 1.")
        return super().resolve(parameters, prefix)

    def parts(self) -> list[tuple[Any, NegativeBinomial]]:
        """The two kinds of bin, each with its share."""
        wild = self.dispersion + self.outlier_dispersion
        return [
            (1 - self.outlier_share, NegativeBinomial(self.dispersion)),
            (self.outlier_share, NegativeBinomial(wild)),
        ]

    def _logs(self, counts: Array, eta: Array) -> list[Array]:
        xp = namespace(counts, eta, self)
        return [xp.log(share) - part.energy(counts, eta) for share, part in self.parts()]

    def chances(self, counts: Array, eta: Array) -> list[Array]:
        """Of each kind, given a bin's count."""
        usual, wild = self._logs(counts, eta)
        ordinary = logistic(usual - wild)
        return [ordinary, 1 - ordinary]

    def factor(self, rng: np.random.Generator, counts: Array, mean: Array) -> Array:
        wild = rng.random(mean.shape) < self.chances(counts, np.log(mean + 1e-300))[1]
        own = NegativeBinomial(self.dispersion + wild * self.outlier_dispersion)
        return own.factor(rng, counts, mean)

    def energy(self, counts: Array, eta: Array) -> Array:
        return -namespace(counts, eta, self).logaddexp(*self._logs(counts, eta))

    def _shrinkage(self, counts: Array, eta: Array, mean: Array) -> Array:
        pairs = zip(self.chances(counts, eta), self.parts())
        return sum(chance / (1 + part.dispersion * mean) for chance, (_, part) in pairs)

    def score(self, counts: Array, eta: Array) -> Array:
        mean = namespace(eta).exp(eta)
        return (counts - mean) * self._shrinkage(counts, eta, mean)

    def slopes(self, counts: Array, eta: Array) -> tuple[Array, Iterable[Array]]:
        own = self.rounded(eta)
        (ordinary, odd), share = own.chances(counts, eta), own.outlier_share
        (score, (usual,)), (other, (wild,)) = (p.slopes(counts, eta) for _, p in own.parts())
        slopes = [ordinary * usual + odd * wild, ordinary / (1 - share) - odd / share, odd * wild]
        return ordinary * score + odd * other, slopes

    def fisher(self, counts: Array, eta: Array) -> Array:
        mean = namespace(eta).exp(eta)
        return mean * self._shrinkage(counts, eta, mean)

    def moments(self, mean: Array) -> tuple[Array, Array]:
        excess = self.dispersion + self.outlier_share * self.outlier_dispersion
        return mean, mean * (1 + excess * mean)

    def distribution(self, mean: Array) -> Any:
        return Likelihood.distribution(self, mean)

    def sample(self, rng: np.random.Generator, mean: Array) -> Array:
        wild = rng.random(np.broadcast(mean, self.outlier_share).shape) < self.outlier_share
        dispersion = self.dispersion + wild * self.outlier_dispersion
        return Poisson().sample(rng, rng.gamma(1 / dispersion, dispersion * mean))


NAMED = {
    "poisson": Poisson,
    "negative-binomial": NegativeBinomial,
    "noise": Noise,
    "outliers": Outliers,
    "zero-inflated": ZeroInflated,
    "presence": Presence,
}
