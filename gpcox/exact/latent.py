"""The Gaussian-process latent variable model (Lawrence 2005)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from gpcox.backend.arrays import Array, in_float64
from gpcox.exact import algebra
from gpcox.kernels import SquaredExponential
from gpcox.plots import style


class LatentModel:
    """Places each row of `y` at a point of `latent`, from which a GP maps to the columns.

    It starts from PCA, and maximises the marginal likelihood times a standard-normal prior on the
    points. `kernel` is a stationary family, which gets a `lengthscale` for each dimension. There
    are `dims` of those.
    """

    @in_float64
    def __init__(self, y: Any, dims: int = 2, kernel: Any = SquaredExponential) -> None:
        y = np.array(y, float)
        if y.ndim != 2 or not np.isfinite(y).all() or not 0 < dims <= min(y.shape[1], len(y) - 1):
            raise ValueError(
                f"y, of shape {y.shape}, must be a finite table larger than dims={dims}."
            )
        if len(y) > algebra.MAX_POINTS or not y.std(axis=0).any():
            raise ValueError(f"y must vary, and have at most {algebra.MAX_POINTS:,} rows.")
        y -= y.mean(axis=0)
        y /= (size := y.std())
        template, count = kernel(1.0, 1.0), len(y) * dims
        self.pca = np.linalg.svd(y, full_matrices=False)[0][:, :dims] * np.sqrt(len(y))

        @jax.jit
        def matrix(p: Array) -> Array:
            x, (scale, noise, *lengths) = p[:count].reshape(-1, dims), jnp.exp(p[count:])
            fitted = template.replace(scale=scale, lengthscale=tuple(lengths))
            return fitted.matrix(x, x) + (noise**2 + 1e-6) * jnp.eye(len(x))

        pull = jax.jit(lambda p, weights: jax.vjp(matrix, p)[1](weights)[0])
        # Only the points' ratio to the length scales matters, so a prior must hold one of them.
        precision = np.r_[np.ones(count), 0, 0, np.full(dims, len(y) / 2)]

        def objective(p: np.ndarray) -> tuple[float, np.ndarray]:
            lower = algebra.factor(np.array(matrix(p)))
            slope = np.asarray(pull(p, algebra.sensitivity(lower, y)))
            return precision @ p**2 / 2 - algebra.evidence(lower, y), precision * p - slope

        start = np.r_[self.pca.ravel(), 0.0, -1.0, np.zeros(dims)]
        bounds = [(None, None)] * count + [(-8, 8)] * (dims + 2)
        p = scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds).x
        self.latent, self.lengthscale = p[:count].reshape(-1, dims), np.exp(p[count + 2 :])
        self.scale, self.noise = size * np.exp(p[count : count + 2])

    def plot(self, ax: Any = None, labels: Any = None) -> Any:
        """The two dimensions with the shortest length scales, coloured by `labels`."""
        ax, order = style.canvas(ax, (5.5, 5)), np.argsort(self.lengthscale)[:2]
        xy = np.column_stack([self.latent[:, order], np.zeros(len(self.latent))])[:, :2]
        for name in [None] if labels is None else np.unique(labels):
            rows = slice(None) if name is None else np.asarray(labels) == name
            ax.scatter(*xy[rows].T, s=18, label=style.text(name))
        ax.set(**{key: f"latent {i + 1}" for key, i in zip(("xlabel", "ylabel"), order)})
        if labels is not None:
            style.legend(ax)
        return ax
