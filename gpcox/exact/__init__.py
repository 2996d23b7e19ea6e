"""Gaussian processes by dense algebra, for measurements in place of counts."""

from gpcox.exact.latent import LatentModel
from gpcox.exact.regression import Regression

__all__ = ["LatentModel", "Regression"]
