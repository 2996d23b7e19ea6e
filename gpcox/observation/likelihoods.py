"""How counts scatter about their expected value, given as its log, `eta`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.scipy.special
import numpy as np
import numpyro.distributions as dist
import scipy.special

from gpcox.backend import devices
from gpcox.backend.arrays import Array, Module, namespace, with_columns
from gpcox.priors.parameters import Parameters

_DIFFERENCE = 1e-5  # relative step of a finite difference
_MOST = 1e18  # NumPy simulates no larger count


def _special(x: Array) -> Any:
    return (scipy if namespace(x) is np else jax.scipy).special


def _log_gamma(x: Array) -> Array:
    return _special(x).gammaln(x)


def _rising(function: Any, counts: Array, size: Array) -> Array:
    """`function(counts + size) - function(size)`. Small counts repeat, so they are looked up."""
    if namespace(counts, size) is not np:
        return function(counts + size) - function(size)
    kind, size, whole = (
        np.result_type(counts, size),
        np.asarray(size, float),
        np.asarray(counts, int),
    )
    shared = whole.ndim == 1 and size.shape[-1:] == (1,)
    if shared and whole.max() < whole.size / 2 and (whole == counts).all():
        table = function(np.arange(whole.max() + 1) + size) - function(size)
        return table.astype(kind).take(whole, -1)
    return (function(counts + size) - function(size)).astype(kind)


def logistic(x: Array) -> Array:
    return 0.5 + 0.5 * namespace(x).tanh(x / 2)


class Likelihood(Module):
    """Subclass it, and write `log_density` with `jax.numpy`, and `sample` with NumPy.

    Both work element by element. Each field is a parameter: a number, or a NumPyro prior.
    JAX finds the derivatives, unless `score` and `fisher` are written too.
    """

    automatic: ClassVar[Mapping[str, Any]] = {}  # for parameters left out: makers of their priors
    limits: ClassVar[tuple[float, float]] = (-math.inf, math.inf)  # of the parameters
    joint: ClassVar[bool] = False  # whether its methods need all the bins at once, and flat
    rounds_well: ClassVar[bool] = False  # whether NumPy may hand it single precision

    def log_density(self, counts: Array, eta: Array) -> Array:
        raise NotImplementedError

    def sample(self, rng: np.random.Generator, mean: Array) -> Array:
        """Counts, where `mean` is `exp(eta)`."""
        raise NotImplementedError

    def energy(self, counts: Array, eta: Array) -> Array:
        """The negative log density, less anything that depends on the counts alone."""
        return -_derivatives(self, counts, eta)[0]

    def score(self, counts: Array, eta: Array) -> Array:
        """The derivative of the log density in `eta`."""
        return _derivatives(self, counts, eta)[1]

    def fisher(self, counts: Array, eta: Array) -> Array:
        """The information about `eta`. It only shapes the steps, so a rough one will do."""
        return abs(_derivatives(self, counts, eta)[2])

    def slopes(self, counts: Array, eta: Array) -> tuple[Array, Iterable[Array]]:
        """The score, and for each parameter in turn the energy's derivative in it."""
        leaves, form = jax.tree.flatten(self)

        def slope(i: int) -> Array:
            step = _DIFFERENCE * abs(leaves[i]) + 1e-10
            above, below = (
                jax.tree.unflatten(form, [*leaves[:i], leaves[i] + s, *leaves[i + 1 :]]).energy(
                    counts, eta
                )
                for s in (step, -step)
            )
            return (above - below) / (2 * step)

        return self.score(counts, eta), map(slope, range(len(leaves)))

    def moments(self, mean: Array) -> tuple[Array, Array]:
        """The counts' mean and variance. They only scale the residuals of the checks."""
        return mean, mean

    def distribution(self, mean: Array) -> Any:
        """For NumPyro."""
        return _Distribution(self, mean)

    def resolve(self, parameters: Parameters, prefix: str) -> Likelihood:
        """Register the parameters, and return the likelihood with slots in their place."""
        changes = {}
        for field in dataclasses.fields(self):
            value, (low, high) = getattr(self, field.name), self.limits
            value = self.automatic[field.name]() if value is None else value
            if not isinstance(value, dist.Distribution) and not low < value < high:
                raise ValueError(
                    f"{field.name}={value!r} must lie between {low} and {high}, or be a NumPyro "
                    "distribution."
                )
            changes[field.name] = parameters.add(prefix + field.name, value, low, high)
        return self.replace(**changes)


