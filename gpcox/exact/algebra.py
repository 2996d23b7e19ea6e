"""Covariances of values and derivatives, their factors, and the marginal likelihood."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from gpcox.backend.arrays import Array
from gpcox.kernels import Kernel

MAX_POINTS = 10_000


class Sites(NamedTuple):
    """Points (n, d). Where a row of `directions` is not zero, it is the slope that way."""

    x: Array
    directions: Array | None

    @classmethod
    def of(cls, x: Any, derivative: Any = None) -> "Sites":
        x = np.array(x, float, ndmin=1)
        x = x[:, None] if x.ndim == 1 else x
        if x.ndim != 2 or not np.isfinite(x).all():
            raise ValueError(f"The inputs, of shape {x.shape}, must be finite and (n,) or (n, d).")
        axes = np.array(derivative, object)
        if axes.shape not in ((), (len(x),)) or not set(axes.flat) <= {None, *range(x.shape[1])}:
            raise ValueError(
                f"derivative={derivative!r:.60} must be None (a value) or an axis from 0 to "
                f"{x.shape[1] - 1}, for all points or for each."
            )
        directions = (axes[..., None] == np.arange(x.shape[1])) * np.ones(x.shape)
        return cls(x, directions if directions.any() else None)


def require_smooth(kernel: Kernel) -> None:
    for leaf in kernel.leaves():
        if not getattr(leaf, "smooth", False):
            raise ValueError(
                f"{type(leaf).__name__} is too rough to have derivatives. "
                "Use a smoother kernel, such as Matern32 or SquaredExponential."
            )


def covariance(kernel: Kernel, a: Sites, b: Sites) -> Array:
    if a.directions is None and b.directions is None:
        traced = isinstance(a.x, jax.Array) or isinstance(b.x, jax.Array)
        return kernel.matrix(a.x, b.x) if traced else kernel(a.x, b.x)

    def blend(function: Any, sites: Sites) -> Array:
        """Rows of values, with the rows that are slopes taken by autodiff."""
        if sites.directions is None:
            return function(jnp.asarray(sites.x))
        value, slope = jax.jvp(function, (jnp.asarray(sites.x),), (jnp.asarray(sites.directions),))
        return jnp.where(sites.directions.any(axis=1)[:, None], slope, value)

    return blend(lambda xa: blend(lambda xb: kernel.matrix(xb, xa), b).T, a)


def factor(matrix: np.ndarray) -> np.ndarray:
    """The lower Cholesky factor, with the least jitter that repeated inputs make necessary."""
    diagonal = np.diag(matrix).copy()
    size = abs(diagonal).mean() if len(matrix) else 0.0
    for jitter in (0.0, *10.0 ** np.arange(-10, -3)):
        np.fill_diagonal(matrix, diagonal + jitter * (size or 1.0))
        lower, failed = scipy.linalg.lapack.dpotrf(matrix.T, lower=True)
        if not failed and (np.diag(lower) ** 2 > 1e-13 * diagonal).all():
            return lower
    raise ValueError("The covariance is not positive definite. Check the kernel, or add noise.")


def evidence(lower: np.ndarray, y: np.ndarray) -> float:
    """The log marginal likelihood of the columns of `y`."""
    white = scipy.linalg.solve_triangular(lower, y, lower=True, check_finite=False)
    normaliser = np.log(np.diag(lower)).sum() + len(y) * math.log(2 * math.pi) / 2
    return float(-(white**2).sum() / 2 - y.shape[1] * normaliser)


def sensitivity(lower: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The derivative of `evidence` in one triangle of the symmetric covariance matrix."""
    alpha = scipy.linalg.cho_solve((lower, True), y, check_finite=False)
    inverse = scipy.linalg.lapack.dpotri(lower, lower=True)[0]
    weights = scipy.linalg.blas.dsyrk(
        1.0, alpha, -y.shape[1], inverse, lower=True, overwrite_c=True
    )
    weights[np.diag_indices(len(y))] /= 2
    return weights.T
