"""Coordinates `(u, z)` for a few wide bins with large counts, such as states or counties.

Such a count pins the log of a sum of exponentials, so the posterior is a thin, curved sheet that
no linear map straightens. Here the part of `z` that the bins do not see is placed first. The part
that they do see is then moved onto the sheet. That move is a shear, which keeps volume.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.scipy.linalg
import numpy as np
import scipy.linalg

from gpcox.arrays import Array, namespace
from gpcox.inference.gaussian import Gaussian
from gpcox.inference.problem import Problem
from gpcox.inference.whitening import Point, differentiate, excess_at

MAX_BINS = 160  # every gradient factorises matrices of this size
_CLASSES = 96  # of latents, at most


def helps(fit: Gaussian, residuals: np.ndarray) -> bool:
    """Whether the Gaussian's own draws miss the sheet by far, and the bins are few."""
    problem, local = fit.problem, fit.local
    few = 0 < np.count_nonzero(local.weights) <= MAX_BINS and problem.width < 30_000
    if problem.linear or problem.noise_parameters or not few:
        return False
    eta = problem.log_expected(fit.scale * (fit.mean + residuals))[0]
    miss = np.sqrt(local.weights) * (eta - problem.push(local.tangent, fit.scale * residuals))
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
        problem, local, bins = fit.problem, fit.local, np.flatnonzero(fit.local.weights)
        sharpness, scale = np.sqrt(local.weights[bins]), fit.scale + 1e-100
        units = sharpness[:, None] * (bins[:, None] == np.arange(problem.bins))
        rows = problem.pull(local.tangent, units)
        surprise = problem.score(local.eta, fit.t)[bins] / sharpness
        leaders, classes = _classify(fit)
        parts = (rows[:, classes == i] * scale[classes == i] for i in range(len(leaders)))
        shear = cls(
            *(fit.t, np.linalg.cholesky(fit.covariance), bins, sharpness),
            *(sharpness * local.eta[bins] + surprise, rows @ (scale * fit.mean) + surprise),
            *(rows, scale, classes, leaders, np.array([part @ part.T for part in parts])),
            np.arange(3),
        )
        # Chains cannot enter the tails unless these too are put on the sheet.
        u, z = (1.25 * rng.standard_normal((24, n)) for n in (len(fit.t), problem.size))

        def places(shear: Shear) -> Array:
            return np.array([shear.evaluate(problem, *q)[2][bins] for q in zip(u, z)]) * sharpness

        here = places(shear)
        while len(shear.corrections) < 40:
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
            eta = problem.log_expected(scale * (z + lift(weights - projection)))[0][self.bins]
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
        coefficients, log_weight = problem.constrain(scale * latents)
        eta, log_volume = problem.log_expected(coefficients)[0], -xp.log(noisy.diagonal()).sum()
        point = Point(t, latents, spectra)
        return excess_at(problem, u, z, point, eta) - log_weight - log_volume, point, eta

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
    reach = 2 * np.diag(np.sqrt(np.diag(fit.covariance)))
    moved = fit.amplitude(fit.t + np.r_[reach, -reach, np.zeros((1, len(fit.t)))])
    growth, step = np.log((moved + 1e-200) / (fit.scale + 1e-100)), 0.002
    while True:
        _, leaders, classes = np.unique(np.round(growth / step), True, True, axis=1)
        if len(leaders) <= _CLASSES:
            return leaders, classes.ravel()
        step *= 1.5
