"""Coordinates `(u, z)` for a few wide bins with large counts, such as states or counties.

Such a count pins the log of a sum of exponentials, so the posterior is a thin, curved sheet that
no linear map straightens. Here the part of `z` that the bins do not see is placed first. The part
that they do see is then moved onto the sheet. That move is a shear, which keeps volume. With `R`
the Jacobian in latents, in units of the noise, and `L L' = R R' + I`,

    xi = z + R' (w - L'^-1 (L + I)^-1 R z),   where  w = target - eta(z - P z + R' w)

and `P` projects onto the rows of `R`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.scipy.linalg
import numpy as np
import scipy.linalg

from gpcox.backend.arrays import Array, namespace
from gpcox.inference import settings
from gpcox.inference.gaussian import Gaussian, amplitude
from gpcox.inference.problem import Problem
from gpcox.inference.whitening import Point, differentiate, excess_at


def helps(fit: Gaussian, residuals: np.ndarray) -> bool:
    """Whether the Gaussian's own draws miss the sheet by far, and the bins are few."""
    centre, traits = fit.centre, fit.centre.problem.traits
    few = 0 < np.count_nonzero(centre.weights) <= settings.SHEAR_BINS
    if (
        not traits.sheet
        or traits.noise_parameters
        or not few
        or traits.width >= settings.SHEAR_WIDTH
    ):
        return False
    eta = centre.problem.linearise(centre.scale * (centre.mean + residuals))[0]
    miss = np.sqrt(centre.weights) * (eta - centre.jacobian.apply(centre.scale * residuals))
    return bool(miss.std(axis=0).max() > 1)


