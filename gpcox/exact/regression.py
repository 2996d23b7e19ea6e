"""Gaussian-process regression."""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import scipy.linalg
import scipy.optimize

from gpcox.backend.arrays import Array, in_float64
from gpcox.exact import algebra
from gpcox.exact.algebra import Sites
from gpcox.kernels import Kernel
from gpcox.kernels.resolve import Domain, resolve
from gpcox.plots import style
from gpcox.priors.parameters import Parameters, bind


def _noisy(kernel: Kernel, noise: Array, sites: Sites) -> Array:
    return algebra.covariance(kernel, sites, sites) + noise**2 * jnp.eye(len(sites.x))


@jax.jit
def _matrix(model: Any, t: Array, sites: Sites) -> Array:
    kernel, noise, priors = model
    kernel, noise = bind((kernel, noise), [prior.value(t[i]) for i, prior in enumerate(priors)])
    return _noisy(kernel, noise, sites)


@jax.jit
def _gradient(model: Any, t: Array, sites: Sites, weights: Array) -> Array:
    return jax.jacfwd(lambda t: (weights * _matrix(model, t, sites)).sum())(t)


class Regression:
    """`y = mean + f(x) + noise`, where `noise` is a standard deviation, or one per point.

    `derivative` says per point whether `y` is a value (None) or the slope along that axis.
    Parameters that are not numbers are set by maximum marginal likelihood when first needed.
    `kernel` is the covariance of `f`.
    """

    @in_float64
    def __init__(
        self,
        kernel: Kernel,
        x: Any,
        y: Any,
        noise: Any = None,
        *,
        mean: float = 0.0,
        derivative: Any = None,
    ) -> None:
        self._sites, self.y, self.mean = Sites.of(x, derivative), np.array(y, float), mean
        self._arguments = (kernel, noise)
        size = len(self._sites.x)
        if self.y.shape != (size,) or not np.isfinite(self.y).all():
            raise ValueError(
                f"y, of shape {self.y.shape}, must be {size} finite numbers, one per input."
            )
        if size > algebra.MAX_POINTS:
            raise ValueError(
                f"{size:,} points are over the limit of {algebra.MAX_POINTS:,}. Thin them."
            )
        self._centred = (self.y - self._prior_mean(self._sites))[:, None]
        self._resolve(kernel, noise)
        if self._sites.directions is not None:
            algebra.require_smooth(
                bind(self._kernel, self._table.values(np.zeros(len(self._table.priors))))
            )

    def _resolve(self, kernel: Kernel, noise: Any) -> None:
        x = self._sites.x
        spread = float(np.sqrt((self._centred**2).sum() / max(len(x), 1))) or 1.0
        bounds = [(c.min(), c.max()) if len(c) else (0.0, 1.0) for c in x.T]
        self._table = Parameters()
        self._kernel = resolve(kernel, Domain(bounds, [0] * len(bounds), spread), self._table)
        if noise is None:
            noise = dist.LogNormal(math.log(0.1 * spread), 1.5)
        elif not isinstance(noise, dist.Distribution):
            noise = np.asarray(noise, float)
            if noise.shape not in ((), (len(x),)) or not (np.isfinite(noise) & (noise >= 0)).all():
                raise ValueError(
                    f"noise={noise!r:.60} must be 0 or more, for all points or for each."
                )
        self._noise = self._table.add("noise", noise)

    def _prior_mean(self, sites: Sites) -> Array:
        return self.mean if sites.directions is None else self.mean * ~sites.directions.any(axis=1)

    @functools.cached_property
    @in_float64
    def _values(self) -> list[Any]:
        """The free parameters at the maximum of the marginal likelihood."""
        priors, size = [prior.smooth() for prior in self._table.priors], len(self.y)
        if not priors or not size:
            return self._table.values(np.zeros(len(priors)))
        # Padded to a round size, so that one more point seldom compiles anything.
        extra = -size % 64
        sites = jax.tree.map(lambda a: np.pad(a, [(0, extra), (0, 0)], "edge"), self._sites)
        noise = np.pad(self._noise, (0, extra)) if np.ndim(self._noise) else self._noise
        model = (self._kernel, noise, priors)

        def objective(t: np.ndarray, slope: bool = True) -> Any:
            lower = algebra.factor(np.array(np.asarray(_matrix(model, t, sites))[:size, :size]))
            value = -algebra.evidence(lower, self._centred) / size
            if not slope:
                return value
            weights = np.pad(algebra.sensitivity(lower, self._centred), (0, extra))
            return value, -np.asarray(_gradient(model, t, sites, weights)) / size

        # The likelihood has local maxima. Where it is cheap, climb from the best of many starts.
        starts = [
            np.zeros(len(priors)),
            *np.random.default_rng(0).standard_normal((30 * (size <= 1000), len(priors))),
        ]
        if starts[1:]:
            starts = [starts[0], *sorted(starts[1:], key=lambda t: objective(t, False))[:2]]
        bounds = [
            (-12 / prior.spread, 12 / prior.spread) if any(prior.bounded) else (None, None)
            for prior in priors
        ]
        climbs = [
            scipy.optimize.minimize(objective, t, jac=True, bounds=bounds, method="L-BFGS-B")
            for t in starts
        ]
        best = min(climbs, key=lambda climb: climb.fun).x
        return [prior.value(t) for prior, t in zip(priors, best)]

    @in_float64
    def optimize(self) -> Regression:
        """The model at its maximum marginal likelihood, over the parameters that are not numbers.

        If all are numbers, every scale, length scale and the noise is fitted, starting from them.
        """

        def free(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(free, value))
            return dist.LogNormal(math.log(value), 1.0) if np.ndim(value) == 0 and value else value

        def release(leaf: Any) -> Kernel:
            keys = leaf.parameters().keys() & {"scale", "lengthscale", "alpha"}
            return leaf.replace(**{key: free(getattr(leaf, key)) for key in keys})

        new = self
        if not self._table.priors:
            new = copy.copy(self)
            for cached in ("_values", "_lower"):
                new.__dict__.pop(cached, None)
            new._resolve(self._arguments[0].map_leaves(release), free(self._arguments[1]))
        new._values  # noqa: B018
        return new

    @property
    def kernel(self) -> Kernel:
        """The kernel, with a number for each parameter."""
        return bind(self._kernel, self._values)

    @property
    def parameters(self) -> dict[str, Any]:
        return self._table.table(self._values)

    @functools.cached_property
    def _lower(self) -> np.ndarray:
        matrix = np.array(algebra.covariance(self.kernel, self._sites, self._sites))
        matrix[np.diag_indices(len(matrix))] += self.parameters["noise"] ** 2
        return algebra.factor(matrix)

    @in_float64
    def log_marginal_likelihood(self) -> float:
        return algebra.evidence(self._lower, self._centred)

    def _condition(self, x: Any, derivative: Any) -> tuple[Sites, Array, Array]:
        """The sites, their mean, and the root of the covariance that the data explain."""
        sites = Sites.of(x, derivative)
        if sites.x.shape[1] != self._sites.x.shape[1]:
            raise ValueError(
                f"x has {sites.x.shape[1]} columns, and the data {self._sites.x.shape[1]}."
            )
        if sites.directions is not None:
            algebra.require_smooth(self.kernel)
        cross = np.column_stack(
            [self._centred, algebra.covariance(self.kernel, self._sites, sites)]
        )
        white = scipy.linalg.solve_triangular(self._lower, cross, lower=True)
        return sites, self._prior_mean(sites) + white[:, 0] @ white[:, 1:], white[:, 1:]

    @in_float64
    def predict(self, x: Any, derivative: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """The mean and sd of the function, without the noise, or of its slope along an axis."""
        sites, mean, explained = self._condition(x, derivative)
        blocks = (
            jax.tree.map(lambda a, i=i: a[i : i + 256], sites) for i in range(0, len(mean), 256)
        )
        prior = np.concatenate([np.diag(algebra.covariance(self.kernel, b, b)) for b in blocks])
        return mean, np.sqrt(np.maximum(prior - (explained**2).sum(axis=0), 0))

    @in_float64
    def covariance(self, x: Any, derivative: Any = None) -> np.ndarray:
        """The posterior covariance matrix of the function at `x`."""
        sites, _, explained = self._condition(x, derivative)
        return np.asarray(algebra.covariance(self.kernel, sites, sites)) - explained.T @ explained

    @in_float64
    def sample(self, x: Any, draws: int = 1, seed: int = 0) -> np.ndarray:
        """Posterior draws (draws, n) of the function."""
        return _draw(self._condition(x, None)[1], self.covariance(x), draws, seed)

    @in_float64
    def sample_prior(self, x: Any, draws: int = 1, seed: int = 0) -> np.ndarray:
        return _draw(self.mean, self.kernel(x), draws, seed)

    def __call__(self) -> None:
        """A NumPyro model of the free parameters, with the function integrated out."""
        kernel, noise = bind((self._kernel, self._noise), self._table.sample())
        matrix = _noisy(kernel, noise, jax.tree.map(jnp.asarray, self._sites))
        matrix += jnp.diag(100 * jnp.finfo(matrix.dtype).eps * jnp.diag(matrix))
        law = dist.MultivariateNormal(
            self._prior_mean(self._sites), scale_tril=jnp.linalg.cholesky(matrix)
        )
        numpyro.sample("y", law, obs=self.y if numpyro.get_mask() is not False else None)

    @in_float64
    def plot(self, ax: Any = None, x: Any = None) -> Any:
        """The mean with 68 and 95% bands over the data, in one dimension."""
        if self._sites.x.shape[1] != 1:
            raise ValueError("Only a regression on one input can be plotted.")
        ax, seen = style.canvas(ax), self._sites.x[:, 0]
        if x is None:
            x = np.linspace(seen.min() - 0.1 * np.ptp(seen), seen.max() + 0.1 * np.ptp(seen), 400)
        mean, sd = self.predict(x)
        ax.plot(x, mean, color=style.BLUE, label="mean")
        for width, name in ((1, "68%"), (1.96, "95%")):
            look = {"color": style.BLUE, "alpha": 0.3 / width, "lw": 0}
            ax.fill_between(x, mean - width * sd, mean + width * sd, label=name, **look)
        values = (
            slice(None) if self._sites.directions is None else self._sites.directions[:, 0] == 0
        )
        ax.plot(
            seen[values],
            self.y[values],
            ".",
            color=style.INK,
            ms=8 if len(seen) < 100 else 2,
            label="data",
        )
        style.legend(ax)
        return ax


def _draw(mean: Array, covariance: np.ndarray, draws: int, seed: int) -> np.ndarray:
    values, vectors = np.linalg.eigh(covariance)
    noise = np.random.default_rng(seed).standard_normal((draws, len(values)))
    return mean + noise * np.sqrt(np.maximum(values, 0)) @ vectors.T
