"""How counts scatter about their expected value, given as its log, `eta`."""

from typing import Any

import jax.scipy.special
import numpy as np
import numpyro.distributions as dist
import scipy.special

from gpcox.arrays import Array, Module, namespace


class Poisson(Module):
    def log_ratio(self, counts: Array, eta: Array) -> Array:
        """The log density plus `constant`. It stays small, and so precise, for huge counts."""
        xp = namespace(counts, eta)
        return counts * (eta - xp.log(xp.maximum(counts, 1))) + counts - xp.exp(eta)

    def constant(self, counts: Array) -> Array:
        return scipy.special.gammaln(counts + 1) - scipy.special.xlogy(counts, counts) + counts

    def log_density(self, counts: Array, eta: Array) -> Array:
        return self.log_ratio(counts, eta) - self.constant(counts)

    def excess(self, mean: Array) -> Array:
        """The variance over the mean."""
        return 1.0

    def fisher(self, eta: Array) -> Array:
        mean = namespace(eta).exp(eta)
        return mean / self.excess(mean)

    def score(self, counts: Array, eta: Array) -> Array:
        """The derivative of the log density in `eta`."""
        mean = namespace(eta).exp(eta)
        return (counts - mean) / self.excess(mean)

    def distribution(self, mean: Array) -> Any:
        return dist.Poisson(mean)

    def sample(self, rng: np.random.Generator, mean: Array) -> Array:
        if (mean > 1e18).any():
            raise OverflowError(
                f"An expected count of {mean.max():.3g} is too large to simulate. "
                "Give the kernel's scale a tighter prior."
            )
        return rng.poisson(mean)


class NegativeBinomial(Poisson):
    """Counts of variance `mean + dispersion * mean^2`."""

    dispersion: Any

    def log_ratio(self, counts: Array, eta: Array) -> Array:
        xp, size = namespace(counts, eta, self), 1 / self.dispersion
        log_gamma = (scipy if xp is np else jax.scipy).special.gammaln
        odds = eta - xp.log(size)
        rising = log_gamma(counts + size) - log_gamma(size)
        return rising + counts * odds - (counts + size) * xp.log1p(xp.exp(odds))

    def constant(self, counts: Array) -> Array:
        return scipy.special.gammaln(counts + 1)

    def excess(self, mean: Array) -> Array:
        return 1 + self.dispersion * mean

    def distribution(self, mean: Array) -> Any:
        return dist.NegativeBinomial2(mean, 1 / self.dispersion)

    def sample(self, rng: np.random.Generator, mean: Array) -> Array:
        return super().sample(rng, rng.gamma(1 / self.dispersion, self.dispersion * mean))
