"""MGVI on the field given the hyperparameters, with Newton steps on their marginal likelihood.

The compiled pieces do the work on the grid. The loop that steers them is plain NumPy.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpcox.arrays import Array
from gpcox.inference import devices
from gpcox.inference.preconditioner import choose_modes, factorise
from gpcox.inference.problem import Problem, Report
from gpcox.inference.solver import Metric, conjugate_gradients

CG_LIMIT = 1000
# Three-point Gauss-Hermite: it averages the rate, not the log rate, over the residuals.
_NODES, _WEIGHTS = np.sqrt(3) * np.array([[-1], [0], [1]]), np.array([[1], [4], [1]]) / 6


class Local(NamedTuple):
    """The objective and its derivatives at one mean and one set of hyperparameters."""

    energy: Array
    gradient: Array
    weights: Array
    gain: Array
    amplitude: Array
    slopes: Array  # of the log amplitude in each hyperparameter
    hyper_gradient: Array  # these two hold only the prior's and the likelihood's own part
    hyper_curvature: Array
    spectra: tuple[Array, ...]


@jax.jit
def linearise(problem: Problem, t: Array, mean: Array, variance: Array) -> Local:
    def amplitude(t: Array) -> tuple[Array, Any]:
        spectra = problem.spectra(t)
        value = problem.amplitude(spectra)
        return value, (value, spectra)

    change, (scale, spectra) = jax.jacfwd(amplitude, has_aux=True)(t)
    eta, pull = jax.vjp(problem.log_expected, scale * mean)
    spread = _NODES * jnp.sqrt(variance)

    def energy(eta: Array, t: Array) -> Array:
        return (_WEIGHTS * problem.energy(eta + spread, t)).sum()

    def hyper_gradient(t: Array) -> tuple[Array, Array]:
        return (jax.grad(lambda t: energy(eta, t) - problem.log_prior(t))(t),) * 2

    value, score = jax.value_and_grad(energy)(eta, t)
    weights = (_WEIGHTS * problem.fisher(eta + spread, t)).sum(axis=0)
    curvature, gradient = jax.jacfwd(hyper_gradient, has_aux=True)(t)
    return Local(
        value + mean @ mean / 2,
        mean + scale * pull(score)[0],
        weights,
        problem.gain(weights),
        scale,
        change.T / jnp.where(scale > 0, scale, 1),
        gradient,
        jnp.diagonal(curvature),
        spectra,
    )


class Solution(NamedTuple):
    x: Array
    eta: Array  # the change that x makes in the log expected counts
    guess: Array  # what the preconditioner alone makes of the right-hand side
    iterations: Array


@devices.batched
def _solve(shared: Any, row: Any) -> Solution:
    problem, scale, mean, weights, precondition = shared
    latent, data, start, tolerance = row
    jacobian = Metric.at(lambda xi: problem.log_expected(scale * xi), mean, 1.0)
    metric = jacobian.weighted(jnp.sqrt(weights))
    target = metric.source(latent, data)
    guess = precondition(target)
    tolerance = tolerance[0] + tolerance[1] * (target @ guess)
    x, count = conjugate_gradients(metric, target, start, precondition, tolerance, CG_LIMIT)
    return Solution(x, jacobian.push(x), guess, count)


@dataclasses.dataclass
class Gaussian:
    """The MGVI approximation of the field at hyperparameters `t`, and theirs around `t`."""

    problem: Problem  # on the devices
    t: np.ndarray
    mean: np.ndarray
    variance: np.ndarray  # of each bin's log expected count
    local: Local
    preconditioner: Any = None
    covariance: Any = None  # of t
    drift: Any = None  # the derivative of the mean in t
    informed: float = 0.0  # the effective number of latents that the data determine
    converged: bool = False
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    solves: list[int] = dataclasses.field(default_factory=list)  # the iterations of each

    @property
    def batch(self) -> int:
        """Rows solved at once: as many as stay in a processor's cache."""
        room = 200_000 if jax.default_backend() == "cpu" else 20_000_000
        return devices.round_up(int(np.clip(room // self.problem.size, 1, 16)))

    def solve(self, rows: list[Any]) -> Iterator[Solution]:
        """Solve for rows of (latent part, data part, start, (absolute, relative) tolerance)."""
        point = devices.put((self.local.amplitude, self.mean, self.local.weights))
        shapes = (self.problem.size, self.problem.bins, self.problem.size, 2)
        for first in range(0, len(rows), self.batch):
            chunk = rows[first : first + self.batch]
            arrays = tuple(np.zeros((self.batch, size)) for size in shapes)
            for i, row in enumerate(chunk):
                for array, value in zip(arrays, row):
                    array[i] = value
            solved = devices.get(_solve((self.problem, *point, self.preconditioner), arrays))
            self.solves += solved.iterations[: len(chunk)].tolist()
            yield from (Solution(*parts) for parts in list(zip(*solved))[: len(chunk)])

    def noise(self, rng: np.random.Generator) -> tuple[Array, Array]:
        return rng.standard_normal(self.problem.size), rng.standard_normal(self.problem.bins)

    @property
    def tolerance(self) -> tuple[float, float]:
        return 1e-3 * max(self.informed, 1.0), 0.0

    def residuals(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draws (count, size) of the latents less their mean."""
        rows = [(*self.noise(rng), 0.0, self.tolerance) for _ in range(count)]
        return np.stack([solution.x for solution in self.solve(rows)])

    def move(self, t: np.ndarray, mean: np.ndarray) -> None:
        self.t, self.mean = t, mean
        self.local = devices.get(linearise(self.problem, t, mean, self.variance))

    def refactorise(self) -> None:
        local = self.local
        modes = choose_modes(self.problem, local.amplitude**2 * local.gain)
        arguments = (local.amplitude, self.mean, local.weights, local.gain, modes)
        self.preconditioner = factorise(self.problem, *arguments)
        self._factorised = local

    def staleness(self) -> float:
        """How far the metric has moved, in logs, since the preconditioner was made."""
        old, new = self._factorised, self.local
        ratio = (1 + new.amplitude**2 * old.gain) / (1 + old.amplitude**2 * old.gain)
        floor = 0.01 * new.weights.mean() + 1e-300
        weights = abs(np.log((new.weights + floor) / (old.weights + floor)))
        return float(abs(np.log(ratio)).max() + np.quantile(weights[:: 1 + len(weights) // 9999], 0.99))

    def step_field(self, direction: np.ndarray) -> None:
        """Take a Newton step, shortened until the objective falls."""
        start, energy = self.mean, self.local.energy
        for length in 0.4 ** np.arange(40):
            self.move(self.t, start + length * direction)
            if self.local.energy <= energy + 1e-10 * abs(energy):
                return
        self.move(self.t, start)


def approximate(
    problem: Problem, t: np.ndarray, rng: np.random.Generator, limit: int, report: Report,
    mode: bool = False,
) -> Gaussian:
    """Fit from the start `t`. With `mode`, there are no residuals, and it finds the joint mode."""
    state = Gaussian(devices.put(problem), t, np.zeros(problem.size), np.zeros(problem.bins), None)  # type: ignore[arg-type]
    state.move(t, state.mean)
    if not np.isfinite(state.local.energy):
        raise ValueError(
            "The expected counts overflow at the centre of the prior. The intercept is the log "
            "of a rate per unit of the data's coordinates: check its prior, or leave it out."
        )
    count = 0 if mode else 12 if problem.size < 50_000 else 4
    probes = [(np.sign(latent), data) for latent, data in (state.noise(rng) for _ in range(count))]
    starts: list[Any] = [0.0] * (count + len(t) + 1)
    walker, settled = _Walker(len(t)), False
    state.covariance, state.drift = np.eye(len(t)), np.zeros((len(t), problem.size))
    for iteration in range(limit):
        if state.preconditioner is None or state.staleness() > (0.7 if settled else 2.0):
            state.refactorise()
        local = state.local
        pulls = local.slopes * state.mean
        rows = [(-local.gradient, 0.0, 0.0, (1e-5, 1e-3))]
        if settled:  # before the mean is near, the rest would be wasted
            others = [(*probe, state.tolerance) for probe in probes]
            others += [(pull, 0.0, (1e-8, 1e-4)) for pull in pulls]
            others += [(0.0, np.sqrt(local.weights) * state.variance / 2, (1e-8, 1e-3))]
            rows += [(a, b, start, tol) for (a, b, tol), start in zip(others, starts)]
        before = len(state.solves)
        newton, *solved = state.solve(rows)
        diagonal = devices.get(state.preconditioner.diagonal)
        state.informed = float((1 - diagonal).sum())
        field_change = float(np.sqrt(max(-local.gradient @ newton.x, 0) / (1 + state.informed)))
        hyper_change, t = np.inf, state.t
        state.step_field(newton.x)
        if settled:
            starts = [solution.x for solution in solved]
            gradient = _update(state, local, diagonal, probes, solved)
            step = -state.covariance @ gradient
            hyper_change = float(np.sqrt(abs(gradient @ step)))
            state.converged = max(field_change, hyper_change) < (0.01 if mode else 0.1) and (
                mode or any(np.isfinite(past["hyper_change"]) for past in state.history)
            )
            _move_hyperparameters(state, walker.step(step, gradient))
        settled = field_change < (8 if settled else 3)
        state.history.append({
            "t": t,
            "field_change": field_change,
            "hyper_change": hyper_change,
            "cg_iterations": max(state.solves[before:]),
        })
        report(f"iteration {iteration + 1}, change {max(field_change, hyper_change):.2g}")
        if state.converged:
            break
    if not mode and state.staleness() > 0.15:
        state.refactorise()
    return state


def _update(state: Gaussian, local: Local, diagonal: Array, probes: Any, solved: Any) -> Array:
    """Refresh the variances and the Gaussian of `t`. Return the objective's gradient in `t`."""
    residuals, responses, lift = solved[: len(probes)], solved[len(probes) : -1], solved[-1].x
    variances = np.ones(len(diagonal))  # of the latents; 1 drops their term from the gradient
    if probes:
        # The preconditioner's diagonal, corrected by how far its solves were off.
        errors = [sign * (r.x - r.guess) for (sign, _), r in zip(probes, residuals)]
        variances = diagonal + np.mean(errors, axis=0)
        fresh = np.mean([r.eta**2 for r in residuals], axis=0)
        state.variance = fresh if fresh.max() < 0.5 else (state.variance + np.minimum(fresh, 9)) / 2
    pulls = local.slopes * state.mean
    responses = np.reshape([r.x for r in responses], pulls.shape)
    average = 2 * pulls @ (pulls - responses).T
    curvature = np.diag(np.maximum(abs(local.hyper_curvature), 0.2))
    values, vectors = np.linalg.eigh((average + average.T) / 2 + curvature)
    state.covariance = vectors / np.maximum(abs(values), 0.2) @ vectors.T
    # A wider field raises the mean rate, so the mean must fall as the variance grows.
    growth = 2 * local.slopes @ (diagonal * (1 - diagonal)) / max(state.informed, 1e-9)
    state.drift = 2 * responses - pulls - growth[:, None] * lift
    return state.local.hyper_gradient - local.slopes @ (state.mean**2 + variances - 1)


def _move_hyperparameters(state: Gaussian, step: np.ndarray) -> None:
    """Carry the mean along, so that what the data determine stays where it is."""
    old = state.local
    state.move(state.t + step, state.mean)
    ratio = state.local.amplitude / np.where(old.amplitude > 0, old.amplitude, 1)
    information = old.amplitude**2 * old.gain
    state.move(state.t, state.mean * ratio * (1 + information) / (1 + ratio**2 * information))


class _Walker:
    """Corrects Newton steps for a curvature that is only approximate."""

    def __init__(self, size: int) -> None:
        self.last, self.gradient, self.boost, self.radius = np.zeros(size), np.zeros(size), 1.0, 1.0

    def step(self, newton: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        before, after = self.gradient @ self.last, gradient @ self.last
        if before < 0:
            left = after / before  # the share of the slope that the last step left
            self.boost = float(np.clip(self.boost / np.clip(1 - left, 0.6, 3), 0.1, 3))
            self.radius = self.radius / 2 if left < -0.7 else min(1.0, self.radius * 1.3)
        step = self.boost * newton
        self.last = step / max(1.0, abs(step).max(initial=0) / self.radius)
        self.gradient = gradient
        return self.last
