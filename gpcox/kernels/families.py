"""The kernel families. Below, `s` is `scale`, `l` is `lengthscale` and `r` is distance over `l`."""

import functools
import math
from typing import Any

import jax
import numpy as np
from scipy.special import logsumexp

from gpcox.backend.arrays import Array, namespace, static
from gpcox.kernels.algebra import DECAYS, FLAT, Columns, Leaf


class Stationary(Leaf):
    """`s^2 correlation(r)`. Subclass it and write `correlation`, with `jax.numpy`.

    `lengthscale` is one value, or a tuple with one per axis.
    """

    lengthscale: Any = None

    def correlation(self, r: Array) -> Array:
        """Correlation at `r` length scales: 1 at 0, and falling to 0."""
        raise NotImplementedError

    @property
    def smooth(self) -> bool:
        """Whether draws have a derivative."""
        return bool(abs(jax.grad(self.correlation)(0.0)) < 1e-6)

    def covariance(self, a: Columns, b: Columns) -> Array:
        square = sum(lag**2 for lag in self.lags(a, b, self.lengthscale))
        xp = namespace(square, self)
        apart = square > 1e-20
        value = self.correlation(xp.where(apart, xp.sqrt(xp.where(apart, square, 1.0)), 0.0))
        if namespace(a, b) is not np:
            # The square root hides the curvature at zero distance from autodiff in the inputs.
            value += xp.where(apart, 0.0, square) * _slope(_slope(self.correlation))(0.0) / 2
        return self.scale**2 * value

    def far(self, axis: int) -> Any:
        return DECAYS if self.uses(axis) else FLAT


def _slope(function: Any) -> Any:
    """Unlike `jax.grad`, this lets a function of one number give many, one for each chain."""
    return lambda r: jax.jvp(function, (r,), (1.0,))[1]


class SquaredExponential(Stationary):
    """`s^2 exp(-r^2 / 2)`"""

    def correlation(self, r: Array) -> Array:
        return namespace(r).exp(-(r**2) / 2)