@devices.compiled_rows
def _differentiate(_: None, row: Any) -> tuple[Array, Array, Array]:
    likelihood, counts, eta = row
    slope = jax.grad(lambda eta: likelihood.log_density(counts, eta).sum())
    return likelihood.log_density(counts, eta), *jax.jvp(slope, (eta,), (eta * 0 + 1,))


def _derivatives(likelihood: Likelihood, counts: Array, eta: Array) -> tuple[Array, Array, Array]:
    row = jax.tree.map(namespace(eta).atleast_1d, (likelihood, counts, eta))
    return _differentiate(None, row)


class _Distribution(dist.Distribution):
    support = dist.constraints.nonnegative_integer
    pytree_data_fields = ("likelihood", "rate")

    def __init__(self, likelihood: Likelihood, rate: Array) -> None:
        self.likelihood, self.rate = likelihood, rate
        super().__init__(np.shape(rate))

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        return self.likelihood.log_density(value, jax.numpy.log(self.rate))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        def draw(seed: Any, likelihood: Likelihood, rate: Array) -> Array:
            likelihood, rate = devices.cast((likelihood, rate), float)
            rng, mean = np.random.default_rng(np.asarray(seed)), np.broadcast_to(rate, kind.shape)
            return likelihood.sample(rng, mean).astype(np.int32)

        kind = jax.ShapeDtypeStruct(sample_shape + self.batch_shape, np.int32)
        arguments = (jax.random.key_data(key), self.likelihood, self.rate)
        return jax.pure_callback(draw, kind, *arguments, vmap_method="sequential")


class Poisson(Likelihood):
    rounds_well = True

    def energy(self, counts: Array, eta: Array) -> Array:
        """It stays small, and so precise, for huge counts."""
        xp = namespace(counts, eta)
        return xp.exp(eta) - counts - counts * (eta - xp.log(xp.maximum(counts, 1)))

    def log_density(self, counts: Array, eta: Array) -> Array:
        xp = namespace(counts, eta)
        return counts * eta - xp.exp(eta) - _log_gamma(counts + 1.0)

    def score(self, counts: Array, eta: Array) -> Array:
        return counts - namespace(eta).exp(eta)

    def fisher(self, counts: Array, eta: Array) -> Array:
        return namespace(eta).exp(eta)

    def distribution(self, mean: Array) -> Any:
        return dist.Poisson(mean)

    def sample(self, rng: np.random.Generator, mean: Array) -> Array:
        if (mean > _MOST).any():
            raise OverflowError(
                f"An expected count of {mean.max():.3g} is too large to simulate. "
                "Give the kernel's scale a tighter prior."
            )
        return rng.poisson(mean)


