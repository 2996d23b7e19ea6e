"""MGVI's Gaussian for the field at given parameters: its centre, and solves with its metric.

M = I + A J' W J A,    A = diag(amplitude),    W = diag(Fisher information)
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpcox.backend import cores, devices
from gpcox.backend.arrays import Array, namespace
from gpcox.inference import settings
from gpcox.inference.preconditioner import Preconditioner, factorise
from gpcox.inference.problem import Jacobian, Problem
from gpcox.inference.solver import Metric, conjugate_gradients


def amplitude(problem: Problem, t: Array) -> Array:
    return np.maximum(problem.amplitude(t, problem.spectra(t)), 1e-100)  # so that ratios exist


def average(function: Any, eta: Array, variance: Array, t: Array) -> Array:
    """Three-point Gauss-Hermite: it averages the rate, not the log rate, over the residuals."""
    if not variance.any():
        return function(eta, t)
    reach = np.sqrt(3 * variance)
    return (function(eta - reach, t) + 4 * function(eta, t) + function(eta + reach, t)) / 6


class Centre(NamedTuple):
    """The objective and its derivatives at one `mean`, for residuals of some `variance` in eta."""

    problem: Problem
    t: Array
    scale: Array  # the amplitudes
    mean: Array
    variance: Array
    far: bool  # whether the mean has yet to come near its optimum
    energy: Array = None
    gradient: Array = None
    weights: Array = None
    gain: Array = None
    eta: Array = None
    jacobian: Any = None

    def moved(self, **changes: Any) -> Centre:
        new = self._replace(**changes)
        problem, t, scale, mean, variance, far, *_ = new
        eta, jacobian = problem.linearise(scale * mean)
        parts = (problem.energy, problem.score, problem.fisher)
        energy, score, weights = (average(part, eta, variance, t) for part in parts)
        if far:  # these weights take a bin up to its count, where Newton's would fly past it
            shortfall = np.maximum(score / (weights + 1e-300), 1e-9)
            weights = weights * shortfall / np.log1p(shortfall)
        gradient, gain = mean - scale * jacobian.transpose(score), jacobian.gain(weights)
        return Centre(*new[:6], energy + mean @ mean / 2, gradient, weights, gain, eta, jacobian)

    def tolerates_float32(self, host: bool) -> bool:
        return self.problem.tolerates_float32(self.scale**2 * self.gain, self.weights, host)

    def descended(self, direction: np.ndarray) -> Centre:
        """After a Newton step, shortened until the objective falls."""
        for length in 0.4 ** np.arange(40):
            new = self.moved(mean=self.mean + length * direction)
            if new.energy <= self.energy + 1e-10 * abs(self.energy):
                return new
        return self

    def shifted(self, step: np.ndarray) -> Centre:
        """With `t` moved, and the latents against it, so that the fitted rate stays where it is."""
        scale = amplitude(self.problem, self.t + step)
        ratio, information = scale / self.scale, self.scale**2 * self.gain
        fading = ratio * (1 + information) / (1 + ratio**2 * information)
        mean = self.mean * np.where(ratio > 1, 1 / ratio, fading)
        return self.moved(t=self.t + step, scale=scale, mean=mean)


class Solution(NamedTuple):
    x: Array
    eta: Array  # the change that x makes in eta
    guess: Array  # what the preconditioner alone makes of the right-hand side
    iterations: Array


@devices.batched
def _solve(shared: tuple[Jacobian, Preconditioner, Array, Array, Array], rows: Any) -> Solution:
    jacobian, preconditioner, scale, weights, stretch = shared
    latent, data, start, tolerance = rows
    xp, root = namespace(latent), namespace(latent).sqrt(weights)
    metric = Metric(
        lambda x: root * jacobian.apply(scale * x), lambda y: scale * jacobian.transpose(root * y)
    )

    def precondition(x: Array) -> Array:
        return stretch * preconditioner(stretch * x)

    target = metric.source(latent, data)
    guess = precondition(target)
    tolerance = tolerance[:, 0] + tolerance[:, 1] * xp.vecdot(target, guess)
    x, count = conjugate_gradients(
        metric, target, start, precondition, tolerance, settings.SOLVE_LIMIT
    )
    return Solution(x, jacobian.apply(scale * x), guess, count)


class Solver(NamedTuple):
    """Solves with the metric near the `anchor`, at which its preconditioner was made."""

    anchor: Centre
    preconditioner: Preconditioner
    rounded: bool  # whether the posterior is wide enough to hide single precision
    cost: int  # of one gradient
    arithmetic: devices.Arithmetic
    working: Any  # the preconditioner in that arithmetic

    @classmethod
    def at(cls, centre: Centre, double: bool = False) -> Solver:
        problem, scale = centre.problem, centre.scale
        block = factorise(problem, centre.jacobian, scale, centre.weights, centre.gain, centre.far)
        host = not devices.accelerated(problem.traits.width >= settings.DEVICE_ABOVE)
        rounded = not double and centre.tolerates_float32(host)
        cost = problem.traits.size + problem.traits.bins + block.root.size // settings.BLOCK_COST
        single = rounded and cost > settings.SINGLE_ABOVE
        arithmetic = devices.Arithmetic(single, not host)
        return cls(centre, block, rounded, cost, arithmetic, arithmetic.put(block))

    def stretch(self, centre: Centre) -> np.ndarray:
        """The factor on each latent that carries the preconditioner to other amplitudes."""
        old, new = (1 + c.scale**2 * self.preconditioner.gain for c in (self.anchor, centre))
        return np.sqrt(old / new)

    def staleness(self, centre: Centre) -> float:
        """How far the metric has moved from the anchor's, in logs."""
        old, new = (c.weights[:: 1 + len(c.weights) // 9999] for c in (self.anchor, centre))
        floor = 0.01 * new.mean() + 1e-300
        change = np.quantile(abs(np.log((new + floor) / (old + floor))), 0.99)
        return float(change + abs(np.log(self.stretch(centre))).max())

    @property
    def batch(self) -> int:
        """Rows solved at once. Compiled code has few sizes, so that it is seldom compiled."""
        fitting = settings.BATCH_VALUES / self.anchor.problem.traits.width
        if self.arithmetic.compiled:
            return devices.round_up(next((n for n in (16, 4) if n <= 20 * fitting), 1))
        return max(2 * min(int(fitting), 64), min(cores.CORES, 4))

    def solve(self, centre: Centre, rows: list[Any]) -> Iterator[Solution]:
        """Solve for rows of (latent part, data part, start, (absolute, relative) tolerance)."""
        arithmetic, traits = self.arithmetic, centre.problem.traits
        point = (centre.jacobian, centre.scale, centre.weights, self.stretch(centre))
        jacobian, *point = arithmetic.put(point)
        for first in range(0, len(rows), self.batch):
            chunk = rows[first : first + self.batch]
            count = self.batch if arithmetic.compiled else len(chunk)
            sizes = (traits.size, traits.bins, traits.size, 2)
            arrays = tuple(np.zeros((count, size), arithmetic.kind) for size in sizes)
            for i, row in enumerate(chunk):
                for array, value in zip(arrays, row):
                    array[i] = value
            with arithmetic.active():
                solved = devices.get(_solve((jacobian, self.working, *point), arrays))
            yield from (Solution(*parts) for parts in list(zip(*solved))[: len(chunk)])


def noise(problem: Problem, rng: np.random.Generator) -> tuple[Array, ...]:
    sizes = (problem.traits.size, problem.traits.bins)
    return tuple(rng.standard_normal(size, np.float32) for size in sizes)


class Marginal(NamedTuple):
    """The Gaussian of the parameters, and how the field follows them."""

    covariance: Array
    response: Array  # (parameters, latents): see Whitening
    leverage: Array  # of each parameter on the log of the Fisher information
    reach: Array  # the change in log amplitude that one sd of each makes


class Gaussian(NamedTuple):
    """The whole approximation."""

    centre: Centre
    solver: Solver
    marginal: Marginal
    informed: float  # the effective number of latents that the data determine
    converged: bool = False
    history: tuple[dict[str, Any], ...] = ()
    held: Any = None  # see `leaps`

    def residuals(self, rng: np.random.Generator, count: int) -> Solution:
        """Draws of the latents less their mean, stacked."""
        tolerance = (settings.DRAW_TOLERANCE * max(self.informed, 1.0), 0.0)
        rows = [(*noise(self.centre.problem, rng), 0.0, tolerance) for _ in range(count)]
        return Solution(*map(np.stack, zip(*self.solver.solve(self.centre, rows))))

    @property
    def wide(self) -> bool:
        """Whether the parameters' tails may need short steps."""
        return bool(self.marginal.reach.max(initial=0) > settings.WIDE_REACH)

    @property
    def narrow(self) -> bool:
        """Whether the posterior may be so narrow that its skew does not matter."""
        centre, marginal, (wide, share) = self.centre, self.marginal, settings.WIDE_BINS
        variance = centre.variance[centre.weights > 0]
        alone = (centre.scale**2 / (1 + centre.scale**2 * centre.gain))[centre.gain > 0]
        return bool(
            centre.problem.traits.linear
            and len(variance)
            and max(variance.mean(), alone.max(initial=0)) < settings.NARROW**2
            and (variance > wide).mean() < share
            and (marginal.reach < settings.NARROW_REACH).all()
            and (np.diag(marginal.covariance) < settings.NARROW_PARAMETER**2).all()
        )