class Matern(Stationary):
    """`s^2 2^(1 - nu) / Gamma(nu) (sqrt(2 nu) r)^nu K_nu(sqrt(2 nu) r)`, of any fixed order `nu`"""

    nu: float = static(default=1.5, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0.1 <= self.nu <= 1000:
            raise ValueError(
                f"Matern: nu={self.nu} is outside 0.1 to 1000. For more, use SquaredExponential."
            )

    @property
    def smooth(self) -> bool:
        return self.nu > 1

    def correlation(self, r: Array) -> Array:
        xp, nu = namespace(r), self.nu
        if nu in (0.5, 1.5, 2.5):
            z = math.sqrt(2 * nu) * r
            return xp.exp(-z) * (1 if nu == 0.5 else 1 + z if nu == 1.5 else 1 + z + z**2 / 3)
        knots, pieces = _matern_spline(nu)
        x = xp.log(xp.clip(r, math.exp(knots[0]), math.exp(knots[-1])))
        index = xp.clip(((x - knots[0]) / (knots[1] - knots[0])).astype(int), 0, len(knots) - 2)
        offset, (a, b, c, d) = x - xp.asarray(knots)[index], (xp.asarray(p)[index] for p in pieces)
        value = xp.exp(-xp.exp(((a * offset + b) * offset + c) * offset + d))
        return xp.where(r > 0, value, 1 - (nu / (nu - 1) if nu > 1 else 0) * r**2 / 2)


@functools.cache
def _matern_spline(nu: float) -> tuple[np.ndarray, np.ndarray]:
    """`log(-log(correlation))` as a cubic spline in `log(r)`, since JAX has no Bessel function.

    Its values come from the kernel's form as a gamma mixture of Gaussians, which unlike the
    Bessel form keeps its precision near 1.
    """
    from scipy.interpolate import CubicSpline

    knots, root = np.linspace(-24, 5, 2000), math.sqrt(nu)
    lowest = min(60 + 25 / nu, 25 / (nu - 1) + 7 / root if nu > 1 else math.inf)
    nodes = np.arange(-lowest, math.log1p(30 / nu + 8 / root), min(0.3, 0.5 / root))
    weights = np.exp(nu * (nodes - np.expm1(nodes)))
    exponents = -np.exp(2 * knots[:, None] - nodes) / 2
    loss = -np.expm1(exponents) @ weights / weights.sum()
    far = logsumexp(exponents, axis=1, b=weights / weights.sum())
    depth = -np.where(loss < 0.5, np.log1p(-np.minimum(loss, 0.5)), far)
    return knots, CubicSpline(knots, np.log(depth)).c


class Matern12(Matern):
    """`s^2 exp(-r)`"""

    nu: float = static(default=0.5, kw_only=True)


class Matern32(Matern):
    """`s^2 (1 + sqrt(3) r) exp(-sqrt(3) r)`"""


class Matern52(Matern):
    """`s^2 (1 + sqrt(5) r + 5 r^2 / 3) exp(-sqrt(5) r)`"""

    nu: float = static(default=2.5, kw_only=True)


class RationalQuadratic(Stationary):
    """`s^2 (1 + r^2 / (2 alpha))^(-alpha)`"""

    alpha: Any = None

    def correlation(self, r: Array) -> Array:
        return (1 + r**2 / (2 * self.alpha)) ** -self.alpha


class Periodic(Leaf):
    """`s^2 exp(-2 sin^2(pi (x - x') / period) / l^2)`, where `l` has no unit"""

    lengthscale: Any = None
    period: Any = None
    smooth = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.period is None:
            raise ValueError(f"{type(self).__name__} needs a period, such as period=7.")

    def distance(self, chord: Array) -> Array:
        return 2 * chord**2

    def covariance(self, a: Columns, b: Columns) -> Array:
        xp = namespace(a, b, self)
        chords = [xp.sin(math.pi * lag) / self.lengthscale for lag in self.lags(a, b, self.period)]
        return self.scale**2 * xp.exp(-sum(self.distance(chord) for chord in chords))

    def far(self, axis: int) -> Any:
        return self.on_axis(self.period, axis) if self.uses(axis) else FLAT


class PeriodicExponential(Periodic):
    """`s^2 exp(-2 |sin(pi (x - x') / period)| / l)`, the rough relative of `Periodic`"""

    smooth = False

    def distance(self, chord: Array) -> Array:
        return 2 * abs(chord)


class AR1(Leaf):
    """`s^2 rho^n` at `n` steps apart. A negative `rho` alternates as `cos(pi n)`."""

    rho: Any = None
    step: Any = 1.0
    smooth = False

    def covariance(self, a: Columns, b: Columns) -> Array:
        xp = namespace(a, b, self)
        steps = sum(abs(lag) for lag in self.lags(a, b, self.step))
        sign = xp.where(self.rho < 0, xp.cos(math.pi * steps), 1.0)
        return self.scale**2 * sign * abs(self.rho) ** steps

    def far(self, axis: int) -> Any:
        return DECAYS if self.uses(axis) else FLAT


class WhiteNoise(Leaf):
    """`s^2` where `x = x'`, and 0 elsewhere"""

    smooth = False

    def covariance(self, a: Columns, b: Columns) -> Array:
        return self.scale**2 * (sum(abs(lag) for lag in self.lags(a, b)) == 0)

    def far(self, axis: int) -> Any:
        return DECAYS if self.uses(axis) else FLAT


class Constant(Leaf):
    """`s^2`"""

    smooth = True

    def covariance(self, a: Columns, b: Columns) -> Array:
        return self.scale**2

    def far(self, axis: int) -> Any:
        return FLAT


class Linear(Leaf):
    """`s^2 (x - origin) . (x' - origin)`. In a Cox process, `origin` is by default mid-window."""

    origin: Any = None
    smooth = True

    def offsets(self, columns: Columns) -> list[Array]:
        origin = 0.0 if self.origin is None else self.origin
        axes = self.axes(len(columns))
        origins = origin if isinstance(origin, tuple) else (origin,) * len(axes)
        return [columns[axis] - start for axis, start in zip(axes, origins, strict=True)]

    def covariance(self, a: Columns, b: Columns) -> Array:
        return self.scale**2 * sum(p * q for p, q in zip(self.offsets(a), self.offsets(b)))


class Brownian(Linear):
    """`s^2 min(x - origin, x' - origin)`. In a Cox process it starts with the window."""

    smooth = False

    def covariance(self, a: Columns, b: Columns) -> Array:
        pairs = zip(self.offsets(a), self.offsets(b))
        return self.scale**2 * math.prod((abs(p) + abs(q) - abs(p - q)) / 2 for p, q in pairs)