class NegativeBinomial(Likelihood):
    """Counts of variance `mean + dispersion * mean^2`."""

    dispersion: Any = None
    automatic: ClassVar = {"dispersion": lambda: dist.LogNormal(math.log(0.1), 2.0)}
    limits = (0.0, math.inf)

    def energy(self, counts: Array, eta: Array) -> Array:
        xp, size = namespace(counts, eta, self), 1 / self.dispersion
        odds = eta - xp.log(size)
        rising = _rising(_log_gamma, counts, size)
        return (counts + size) * xp.log1p(xp.exp(odds)) - rising - counts * odds

    def log_density(self, counts: Array, eta: Array) -> Array:
        return -self.energy(counts, eta) - _log_gamma(counts + 1.0)

    def score(self, counts: Array, eta: Array) -> Array:
        mean = namespace(eta).exp(eta)
        return (counts - mean) / (1 + self.dispersion * mean)

    def fisher(self, counts: Array, eta: Array) -> Array:
        mean = namespace(eta).exp(eta)
        return mean / (1 + self.dispersion * mean)

    def slopes(self, counts: Array, eta: Array) -> tuple[Array, Iterable[Array]]:
        xp, dispersion = namespace(eta, self), self.rounded(eta).dispersion
        mean, size = xp.exp(eta), 1 / dispersion
        score = (counts - mean) / (1 + dispersion * mean)
        rising = _rising(_special((eta, self)).digamma, counts, size)
        return score, [(rising - xp.log1p(dispersion * mean)) * size**2 - score * size]

    def rounded(self, eta: Array) -> Self:
        """In the precision of `eta`. That will do for slopes, which only steer the chains."""
        return jax.tree.map(lambda value: namespace(eta, value).asarray(value, eta.dtype), self)

    def moments(self, mean: Array) -> tuple[Array, Array]:
        return mean, mean * (1 + self.dispersion * mean)

    def factor(self, rng: np.random.Generator, counts: Array, mean: Array) -> Array:
        """Draws of the gamma factor on each bin's mean, given its count."""
        return rng.gamma(1 / self.dispersion + counts, 1 / (1 / self.dispersion + mean))

    def distribution(self, mean: Array) -> Any:
        return dist.NegativeBinomial2(mean, 1 / self.dispersion)

    def sample(self, rng: np.random.Generator, mean: Array) -> Array:
        return Poisson().sample(rng, rng.gamma(1 / self.dispersion, self.dispersion * mean))


class _Explicit(Likelihood):
    """A likelihood whose log density runs in NumPy too, and so needs no compiling."""

    def energy(self, counts: Array, eta: Array) -> Array:
        return -self.log_density(counts, eta)


class ZeroInflated(_Explicit):
    """Poisson counts, of which a share `zero_share` are replaced by 0."""

    zero_share: Any = None
    automatic: ClassVar = {"zero_share": lambda: dist.Uniform(0.0, 1.0)}
    limits = (0.0, 1.0)

    def log_density(self, counts: Array, eta: Array) -> Array:
        xp = namespace(counts, eta, self)
        kept = xp.log1p(-self.zero_share) + Poisson().log_density(counts, eta)
        return xp.where(counts > 0, kept, xp.logaddexp(xp.log(self.zero_share), kept))

    def _real(self, counts: Array, mean: Array) -> Array:
        """The probability that a count was not replaced."""
        xp = namespace(counts, mean, self)
        return xp.where(counts > 0, 1.0, logistic(xp.log(1 / self.zero_share - 1) - mean))

    def score(self, counts: Array, eta: Array) -> Array:
        mean = namespace(eta).exp(eta)
        return self._real(counts, mean) * (counts - mean)

    def fisher(self, counts: Array, eta: Array) -> Array:
        mean = namespace(eta).exp(eta)
        return self._real(counts, mean) * mean

    def moments(self, mean: Array) -> tuple[Array, Array]:
        kept = (1 - self.zero_share) * mean
        return kept, kept * (1 + self.zero_share * mean)

    def sample(self, rng: np.random.Generator, mean: Array) -> Array:
        return Poisson().sample(rng, mean) * (rng.random(mean.shape) > self.zero_share)


class Presence(_Explicit):
    """1 if a bin holds any event, and otherwise 0."""

    def log_density(self, counts: Array, eta: Array) -> Array:
        xp = namespace(counts, eta)
        return xp.where(counts > 0, xp.log(-xp.expm1(-xp.exp(eta) - 1e-30)), -xp.exp(eta))

    def _pull(self, mean: Array) -> Array:
        xp = namespace(mean)
        mean = xp.clip(mean, 1e-30, 80)
        return mean / xp.expm1(mean)

    def score(self, counts: Array, eta: Array) -> Array:
        xp = namespace(counts, eta)
        return xp.where(counts > 0, self._pull(xp.exp(eta)), -xp.exp(eta))

    def fisher(self, counts: Array, eta: Array) -> Array:
        xp = namespace(counts, eta)
        mean = xp.exp(eta)
        pull = self._pull(mean)
        return xp.where(counts > 0, pull * abs(xp.minimum(mean, 80) + pull - 1), mean)

    def moments(self, mean: Array) -> tuple[Array, Array]:
        chance = -np.expm1(-mean)
        return chance, chance * np.exp(-mean)

    def sample(self, rng: np.random.Generator, mean: Array) -> Array:
        return (rng.exponential(size=mean.shape) < mean).astype(int)