class Shear(NamedTuple):
    """Like `Whitening`, with gradients by JAX. Log expected counts are in units of their noise."""

    centre: Array
    spread: Array
    bins: Array  # those observed
    sharpness: Array  # the root of their Fisher information
    target: Array  # the log expected counts that the data ask for
    start: Array  # and what they ask of `rows @ coefficients`
    rows: Array  # the Jacobian at the fitted mean
    scale: Array  # the amplitudes there
    # Latents whose amplitudes move alike form a class, so that the bins' covariance is a short sum.
    classes: Array
    leaders: Array
    grams: Array
    corrections: Array  # 0, 1, ... for the Newton steps onto the sheet: JAX needs a fixed length

    @classmethod
    def of(cls, fit: Gaussian, rng: np.random.Generator) -> Shear:
        problem, t, scale, mean, *_ = centre = fit.centre
        bins = np.flatnonzero(centre.weights)
        sharpness = np.sqrt(centre.weights[bins])
        units = sharpness[:, None] * (bins[:, None] == np.arange(problem.traits.bins))
        rows = centre.jacobian.transpose(units)
        surprise = problem.score(centre.eta, t)[bins] / sharpness
        leaders, classes = _classify(fit)
        parts = (rows[:, classes == i] * scale[classes == i] for i in range(len(leaders)))
        shear = cls(
            *(t, np.linalg.cholesky(fit.marginal.covariance), bins, sharpness),
            *(sharpness * centre.eta[bins] + surprise, rows @ (scale * mean) + surprise),
            *(rows, scale, classes, leaders, np.array([part @ part.T for part in parts])),
            np.arange(settings.SHEAR_CORRECTIONS[0]),
        )
        # Chains cannot enter the tails unless these too are put on the sheet.
        u, z = (1.25 * rng.standard_normal((24, n)) for n in (len(t), len(mean)))

        def places(shear: Shear) -> Array:
            return np.array([shear.evaluate(problem, *q)[2][bins] for q in zip(u, z)]) * sharpness

        here = places(shear)
        while len(shear.corrections) < settings.SHEAR_CORRECTIONS[1]:
            finer = shear._replace(corrections=np.arange(np.ceil(1.5 * len(shear.corrections))))
            there = places(finer)
            if (abs(there - here).max(axis=1) < 1).mean() > 0.9:
                break
            shear, here = finer, there
        return shear

    @property
    def cost(self) -> int:
        """What this adds to a gradient, in units of the cost of a latent."""
        return 2 * len(self.corrections) * len(self.scale) + 4 * len(self.bins) ** 2

    def evaluate(self, problem: Problem, u: Array, z: Array) -> tuple[Array, Point, Array]:
        """For one chain."""
        xp = namespace(u, z)
        algebra = (scipy if xp is np else jax.scipy).linalg
        t, eye = self.centre + self.spread @ u, xp.eye(len(self.bins))
        spectra = problem.spectra(t)
        scale = problem.amplitude(t, spectra)
        growth = scale[self.leaders] / self.scale[self.leaders]
        rough, gram = self.scale * growth[self.classes], xp.tensordot(growth**2, self.grams, 1)
        bare, noisy = (xp.linalg.cholesky(gram + d * eye) for d in (1e-13 * xp.trace(gram), 1))

        def lift(weights: Array) -> Array:
            return rough * (weights @ self.rows)

        def solve(lower: Array, values: Array) -> Array:
            return algebra.cho_solve((lower, True), values, check_finite=False)

        def correct(state: Any, done: Array) -> tuple[Any, None]:
            weights, misses, goals = state
            eta = problem.linearise(scale * (z + lift(weights - projection)))[0][self.bins]
            miss = self.target - self.sharpness * eta - weights
            goal = weights + solve(noisy, miss)
            # Anderson's mixing with the last two steps makes up for keeping the mean's Jacobian.
            changes = (miss - misses) * (done > np.arange(2))[:, None]
            (a, b), (_, d) = changes @ changes.T * (1 + 1e-3 * np.eye(2)) + 0.01 * np.eye(2)
            mix = xp.array([[d, -b], [-b, a]]) @ (changes @ miss) / (a * d - b**2)
            history = xp.stack([miss, misses[0]]), xp.stack([goal, goals[0]])
            return (goal - mix @ (goal - goals), *history), None

        seen = self.rows @ (rough * z)
        projection, blank = solve(bare, seen), xp.zeros((2, len(self.bins)))
        state = solve(noisy, self.start), blank, blank
        if xp is np:
            for done in self.corrections:
                state = correct(state, done)[0]
        else:
            state = jax.lax.scan(correct, state, self.corrections)[0]
        # A root of the linearised posterior's covariance, of determinant 1 / det(noisy).
        narrowing = algebra.solve_triangular(noisy + eye, seen, lower=True)
        latents = z + lift(state[0] - algebra.solve_triangular(noisy, narrowing, "T", lower=True))
        eta, log_volume = problem.linearise(scale * latents)[0], -xp.log(noisy.diagonal()).sum()
        point = Point(t, latents, spectra)
        return excess_at(problem, u, z, point, eta) - log_volume, point, eta

    def with_force(self, problem: Problem, u: Array, z: Array, table: None) -> Any:
        # On a CPU, two of JAX's batched factorisations can wait for each other's threads for ever.
        batch = None if jax.default_backend() == "cpu" else len(u)
        return jax.lax.map(
            lambda q: differentiate(self.evaluate, problem, *q), (u, z), batch_size=batch
        )

    def force(self, problem: Problem, u: Array, z: Array, table: None) -> Any:
        return self.with_force(problem, u, z, table)[3]


def _classify(fit: Gaussian) -> tuple[np.ndarray, np.ndarray]:
    """One latent of each class, and each latent's class."""
    problem, t, scale, *_ = fit.centre
    reach = 2 * np.diag(np.sqrt(np.diag(fit.marginal.covariance)))
    moved = amplitude(problem, t + np.r_[reach, -reach, np.zeros((1, len(t)))])
    growth, step = np.log(moved / scale), 0.002
    while True:
        _, leaders, classes = np.unique(np.round(growth / step), True, True, axis=1)
        if len(leaders) <= settings.SHEAR_CLASSES:
            return leaders, classes.ravel()
        step *= 1.5
