"""Covariance functions and their algebra, shared by the Cox process and the exact GP."""

from gpcox.kernels.algebra import Kernel
from gpcox.kernels.families import (
    AR1,
    Brownian,
    Constant,
    Linear,
    Matern,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    PeriodicExponential,
    RationalQuadratic,
    SquaredExponential,
    Stationary,
    WhiteNoise,
)

__all__ = [
    "AR1",
    "Brownian",
    "Constant",
    "Kernel",
    "Linear",
    "Matern",
    "Matern12",
    "Matern32",
    "Matern52",
    "Periodic",
    "PeriodicExponential",
    "RationalQuadratic",
    "SquaredExponential",
    "Stationary",
    "WhiteNoise",
]