class Binomial(_Explicit):
    """Successes in `trials`, where `eta` is the logit of their chance."""

    trials: Any

    def log_density(self, counts: Array, eta: Array) -> Array:
        """Less the binomial coefficient."""
        return counts * eta - self.trials * namespace(eta).logaddexp(0.0, eta)

    def score(self, counts: Array, eta: Array) -> Array:
        return counts - self.trials * logistic(eta)

    def fisher(self, counts: Array, eta: Array) -> Array:
        return self.trials * logistic(eta) * logistic(-eta)

    def distribution(self, mean: Array) -> Any:
        return dist.Binomial(self.trials.astype(int), logits=jax.numpy.log(mean))


class Censored(_Explicit):
    """Another likelihood, where the counts in some `bins` are only known to be among `options`."""

    inner: Likelihood
    bins: Array
    options: Array  # (most options, bins)
    barred: Array  # a large number where an option only pads its range, and otherwise 0

    joint = True

    @classmethod
    def of(cls, inner: Likelihood, ranges: np.ndarray) -> Censored:
        bins, low, high = ranges.T
        options = low + np.arange((high - low).max() + 1.0)[:, None]
        return cls(inner, bins.astype(np.int32), options, 1e30 * (options > high))

    def _options(self, eta: Array) -> tuple[Array, Array, Array, Array]:
        """Each range's log probability; and first by option, its share, its count and `eta`."""
        xp, own = namespace(eta, self), eta[..., self.bins]
        options, barred = (
            a[(slice(None), *[None] * (eta.ndim - 1))] for a in (self.options, self.barred)
        )
        densities = xp.asarray(self.inner.log_density(options, own)) - barred
        top = densities.max(0)
        shares = xp.exp(densities - top)
        return top + xp.log(shares.sum(0)), shares / shares.sum(0), options, own + 0 * options

    def log_density(self, counts: Array, eta: Array) -> Array:
        plain = namespace(eta, self).array(self.inner.log_density(counts, eta))
        return with_columns(plain, self.bins, self._options(eta)[0])

    def score(self, counts: Array, eta: Array) -> Array:
        _, shares, options, own = self._options(eta)
        mixed = (shares * self.inner.score(options, own)).sum(0)
        return with_columns(self.inner.score(counts, eta), self.bins, mixed)

    def slopes(self, counts: Array, eta: Array) -> tuple[Array, Iterable[Array]]:
        _, shares, options, own = self._options(eta)
        pairs = zip(self.inner.slopes(counts, eta)[1], self.inner.slopes(options, own)[1])
        mixed = (with_columns(plain, self.bins, (shares * each).sum(0)) for plain, each in pairs)
        return self.score(counts, eta), mixed

    def fisher(self, counts: Array, eta: Array) -> Array:
        _, shares, options, own = self._options(eta)
        scores = self.inner.score(options, own)
        mean, square = ((shares * scores**power).sum(0) for power in (1, 2))
        mixed = abs((shares * self.inner.fisher(options, own)).sum(0) - square + mean**2)
        return with_columns(self.inner.fisher(counts, eta), self.bins, mixed)

    def sample(self, rng: np.random.Generator, mean: Array) -> Array:
        return self.inner.sample(rng, mean)


class Measurement(Module):
    """Flat counts with their likelihood. `observed` is 1 where they count, and otherwise 0."""

    likelihood: Likelihood
    counts: Array
    observed: Array
