"""MGVI's Gaussian for the field at given hyperparameters: its mean, its metric and its solves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gpcox import cores
from gpcox.arrays import Array, namespace
from gpcox.inference import devices
from gpcox.inference.preconditioner import factorise
from gpcox.inference.problem import Problem
from gpcox.inference.solver import Metric, conjugate_gradients

CG_LIMIT = 1000


class Local(NamedTuple):
    """The objective and its derivatives at one mean and one set of hyperparameters."""

    energy: Array
    gradient: Array
    weights: Array
    gain: Array
    amplitude: Array
    eta: Array
    tangent: Any


def average(function: Any, eta: Array, variance: Array, t: Array) -> Array:
    """Three-point Gauss-Hermite: it averages the rate, not the log rate, over the residuals."""
    if not variance.any():
        return function(eta, t)
    reach = np.sqrt(3 * variance)
    return (function(eta - reach, t) + 4 * function(eta, t) + function(eta + reach, t)) / 6


def linearise(
    problem: Problem, t: Array, scale: Array, mean: Array, variance: Array, far: bool
) -> Local:
    eta, tangent = problem.log_expected(scale * mean)
    energy, score, weights = (
        average(part, eta, variance, t) for part in (problem.energy, problem.score, problem.fisher)
    )
    if far:
        # With these weights a step takes a bin up to its count, where Newton's would fly past it.
        shortfall = np.maximum(score / (weights + 1e-300), 1e-9)
        weights = weights * shortfall / np.log1p(shortfall)
    gradient = mean - scale * problem.pull(tangent, score)
    energy += mean @ mean / 2
    return Local(energy, gradient, weights, problem.gain(weights), scale, eta, tangent)


class Solution(NamedTuple):
    x: Array
    eta: Array  # the change that x makes in the log expected counts
    guess: Array  # what the preconditioner alone makes of the right-hand side
    iterations: Array


@devices.batched
def _solve(shared: Any, rows: Any) -> Solution:
    problem, preconditioner, tangent, scale, weights, stretch = shared
    latent, data, start, tolerance = rows
    xp, root = namespace(latent), namespace(latent).sqrt(weights)

    def push(x: Array) -> Array:
        return problem.push(tangent, scale * x)

    metric = Metric(lambda x: root * push(x), lambda y: scale * problem.pull(tangent, root * y))
    target = metric.source(latent, data)

    def precondition(x: Array) -> Array:
        return stretch * preconditioner(stretch * x)

    guess = precondition(target)
    tolerance = tolerance[:, 0] + tolerance[:, 1] * xp.vecdot(target, guess)
    x, count = conjugate_gradients(metric, target, start, precondition, tolerance, CG_LIMIT)
    return Solution(x, push(x), guess, count)


class Gaussian:
    """The MGVI approximation of the field at hyperparameters `t`, and theirs around `t`."""

    def __init__(self, problem: Problem, t: np.ndarray) -> None:
        self.problem = problem
        self.variance = np.zeros(problem.bins)  # of each bin's log expected count
        self.covariance = np.eye(len(t))  # of t
        self.drift = np.zeros((len(t), problem.size))  # see Whitening
        self.leverage = np.zeros(len(t))  # of each t on the log of the Fisher information
        self.reach = np.ones(len(t))  # the change in log amplitude that one sd of each t makes
        self.informed = 0.0  # the effective number of latents that the data determine
        self.preconditioner: Any = None
        self.blunt = True  # whether the posterior is wide enough to hide rounding to float32
        self.single = False  # whether the inner loops use that, which pays if they are long
        self._factorised: Any = None  # where the preconditioner was made
        self._working: Any = None  # the problem and the preconditioner, as the solves take them
        self.far, self.converged = True, False  # far, until the mean first comes near its optimum
        self.history: list[dict[str, Any]] = []
        self.solves: list[int] = []  # the iterations of each
        self.compiled = devices.accelerated()
        self.t, self.mean = t, np.zeros(problem.size)
        self.scale = self.amplitude(t)
        self.move(self.mean)

    def suffices(self) -> bool:
        """Whether the posterior is narrow enough for its skew not to matter.

        Under a log link the skewness of a log rate is at most about its posterior sd.
        """
        variance = self.variance[self.local.weights > 0]
        if not (self.problem.gaussian_suffices and len(variance)):
            return False
        narrow = variance.mean() < 0.25**2 and (variance > 0.4).mean() < 0.01
        return bool(
            narrow and (self.reach < 0.16).all() and (np.diag(self.covariance) < 0.2**2).all()
        )

    @property
    def cost(self) -> int:
        """Of one gradient, in units of the cost of a latent."""
        return self.problem.size + self.problem.bins + self.preconditioner.root.size // 200

    def precision(self) -> Any:
        """The context in which to run the inner loops."""
        return jax.enable_x64(not self.single)

    def put(self, tree: Any, compiled: bool) -> Any:
        """Arrays in the precision of the inner loops, and on the devices if `compiled`."""
        with self.precision():
            return devices.put(tree) if compiled else devices.cast(tree, self.kind)

    @property
    def kind(self) -> Any:
        return np.float32 if self.single else np.float64

    @property
    def batch(self) -> int:
        """Rows solved at once."""
        if self.compiled:
            fitting = 20_000_000 // self.problem.width
            return devices.round_up(16 if fitting >= 16 else 4 if fitting >= 4 else 1)
        return max(2 * min(1_000_000 // self.problem.width, 64), min(cores.CORES, 4))

    def solve(self, rows: list[Any]) -> Iterator[Solution]:
        """Solve for rows of (latent part, data part, start, (absolute, relative) tolerance)."""
        point = (self.local.tangent, self.scale, self.local.weights, self.stretch())
        point = self.put(point, self.compiled)
        shapes = (self.problem.size, self.problem.bins, self.problem.size, 2)
        for first in range(0, len(rows), self.batch):
            chunk = rows[first : first + self.batch]
            count = self.batch if self.compiled else len(chunk)
            arrays = tuple(np.zeros((count, size), self.kind) for size in shapes)
            for i, row in enumerate(chunk):
                for array, value in zip(arrays, row):
                    array[i] = value
            with self.precision():
                solved = devices.get(_solve((*self._working, *point), arrays))
            self.solves += solved.iterations[: len(chunk)].tolist()
            yield from (Solution(*parts) for parts in list(zip(*solved))[: len(chunk)])

    def noise(self, rng: np.random.Generator) -> tuple[Array, ...]:
        return tuple(
            rng.standard_normal(n, np.float32) for n in (self.problem.size, self.problem.bins)
        )

    @property
    def tolerance(self) -> tuple[float, float]:
        return 1e-3 * max(self.informed, 1.0), 0.0

    def residuals(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draws (count, size) of the latents less their mean."""
        rows = [(*self.noise(rng), 0.0, self.tolerance) for _ in range(count)]
        return np.stack([solution.x for solution in self.solve(rows)])

    def amplitude(self, t: np.ndarray) -> np.ndarray:
        return self.problem.amplitude(t, self.problem.spectra(t))

    def slopes(self) -> np.ndarray:
        """Of each log amplitude in each hyperparameter."""
        moved = [self.amplitude(self.t + step) for step in 1e-4 * np.eye(len(self.t))]
        change = np.reshape(moved, self.drift.shape) - self.scale
        return change / (1e-4 * np.where(self.scale > 0, self.scale, 1))

    def noise_slopes(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each bin's log weight in each hyperparameter, and the same times its residual."""
        eta, t, problem = self.local.eta, self.t, self.problem
        slopes, residuals = np.zeros((2, len(t), problem.bins))
        for i in problem.noise_parameters:
            weights, moved = (problem.fisher(eta, t + h * np.eye(len(t))[i]) for h in (0, 1e-4))
            slopes[i] = (moved - weights) / (1e-4 * weights + 1e-300)
            residuals[i] = slopes[i] * problem.score(eta, t) / np.sqrt(weights + 1e-300)
        return slopes, residuals

    def move(self, mean: np.ndarray) -> None:
        self.mean = mean
        self.local = linearise(self.problem, self.t, self.scale, mean, self.variance, self.far)

    def arrive(self) -> None:
        """Change to the true metric, and to a preconditioner that is worth its cost from here."""
        if self.far:
            self.far = False
            self.move(self.mean)
        self.refactorise()

    def refactorise(self) -> None:
        local = self._factorised = self.local
        self.preconditioner = factorise(
            self.problem, local.tangent, self.scale, local.weights, local.gain, self.far
        )
        self.blunt = self.problem.tolerates_float32(self.scale**2 * local.gain, local.weights)
        self.single = self.blunt and self.cost > 4000
        self._working = self.put((self.problem, self.preconditioner), self.compiled)

    def stretch(self) -> np.ndarray:
        """The factor on each latent that carries the preconditioner to the present amplitudes."""
        gain = self.preconditioner.gain
        old, new = (1 + local.amplitude**2 * gain for local in (self._factorised, self.local))
        return np.sqrt(old / new)

    def staleness(self) -> float:
        """How far the metric has moved, in logs, since the preconditioner was made."""
        old, new = (
            local.weights[:: 1 + self.problem.bins // 9999]
            for local in (self._factorised, self.local)
        )
        floor = 0.01 * new.mean() + 1e-300
        change = np.quantile(abs(np.log((new + floor) / (old + floor))), 0.99)
        return float(change + abs(np.log(self.stretch())).max())

    def step_field(self, direction: np.ndarray) -> None:
        """Take a Newton step, shortened until the objective falls."""
        start, energy = self.mean, self.local.energy
        for length in 0.4 ** np.arange(40):
            self.move(start + length * direction)
            if self.local.energy <= energy + 1e-10 * abs(energy):
                return
        self.move(start)

    def step_hyperparameters(self, step: np.ndarray) -> None:
        """Move `t`, and the latents against it, so that the fitted rate stays where it is."""
        old, self.t = self.local, self.t + step
        self.scale = self.amplitude(self.t)
        ratio = self.scale / np.where(old.amplitude > 0, old.amplitude, 1)
        information = old.amplitude**2 * old.gain
        fading = ratio * (1 + information) / (1 + ratio**2 * information)
        self.move(self.mean * np.where(ratio > 1, 1 / np.maximum(ratio, 1), fading))
