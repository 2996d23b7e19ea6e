"""Coordinates `(u, z)` in which the whole posterior is nearly a standard normal.

`u` stands for the hyperparameters and `z` for the field. The map is exact and has a known
Jacobian, so a poor fit costs a sampler time but no accuracy.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from gpcox.arrays import Array
from gpcox.inference.nested import Gaussian
from gpcox.inference.problem import Problem


class Point(NamedTuple):
    t: Array
    latents: Array
    spectra: tuple[Array, ...]


class Whitening(NamedTuple):
    centre: Array  # t = centre + spread @ u
    spread: Array
    anchor: Array  # the t at which the Gaussian was fitted
    span: Array  # how far from there a linear term in t is trusted
    gain: Array
    sharpness: Array  # the root of the metric's diagonal at the anchor
    pull: Array  # the mean is amplitude * pull / diagonal, mode by mode
    drift: Array  # and this is what that misses, to first order in t
    modes: Array
    root: Array
    freedom: Array  # the share of each whitened mode of the block that answers to the prior

    @classmethod
    def of(cls, fit: Gaussian) -> Whitening:
        modes, root, diagonal, gain = fit.preconditioner
        scale = fit.local.amplitude
        information = 1 + scale**2 * gain
        sharpness = np.sqrt(information)
        pull = fit.mean * information / np.where(scale > 0, scale, 1)
        span = 4 * np.sqrt(np.diag(fit.covariance))
        seen = (1 / diagonal[modes] - 1) / np.maximum(information[modes] - 1, 1e-9)
        freedom = np.clip(1 - seen, 0, 0.99) @ root**2
        spread, root = np.linalg.cholesky(fit.covariance), sharpness[modes, None] * root
        return cls(
            fit.t, spread, fit.t, span, gain, sharpness, pull, fit.drift, modes, root, freedom
        )

    def whiten(self, residuals: np.ndarray) -> np.ndarray:
        """The `z` of residuals drawn at the anchor."""
        z = residuals * self.sharpness
        z[:, self.modes] = scipy.linalg.solve_triangular(
            self.root, z[:, self.modes].T, check_finite=False
        ).T
        return z

    def place(self, problem: Problem, u: Array, z: Array) -> tuple[Point, Array, Array]:
        """The point at `(u, z)`, its amplitudes, and the log determinant of the map."""
        t = self.centre + self.spread @ u
        spectra = problem.spectra(t)
        scale = problem.amplitude(spectra)
        # Modes that the data fix keep their coefficient as t moves; the others keep their latent.
        width = jax.lax.rsqrt(1 + scale**2 * self.gain)
        shrink = width * self.sharpness
        # Within the block, the combinations that live in the padding follow the prior.
        room = jax.lax.rsqrt(1 + (shrink[self.modes] ** 2 - 1) * self.freedom)
        white = z.at[self.modes].set((z[self.modes] * room) @ self.root.T, unique_indices=True)
        offset = self.span * jnp.tanh((t - self.anchor) / self.span)
        white += sum(offset[i] * row for i, row in enumerate(self.drift))
        latents = width * (white + scale * width * self.pull)
        return Point(t, latents, spectra), scale, jnp.log(shrink).sum() + jnp.log(room).sum()

    def excess(self, problem: Problem, u: Array, z: Array) -> tuple[Array, tuple[Point, Array]]:
        """The negative log posterior less the standard normal's. Also the point and its `eta`."""
        point, scale, log_volume = self.place(problem, u, z)
        coefficients, log_weight = problem.constrain(scale * point.latents)
        eta = problem.log_expected(coefficients)
        prior = (jnp.sum(point.latents**2 - z**2) - u @ u) / 2 - problem.log_prior(point.t)
        return problem.energy(eta, point.t).sum() + prior - log_weight - log_volume, (point, eta)
